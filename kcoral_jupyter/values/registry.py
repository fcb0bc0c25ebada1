"""Find the codec of a type. Types are named by text, so that no library is imported."""

import functools
import pkgutil

from kcoral_jupyter.values import annotations, classes, functions, plugins, standard, type_objects
from kcoral_jupyter.values.codec import Codec, ImmovableCodec, ImmutableCodec, ScalarCodec

CONTAINERS = frozenset({list, dict, set, bytearray})
_IMMUTABLE = (tuple, frozenset, str, bytes, int, float, complex)
_IMMUTABLE_CODEC = ImmutableCodec()
_SCALAR_CODEC = ScalarCodec()
_INSTANCE_CODEC = Codec()

_TYPES: dict[Codec | str, str] = {
    classes.ClassCodec(): "builtins.type",
    classes.EnumMemberCodec(): "enum.Enum",
    classes.NewTypeCodec(): "typing.NewType",
    type_objects.TypeObjectCodec(): """typing.TypeVar typing.ParamSpec typing.TypeVarTuple
        typing.TypeAliasType typing_extensions.TypeAliasType""",
    type_objects.ParamSpecPartCodec(): "typing.ParamSpecArgs typing.ParamSpecKwargs",
    annotations.ForwardRefCodec(): "typing.ForwardRef annotationlib.ForwardRef",
    functions.FunctionCodec(): "builtins.function",
    functions.ClosureCellCodec(): "builtins.cell",
    functions.CodeCodec(): "builtins.code",
    functions.BuiltinCodec(): "builtins.builtin_function_or_method",
    functions.LruCacheCodec(): "functools._lru_cache_wrapper",
    functions.CachedPropertyCodec(): "functools.cached_property",
    functions.GeneratorCodec("a generator", "gi_frame"): "builtins.generator",
    functions.GeneratorCodec("a coroutine", "cr_frame"): "builtins.coroutine",
    functions.GeneratorCodec("a generator", "ag_frame"): "builtins.async_generator",
    standard.ModuleCodec(): "builtins.module",
    standard.PathCodec(): "pathlib.PurePath",
    standard.MappingProxyCodec(): "builtins.mappingproxy",
    standard.ExceptionCodec(): "builtins.BaseException",
    standard.WeakRefCodec(): "weakref.ReferenceType builtins.weakref",
    standard.WeakProxyCodec(): """weakref.ProxyType weakref.CallableProxyType builtins.weakproxy
        builtins.weakcallableproxy""",
    standard.WeakCollectionCodec(): """weakref.WeakKeyDictionary weakref.WeakValueDictionary
        _weakrefset.WeakSet""",
    standard.DictViewCodec(): "builtins.dict_keys builtins.dict_values builtins.dict_items",
    standard.CountCodec(): "itertools.count",
    standard.MatchCodec(): "re.Match",
    standard.MemoryViewCodec(): "builtins.memoryview",
    standard.FileCodec("a file object"): "_io._IOBase",
    standard.FixtureCodec("a shell"): "IPython.InteractiveShell ipykernel.Kernel",
    ImmovableCodec("a thread lock"): "_thread.lock _thread.RLock",
    ImmovableCodec("a stack frame"): "builtins.frame builtins.traceback",
    ImmovableCodec("a socket"): "_socket.socket zmq.Socket zmq.Context",
    ImmovableCodec("an event loop"): "asyncio.AbstractEventLoop",
    ImmovableCodec("a widget's link to the browser"): "comm.BaseComm",
    ImmovableCodec("a MagicMock"): "unittest.MagicMixin",
    ImmovableCodec("a part of a wandb run"): "wandb.sdk.wandb_config.Config wandb.Summary",
    # Their own pickles drop callbacks, evaluate a formula again, and refuse, in that order.
    standard.RealStateCodec(): "traitlets.HasTraits statsmodels.ModelData patsy.*",
    _INSTANCE_CODEC: "_io.BytesIO _io.StringIO",
    _IMMUTABLE_CODEC: """builtins.method builtins.method-wrapper builtins.property
        builtins.classmethod builtins.staticmethod builtins.slice
        types.GenericAlias types.UnionType typing.Union typing._BaseGenericAlias""",
    _SCALAR_CODEC: """builtins.range builtins.ellipsis builtins.NotImplementedType
        builtins.method_descriptor builtins.wrapper_descriptor
        builtins.getset_descriptor builtins.member_descriptor
        datetime.date datetime.time datetime.timedelta datetime.timezone decimal.Decimal
        fractions.Fraction uuid.UUID re.Pattern logging.Logger
        typing._SpecialForm numpy.generic numpy.dtype numpy.ufunc
        torch.dtype torch.device torch.layout torch.memory_format
        pyarrow.DataType pyarrow.Field pyarrow.Schema""",
    "arrays:ArrayCodec": "numpy.ndarray",
    "archives:ArchiveCodec": "numpy.NpzFile",
    "dataframes:DataFrameCodec": "pandas.NDFrame pandas.Index pandas.ExtensionArray",
    "data_loaders:DataLoaderCodec": "torch.DataLoader",
    "datasets:ArrowCodec": "pyarrow.Table pyarrow.RecordBatch pyarrow.ChunkedArray pyarrow.Array",
    "datasets:TableCodec": "datasets.Table",
    "derived_classes:CTypeCodec": "_ctypes.PyCArrayType _ctypes.PyCPointerType",
    "derived_classes:PydanticClassCodec": "pydantic.ModelMetaclass",
    "event_writers:EventWriterCodec": "tensorboard.EventFileWriter tensorboardX.EventFileWriter",
    "figures:CallbacksCodec": "matplotlib.CallbackRegistry",
    "figures:FigureCodec": "matplotlib.Figure",
    "jax_arrays:JaxArrayCodec": "jaxlib.ArrayImpl",
    "numba_functions:DispatcherCodec": "numba.Dispatcher",
    "struct_fields:StructFieldCodec": "msgspec.Field",
    "tensors:TensorCodec": "torch.Tensor",
    "tensors:TorchGeneratorCodec": "torch.Generator",
    "tensors:OptimizerCodec": "torch.Optimizer",
    "storages:StorageCodec": "torch.UntypedStorage kcoral_jupyter.OpaqueStorage",
    "torch_modules:TorchModuleCodec": "torch.Module",
    "torch_modules:PretrainedModelCodec": "transformers.PreTrainedModel",
    "triton_kernels:KernelCodec": "triton.Autotuner triton.Heuristics",
    "triton_kernels:JitFunctionCodec": """triton.JITFunction triton.InterpretedFunction
        triton.ConstexprFunction""",
    "wandb_runs:RunCodec": "wandb.sdk.wandb_run.Run kcoral_jupyter.RunElsewhere",
    "wandb_runs:LoggerCodec": "lightning.WandbLogger pytorch_lightning.WandbLogger",
}
"""The types that each codec serves, with their subclasses.

A type goes by its top-level package and class name, which outlast a library's reorganisations.
Where a package has several classes of one name, it goes by its module.
A `*` stands for all the classes of a package.
A codec that is given as text is in `libraries`, and is imported on first use.
"""
_CODECS = {name: codec for codec, names in _TYPES.items() for name in names.split()}


