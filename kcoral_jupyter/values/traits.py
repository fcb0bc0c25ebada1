"""Pickle the objects of traitlets."""

from kcoral_jupyter.values.codec import Codec


class HasTraitsCodec(Codec):
    """Codec for `HasTraits`, whose own pickle drops the callbacks that `observe` has added."""

    skips_library_hooks = True
