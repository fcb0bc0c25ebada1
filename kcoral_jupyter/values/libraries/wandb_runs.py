"""Let the other side know of a wandb run, and continue it there if wandb allows that.

A run belongs to a helper process on the machine that called `init`. Only one in shared mode takes
a second writer. Resuming is no way to move any other: it needs the first process to finish the run,
which marks it as ended and closes its current step, and an offline run cannot be resumed at all.

So the other side gets a `RunElsewhere`, which knows what the run is called. Any other use of it
joins a shared or a disabled run, with a helper process of that side's own, or else fails. It also
stands behind `wandb.run`, `wandb.log` and the like, so that no library starts a second run.
"""

import functools
import sys
from typing import Any

from kcoral_jupyter import notebook_machine, patches
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.values.codec import Codec, Immovable, Reduction, ScalarCodec
from kcoral_jupyter.values.context import Context

Facts = dict[str, Any]

_JOINABLE = ("shared", "disabled")
_OF_THE_RUN = """run config summary log save watch unwatch alert define_metric mark_preempting
    use_artifact log_artifact use_model log_model link_model""".split()  # noqa: SIM905
"""The attributes of the module that `init` points at the run."""
_ADVICE = (
    "Only the side that called `wandb.init` can use a run. Call it on the side that logs, "
    'or give it `mode="shared"`'
)

_known: dict[str, Any] = {}
"""By id, this process's runs that the other side knows of, and may send back."""


