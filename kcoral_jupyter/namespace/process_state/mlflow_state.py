"""MLflow's addresses, experiment and active runs, and what lets both sides use one store.

A store in the project is a set of files, which move as any do. But it records absolute paths, such
as where a run's artifacts go. Those must be the laptop's, so a worker that has the project
elsewhere translates all that it writes to a store, and all that it reads from one.
"""

import atexit
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from kcoral_jupyter import environ, notebook_machine, patches
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.values.context import Context

FILE_STORES = "mlflow.store.tracking.file_store", "mlflow.store.model_registry.file_store"
DATABASES = "mlflow.store.db.utils"
_SQL_STORES = [name.replace("file_", "sqlalchemy_") for name in FILE_STORES]
_ADDRESSES = "tracking", "registry"
_THREAD_LOCALS = "_last_active_run_id", "_last_logged_model_id"
_TRACE_THREADS = "MLflowTraceLogging", "MlflowTraceLogging", "OtelBatchSpan"
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1")
_patch_store = functools.partial(patches.of_process.replace, Patch.MLFLOW_STORES)


def read(mlflow: Any) -> dict[str, Any]:
    fluent = mlflow.tracking.fluent
    values = {name: each.get() for name, each in _thread_locals(fluent).items()}
    values["runs"] = list(_active_runs(fluent))
    values["experiment"] = fluent._active_experiment_id
    if hasattr(fluent, "_ACTIVE_MODEL_CONTEXT"):
        values["model"] = dict(vars(fluent._ACTIVE_MODEL_CONTEXT.get()))
    for kind in _ADDRESSES:
        address = vars(_address_module(mlflow, kind))[f"_{kind}_uri"]
        # MLflow has it in the environment too, from where one with a password goes as secrets do.
        values[kind] = hash(address) if environ.is_secret("", address or "") else address
    return values


def write(mlflow: Any, values: dict[str, Any]) -> None:
    fluent = mlflow.tracking.fluent
    for name, each in _thread_locals(fluent).items():
        each.set(values.get(name, each.get()))
    if "runs" in values:
        own = {run.info.run_id: run for run in _active_runs(fluent)}
        _active_runs(fluent)[:] = [own.pop(run.info.run_id, run) for run in values["runs"]]
        for ended in own.keys() & fluent.run_id_to_system_metrics_monitor.keys():
            fluent.run_id_to_system_metrics_monitor.pop(ended).finish()
    if "experiment" in values:
        fluent._active_experiment_id = values["experiment"]
    if "model" in values and hasattr(fluent, "_ACTIVE_MODEL_CONTEXT"):
        vars(fluent._ACTIVE_MODEL_CONTEXT.get()).update(values["model"])
    for kind in values.keys() & _ADDRESSES:
        address = values[kind] if isinstance(values[kind], str) else None
        vars(_address_module(mlflow, kind))[f"_{kind}_uri"] = address
        if kind == "tracking" and hasattr(mlflow, "tracing"):
            mlflow.tracing.provider.reset()


def _active_runs(fluent: Any) -> list[Any]:
    """The stack of active runs. Later releases have one for each thread."""
    stack = fluent._active_run_stack
    return stack if isinstance(stack, list) else stack.get()


def _thread_locals(fluent: Any) -> dict[str, Any]:
    found = {name: vars(fluent).get(name) for name in _THREAD_LOCALS}
    return {name: each for name, each in found.items() if hasattr(each, "get")}


def _address_module(mlflow: Any, kind: str) -> Any:
    tracking = mlflow.tracking
    return (tracking._tracking_service if kind == "tracking" else tracking._model_registry).utils


def after_cell(mlflow: Any, context: Context) -> None:
    """Leave the stores as the other side needs them: complete, and not held open."""
    for thread in threading.enumerate():
        if thread.name == "MLflowAsyncLoggingLoop" and (loop := vars(thread).get("_target")):
            loop.__self__.shut_down_async_logging()
    if any(thread.name.startswith(_TRACE_THREADS) for thread in threading.enumerate()):
        mlflow.flush_trace_async_logging()
    if not context.runs_every_cell:
        _stop_monitors(mlflow.tracking.fluent, context)
    # Only a new connection makes file sync fetch a database, or sees one that it has replaced.
    for module in filter(None, map(sys.modules.get, _SQL_STORES)):
        for engine in getattr(module.SqlAlchemyStore, "_engine_map", {}).values():
            if engine.name == "sqlite" and engine.url.database not in (None, "", ":memory:"):
                engine.dispose()


