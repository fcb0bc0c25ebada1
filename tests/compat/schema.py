"""Describe the stored formats of the installed release, as plain data that can be compared."""

import dataclasses
import importlib
import inspect

import msgspec

# A pickle holds these by module and name, so moving one takes a row in `values/renames.py`.
PICKLED = {
    "values.pickling": "_numbered _this_site",
    "values.library": "resolve find_fixture",
    "values.objects": "State make fill",
    "values.raw_state": "make",
    "values.class_replay": "replay",
    "values.libraries.derived_classes": "_fill_and_rebuild",
    "values.pytrees": "Registration",
    "values.type_objects": "_make",
    "values.libraries.jax_arrays": "_make_wide",
    "values.libraries.numba_functions": "_make _fill",
    "values.instances": "Content refill _make_bare",
    "values.standard": "refill import_module _make_error _make_view _make_weak "
    "_match_again _refill_weak",
    "values.classes": "_fill _make_alias _make_class _make_namedtuple _make_typeddict "
    "_fill_and_register Deleted",
    "values.functions": "_make_function _fill_function _make_cell _fill_cell _make_cached "
    "_name_property",
    "values.bytecode": "Blueprint build",
    "values.libraries.arrays": "_make_owner _make_small _make_copy make_view _fill",
    "values.libraries.device_arrays": "_make _make_copy _make_view",
    "values.libraries.archives": "_open",
    "values.libraries.storages": "_make_storage",
    "values.libraries.tensors": "_make_tensor _make_copy _make_exotic _fill _fill_attributes "
    "_fill_optimizer _fill_on_device",
    "values.libraries.stand_ins": "make_memory make_view remark_on",
    "values.libraries.event_writers": "make fill",
    "values.libraries.wandb_runs": "find_run fill_logger",
    "values.libraries.figures": "_fill",
    "values.kept_hashes": "rehash",
    "values.virtual_subclasses": "register",
    "values.libraries.triton_kernels": "_decorate _set_hooks",
    "namespace.results": "Forgotten",
    "namespace.mirrors": "Deleted",
    "cuda.kernel": "Kernel Launch",
    "cuda.signatures": "Signature Parameter",
    "cuda.driver": "Geometry",
    "timing": "Timing benchmark",
    "jobs.program": "Program Register",
    "jobs.instructions": "Upload GetFunction Call Return",
    "jobs.result": "ProgramResult RemoteExecutionError",
    "jobs.returned": "ReturnedFile ReturnedFolder",
    "jobs.client": "Client TransportError ProtocolError",
    "jobs.functions": "RemoteFunction",
    "errors": "KCoralError UsageError ConnectError TokenError RequestError ProtocolError "
    "CannotMove WorkerDied SessionEnded",
}

# What a job's request, its result and a session's record are encoded from. A class may move or be
# renamed, as long as it stays under its key here.
STRUCTS = {
    "job request": "jobs.job_folder:StoredJob",
    "job outcome": "link.admin:JobOutcome",
    "job result entry": "files.messages:FileEntry",
    "session terms": "link.admin:Resources",
    "session project": "link.project:Project",
}


def pickled_names():
    """For each name, the fields of a record, or how many arguments a function takes."""
    found = {}
    for module, names in PICKLED.items():
        for name in names.split():
            obj = getattr(importlib.import_module(f"kcoral_jupyter.{module}"), name)
            found[f"{obj.__module__}:{obj.__qualname__}"] = _shape(obj)
    return found


def shape_now(place):
    """The shape of what the unpickler finds for `module:name`, as some release has stored it."""
    from kcoral_jupyter.values import renames  # `record` runs this file in releases that lack it.

    module, name = renames.present_place(*place.split(":"))
    return _shape(getattr(importlib.import_module(module), name))


def _shape(obj):
    if dataclasses.is_dataclass(obj):
        return [field.name for field in dataclasses.fields(obj)]
    if isinstance(obj, type):
        return list(getattr(obj, "_fields", getattr(obj, "__struct_fields__", ())))
    parameters = inspect.signature(obj).parameters.values()
    return sum(each.default is each.empty for each in parameters)


def stored_fields():
    """The path to each field of the `STRUCTS`, such as `job request.tool.fetch`."""
    found = []
    for key, place in STRUCTS.items():
        module, name = place.split(":")
        cls = getattr(importlib.import_module(f"kcoral_jupyter.{module}"), name)
        found += _paths(key, msgspec.inspect.type_info(cls))
    return found


def _paths(path, struct):
    """An array-like struct stores no names, so its fields have their places in the path too."""
    if struct.tag:
        yield f"{path}={struct.tag}"
    for place, field in enumerate(struct.fields):
        inner = f"{path}[{place}]" if struct.array_like else path
        inner += f".{field.encode_name}"
        if isinstance(field.type, msgspec.inspect.StructType):
            yield from _paths(inner, field.type)
        else:
            yield inner