class RunElsewhere:
    """A run that the other side has started."""

    current: "RunElsewhere | None" = None
    """The one that `wandb.run` gives, if this side has no run of its own."""

    def __init__(self, facts: Facts) -> None:
        vars(self)["facts"] = facts

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return sys.modules["wandb.sdk.wandb_run"].Run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("id", "name", "project", "entity", "url"):
            return self.facts[name]
        return getattr(self._join(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._join(name), name, value)

    def _join(self, attribute: str) -> Any:
        facts = self.facts
        if run := _own_run(facts["id"]):
            return run
        if not (_is_current(facts["id"]) and facts["mode"] in _JOINABLE):
            here = "%%kcoral" if notebook_machine.is_worker() else "local"
            names = (k for k, v in vars(sys.modules["__main__"]).items() if v is self)
            raise CannotMove(
                f"This {here} cell cannot use `{next(names, 'wandb.run')}.{attribute}`, as another "
                f"process started that run. {_ADVICE}. If that process has ended, go on with "
                f'`wandb.init(id="{facts["id"]}", resume="allow")`.'
            )
        # A worker's end is not the end of the run.
        settings: dict[str, Any] = {"x_primary": False}
        settings["x_update_finish_state"] = not notebook_machine.is_worker()
        settings |= {"silent": True, "base_url": facts["base_url"]}
        settings["x_file_stream_transmit_interval"] = 1  # A worker that ends loses what is unsent.
        arguments = {key: facts[key] for key in ("id", "name", "project", "entity", "mode")}
        run = sys.modules["wandb"].init(**arguments, settings=settings)
        _update(run, self.current.facts if self.current else facts)
        _known[facts["id"]] = run
        return run


class RunCodec(ScalarCodec):
    """Codec for a run. A live one that cannot be joined is refused before the cell begins."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        facts = _facts(obj)
        if _live_run(facts["id"]) and facts["mode"] not in _JOINABLE:
            raise Immovable(f"a live wandb run. {_ADVICE}")
        return Reduction(find_run, (facts,))


class LoggerCodec(Codec):
    """Codec for Lightning's `WandbLogger`, whose own pickle would start a run.

    A trainer and its model hold the logger, and can move although its run cannot.
    """

    def reduce(self, obj: Any, context: Context) -> Reduction:
        facts = None if obj._experiment is None else _facts(obj._experiment)
        state = vars(obj) | {"_experiment": facts}
        return Reduction(object.__new__, (type(obj),), fill_logger, state)


def fill_logger(logger: Any, state: dict[str, Any]) -> None:
    facts = state["_experiment"]
    vars(logger).update(state, _experiment=facts and find_run(facts))


def find_run(facts: Facts) -> Any:
    """This side's own object for a run, or else a `RunElsewhere`."""
    import wandb  # noqa: F401  Its import brings the news of the current run.

    return _own_run(facts["id"]) or RunElsewhere(facts)


def _own_run(run_id: str) -> Any:
    """This process's object for a run, unless the other side has resumed that since it ended."""
    return _live_run(run_id) or (None if _is_current(run_id) else _known.get(run_id))


def _is_current(run_id: str) -> bool:
    """Whether `wandb.run` stands for the other side's run with this id."""
    current = RunElsewhere.current
    return "run" not in vars(sys.modules["wandb"]) and bool(current and current.id == run_id)


def _live_run(run_id: str) -> Any:
    wandb = sys.modules["wandb"]
    setup = getattr(wandb.sdk.wandb_setup, "_singleton", None)
    runs = [vars(wandb).get("run"), *getattr(setup, "_active_runs", ())]
    return next((run for run in runs if run and run._settings.run_id == run_id), None)


def _facts(run: Any) -> Facts:
    if type(run) is RunElsewhere:
        return dict(run.facts)
    settings = run._settings
    _known[settings.run_id] = run
    facts = {key: getattr(settings, key) for key in ("project", "entity", "mode", "base_url")}
    return facts | {"id": settings.run_id, "name": settings.run_name, "url": settings.run_url}


def _update(run: Any, facts: Facts) -> None:
    """Give a joined run what the other side has, as wandb keeps these for each process."""
    run.config.update(facts.get("config", {}), allow_val_change=True)
    run.summary.update(facts.get("summary", {}))


def read(wandb: Any) -> dict[str, Facts]:
    """The current run, if there is one."""
    if not (run := vars(wandb).get("run", RunElsewhere.current)):
        return {}
    facts = _facts(run)
    if type(run) is not RunElsewhere and facts["mode"] in _JOINABLE:
        summary = run.summary if facts["mode"] == "disabled" else run.summary._as_dict()
        facts["summary"] = {k: v for k, v in summary.items() if not k.startswith("_")}
        facts["config"] = dict(run.config.items())
    return {"run": facts}


def write(wandb: Any, values: dict[str, Facts | None]) -> None:
    """Make the other side's run the current one. As in any notebook, that finishes the last."""
    facts = values["run"]
    if own := vars(wandb).get("run"):
        if facts and facts["id"] == own.id:
            _update(own, facts)
            return
        own.finish()
    RunElsewhere.current = None
    wandb.sdk.lib.module.unset_globals()
    if facts:
        RunElsewhere.current = RunElsewhere(facts)
        if Patch.WANDB_RUN not in patches.of_process:
            _redirect(wandb)
        for name in _OF_THE_RUN:
            vars(wandb).pop(name, None)


def finish(wandb: Any) -> None:
    """End this process's own run, whose helper has steps that it has not written yet."""
    current = read(wandb)
    wandb.run.finish()
    if current["run"]["mode"] in _JOINABLE:  # It goes on for the other side, and the next worker.
        write(wandb, dict(current))


def _redirect(wandb: Any) -> None:
    """Have the module ask the current `RunElsewhere` for the attributes that `write` removes."""
    original = vars(wandb).get("__getattr__", functools.partial(object.__getattribute__, wandb))

    def find(name: str) -> Any:
        if name not in _OF_THE_RUN:
            return original(name)
        if "run" in vars(wandb):  # It has been started or finished since.
            return wandb.sdk.lib.preinit.PreInitCallable(f"wandb.{name}")
        if name != "run":
            return getattr(RunElsewhere.current, name)
        # wandb looks at the run in passing, for tables, logins and `init`, which all work without.
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__", "")
        is_in_passing = module.startswith("wandb.") and "integration" not in module
        return None if is_in_passing and caller.f_code.co_name != "finish" else RunElsewhere.current

    def forget_other_side() -> None:
        RunElsewhere.current = None
        if "run" not in vars(wandb):  # This puts back the attributes that `write` has removed.
            wandb.sdk.lib.module.unset_globals()

    patches.of_process.replace(Patch.WANDB_RUN, wandb, "__getattr__", find)
    patches.of_process.add(Patch.WANDB_RUN, forget_other_side)
