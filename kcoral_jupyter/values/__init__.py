"""Turn Python objects into bytes and back.

Each type has a `Codec`, which says what its objects are made of, and how to build one or refill one
in place. `registry` finds the codec of a type, and `pickling` runs pickle with those codecs.

The codecs are in a module for each family of types. Those for other libraries' types, such as
tensors and arrays, are in `libraries`.
"""