class Codecs(dict[type, Codec]):
    """Maps a type to its codec, and caches the answers for one operation.

    A lasting cache would keep the notebook's old classes alive.
    """

    def __missing__(self, cls: type) -> Codec:
        codec = self[cls] = _find(cls)
        return codec


def _find(cls: type) -> Codec:
    if cls in CONTAINERS:
        return standard.ContainerCodec()
    for base in cls.__mro__:
        module = str(base.__module__)
        package = module.partition(".")[0]
        names = f"{package}.{base.__name__}", f"{module}.{base.__name__}", f"{package}.*"
        codec = next(filter(None, map(_CODECS.get, names)), None) or plugins.codec(names[0])
        if isinstance(codec, str):
            return _load(codec)
        if codec is _SCALAR_CODEC and cls.__module__ == "__main__":
            return _IMMUTABLE_CODEC
        if codec:
            return codec
    if hasattr(cls, "__cuda_array_interface__"):
        return _load("device_arrays:DeviceArrayCodec")
    if issubclass(cls, _IMMUTABLE) and not cls.__dictoffset__:
        return _IMMUTABLE_CODEC
    return standard.GetattrCodec() if hasattr(cls, "__getattr__") else _INSTANCE_CODEC


@functools.cache
def _load(name: str) -> Codec:
    codec: Codec = pkgutil.resolve_name(f"{__package__}.libraries.{name}")()
    return codec
