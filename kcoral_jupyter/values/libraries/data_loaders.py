"""Pickle torch's data loaders."""

from kcoral_jupyter.values.codec import Codec


class DataLoaderCodec(Codec):
    """Codec for `DataLoader`. With persistent workers, each side starts its own processes."""

    optional_attributes = ("_iterator",)