def _stop_monitors(fluent: Any, context: Context) -> None:
    """End the threads that would write system metrics to SQLite during the other side's cells."""
    monitors = fluent.run_id_to_system_metrics_monitor
    for run_id, monitor in list(monitors.items()):
        if getattr(monitor, "_tracking_uri", "").startswith("sqlite"):
            monitors.pop(run_id).finish()
            context.warnings.append(
                "MLflow's system metrics stop with the cell that started the run, since only one "
                "side at a time can write a SQLite store. For more, use a tracking server."
            )


def prepare_worker(mlflow: Any, context: Context) -> None:
    """Keep MLflow from ending the notebook's run, and from logging to the wrong server."""
    # This runs before MLflow's own handler, which would end the run.
    forget_runs = atexit.register(lambda: _active_runs(mlflow.tracking.fluent).clear())
    patches.of_process.add(Patch.MLFLOW_EXIT, lambda: atexit.unregister(forget_runs))
    stores = _address_module(mlflow, "tracking")._tracking_store_registry
    get_store = stores.get_store

    def get_checked(store_uri: str | None = None, *args: Any, **kwargs: Any) -> Any:
        _check_address(store_uri or mlflow.get_tracking_uri())
        return get_store(store_uri, *args, **kwargs)

    _patch_store(stores, "get_store", get_checked)


@functools.cache
def _check_address(address: str) -> None:
    """On another machine, refuse a loopback address, unless the user's own server has it there."""
    import psutil

    url = urlsplit(address)
    if not (_LOOPBACK.fullmatch(url.hostname or "") and notebook_machine.is_another_host()):
        return
    own = (each for each in psutil.net_connections("tcp") if each.pid and each.status == "LISTEN")
    if not any(each.laddr[1:] == (url.port,) for each in own):
        raise CannotMove(
            f"MLflow's tracking address is on {url.hostname}, the notebook's own machine, which "
            "the worker cannot reach. Use an address that both reach, or a store in the project, "
            "such as `sqlite:///mlflow.db`."
        )


def translate_files(store: Any, context: Context) -> None:
    """Translate the paths in the files that a file store's module reads and writes."""

    def reading(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: context.path_map.nested(function(*args, **kwargs))

    def writing(function: Callable[..., Any]) -> Callable[..., Any]:
        def write_translated(*args: Any, **kwargs: Any) -> None:
            call = inspect.signature(function).bind(*args, **kwargs).arguments
            function(**call | {"data": context.path_map.inverse.nested(call["data"])})

        return write_translated

    for name in vars(store).keys() & {"read_yaml", "read_file"}:
        _patch_store(store, name, reading(getattr(store, name)))
    for name in vars(store).keys() & {"write_yaml", "overwrite_yaml", "write_to"}:
        _patch_store(store, name, writing(getattr(store, name)))


def translate_databases(module: Any, context: Context) -> None:
    """Translate the paths in the statements and the results of the SQLite stores."""
    create = module.create_sqlalchemy_engine
    listen = module.sqlalchemy.event.listen

    def on_connect(connection: Any, _: Any) -> None:
        connection.text_factory = lambda data: context.path_map.text(data.decode())

    def on_execute(_: Any, cursor: Any, statement: str, parameters: Any, *rest: Any) -> Any:
        return context.path_map.inverse.nested((statement, parameters))

    def create_translating(*args: Any, **kwargs: Any) -> Any:
        engine = create(*args, **kwargs)
        if engine.name == "sqlite":
            listen(engine, "connect", on_connect)
            listen(engine, "before_cursor_execute", on_execute, retval=True)
        return engine

    _patch_store(module, "create_sqlalchemy_engine", create_translating)
