"""The table of library state that travels. Each row reads and writes a dict of its values."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from kcoral_jupyter import environ, notebook_machine
from kcoral_jupyter.errors import describe
from kcoral_jupyter.namespace.process_state import (
    calls,
    hash_uses,
    lightning_paths,
    loggers,
    mlflow_state,
    torch_settings,
    warning_filters,
)
from kcoral_jupyter.values import plugins
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import wandb_runs

Values = dict[str, Any]
ENVIRONMENT = "os"
"""The row that has the environment variables."""
_OWN_BACKEND = ("backend", "backend_fallback", "interactive")
_LOCALE_PARTS = ("LC_NUMERIC", "LC_MONETARY", "LC_TIME", "LC_COLLATE")
_OF_THE_MACHINE = re.compile(r"platform|backend|device|cache|cpu_|cuda|rocm|dump|mock|_path|_dir")


class Accessors(NamedTuple):
    """The functions that read and write one library's state, and how that state behaves.

    Both get the module. `write` gets only the values that changed.
    """

    read: Callable[[Any], Values] = lambda module: {}
    write: Callable[[Any, Values], None] = lambda module, values: None
    has_removals: bool = False
    """Whether a key that has gone is sent, as None."""
    is_edited_by_imports: bool = False
    """Whether libraries change the state as they are imported, which a notebook does only once."""
    starts_from_environment: bool = False
    """Whether the notebook sends even what a fresh import gives."""
    is_removal_urgent: bool = False
    """Whether the worker must hear of that at once, and not with the next remote cell."""
    after_cell: Callable[[Any, Context], None] | None = None
    """Is called at the end of each cell, on either side, before its files move."""
    prepare: Callable[[Any, Context], None] | None = None
    """Is called once on each side, when that has the module."""
    on_worker: Callable[[Any, Context], None] | None = None
    """Is called as `prepare` is, but only on a worker."""
    finish: Callable[[Any], None] | None = None
    """Is called on a worker that is about to be ended, if `is_unfinished` says so."""
    is_unfinished: Callable[[Any], bool] = lambda module: False


def add_plugins() -> None:
    """Add a row for each entry point. Its package is imported only once its module is."""
    for module, entry in plugins.find("settings").items():
        ACCESSORS.setdefault(module, _of_plugin(functools.cache(entry.load)))


def _of_plugin(load: Callable[[], Any]) -> Accessors:
    return Accessors(lambda m: dict(load().read(m)), lambda m, values: load().write(m, values))


def _write_locale(locale: Any, values: Values) -> None:
    for category, name in values.items():
        if locale.setlocale(getattr(locale, category)) != name:
            locale.setlocale(getattr(locale, category), name)


def _write_environment(_: Any, values: Values) -> None:
    """A variable that has become a secret is gone from this row, and may have come by name."""
    secrets = environ.secrets()
    environ.update({k: v for k, v in values.items() if v is not None or k not in secrets})


def _read_numpy_random(module: Any) -> Values:
    state = module.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return {}
    key = state["state"]["key"].astype("<u4").tobytes()
    return {"state": (key, state["state"]["pos"], state["has_gauss"], state["gauss"])}


def _write_numpy_random(module: Any, values: Values) -> None:
    key, *rest = values["state"]
    module.set_state(("MT19937", memoryview(key).cast("I").tolist(), *rest))


def _write_numpy(numpy: Any, values: Values) -> None:
    current = numpy.get_printoptions()
    known = {name: value for name, value in values.items() if name in current}
    numpy.set_printoptions(**current | known)
    numpy.seterr(**values.get("errors", {}))


def _pandas_options(pandas: Any) -> Values:
    found = {}
    sections = [("", pandas._config.config._global_config)]
    for prefix, section in sections:
        for name, value in section.items():
            if isinstance(value, dict):
                sections.append((f"{prefix}{name}.", value))
            elif name != "encoding":
                found[prefix + name] = value
    return found


def _read_pandas(pandas: Any) -> Values:
    """All `display` options. Of the others, whose defaults vary by release, those that are set."""
    options = _pandas_options(pandas)
    known = pandas._config.config._registered_options
    shown = {name: value for name, value in options.items() if name.startswith("display.")}
    others = (name for name in options.keys() & known.keys() if name not in shown)
    return shown | {"set": {n: options[n] for n in others if options[n] != known[n].defval}}


def _write_pandas(pandas: Any, values: Values) -> None:
    current = _pandas_options(pandas)
    known = pandas._config.config._registered_options
    if "set" in values:
        defaults = {name: known[name].defval for name in _read_pandas(pandas)["set"]}
        values = values | defaults | values["set"]
    for name, value in values.items():
        if name in current and current[name] != value:
            pandas.set_option(name, value)


def _read_jax(jax: Any) -> Values:
    options = jax.config.values.items()
    plain = ((k, getattr(v, "value", v)) for k, v in options if _is_portable_option(k))
    return {name: value for name, value in plain if type(value) in ATOMS}


def _write_jax(jax: Any, values: Values) -> None:
    current = _read_jax(jax)
    for name, value in values.items():
        if current.get(name, value) != value:
            jax.config.update(name, value)


@functools.cache
def _is_portable_option(option: str) -> bool:
    return not _OF_THE_MACHINE.search(option)


def _read_matplotlib(matplotlib: Any) -> Values:
    """Through `dict`, since asking `rcParams` for the backend would choose one."""
    values = dict.items(matplotlib.rcParams)
    return {k: list(v) if isinstance(v, list) else v for k, v in values if k not in _OWN_BACKEND}


def _write_matplotlib(matplotlib: Any, values: Values) -> None:
    dict.update(matplotlib.rcParams, {k: v for k, v in values.items() if k in matplotlib.rcParams})


def _write_sklearn(sklearn: Any, values: Values) -> None:
    sklearn.set_config(**{k: v for k, v in values.items() if k in sklearn.get_config()})


def _write_decimal(decimal: Any, values: Values) -> None:
    for name, value in values.items():
        setattr(decimal.getcontext(), name, value)


ACCESSORS = {
    ENVIRONMENT: Accessors(
        lambda _: environ.shared(), _write_environment, has_removals=True, is_edited_by_imports=True
    ),
    "warnings": Accessors(warning_filters.read, warning_filters.write, is_edited_by_imports=True),
    "logging": Accessors(loggers.read, loggers.write, has_removals=True, is_edited_by_imports=True),
    "sys": Accessors(
        lambda m: {"depth": m.getrecursionlimit()}, lambda m, v: m.setrecursionlimit(v["depth"])
    ),
    "abc": Accessors(lambda _: dict(calls.registrations), calls.register),
    "functools": Accessors(lambda _: dict(calls.clearings), calls.clear_caches),
    hash_uses.__name__: Accessors(
        lambda m: dict(m.records), lambda m, v: m.records.update(v), has_removals=True
    ),
    "time": Accessors(
        lambda _: {"zone": notebook_machine.zone_in_effect()},
        lambda *_: notebook_machine.adopt_zone(),
    ),
    "locale": Accessors(
        lambda m: {name: m.setlocale(getattr(m, name)) for name in _LOCALE_PARTS}, _write_locale
    ),
    "jax": Accessors(_read_jax, _write_jax, starts_from_environment=True),
    "random": Accessors(lambda m: {"state": m.getstate()}, lambda m, v: m.setstate(v["state"])),
    "numpy": Accessors(lambda m: {**m.get_printoptions(), "errors": m.geterr()}, _write_numpy),
    "numpy.random": Accessors(_read_numpy_random, _write_numpy_random),
    "torch": Accessors(torch_settings.read, torch_settings.write),
    "sklearn": Accessors(lambda m: dict(m.get_config()), _write_sklearn),
    "decimal": Accessors(
        lambda m: {"prec": m.getcontext().prec, "rounding": m.getcontext().rounding}, _write_decimal
    ),
    "pandas": Accessors(_read_pandas, _write_pandas),
    "matplotlib": Accessors(_read_matplotlib, _write_matplotlib),
    "wandb": Accessors(
        wandb_runs.read,
        wandb_runs.write,
        has_removals=True,
        is_removal_urgent=True,
        finish=wandb_runs.finish,
        is_unfinished=lambda m: bool(vars(m).get("run")),
    ),
    "mlflow": Accessors(
        mlflow_state.read,
        mlflow_state.write,
        after_cell=mlflow_state.after_cell,
        on_worker=mlflow_state.prepare_worker,
    ),
    **dict.fromkeys(lightning_paths.MODULES, Accessors(prepare=lightning_paths.translate)),
    mlflow_state.DATABASES: Accessors(on_worker=mlflow_state.translate_databases),
    **dict.fromkeys(mlflow_state.FILE_STORES, Accessors(on_worker=mlflow_state.translate_files)),
}


class Hooks:
    """Calls what the loaded libraries' rows have for moments in a process's life.

    A hook that fails is a warning.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._prepared: set[str] = set()

    def prepare(self, name: str) -> None:
        if name not in self._prepared:
            self._prepared.add(name)
            self._call(name, ACCESSORS[name].prepare, self._context)
            if self._context.keep_devices:
                self._call(name, ACCESSORS[name].on_worker, self._context)

    def after_cell(self) -> None:
        for name in ACCESSORS.keys() & sys.modules.keys():
            self.prepare(name)  # It may have been imported before we were.
            self._call(name, ACCESSORS[name].after_cell, self._context)

    def unfinished(self) -> list[str]:
        """The libraries that would lose something if this process were killed."""
        loaded = ACCESSORS.keys() & sys.modules.keys()
        return [name for name in loaded if ACCESSORS[name].is_unfinished(sys.modules[name])]

    def finish(self) -> None:
        """Do for those what their own handlers would at a kernel's exit."""
        for name in self.unfinished():
            self._call(name, ACCESSORS[name].finish)

    def _call(self, name: str, hook: Callable[..., None] | None, *args: Any) -> None:
        try:
            if hook:
                hook(sys.modules[name], *args)
        except Exception as error:
            self._context.warnings.append(f"{name} could not be kept in step: {describe(error)}")
