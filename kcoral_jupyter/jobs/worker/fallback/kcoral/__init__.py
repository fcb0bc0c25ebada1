"""The `kcoral` package of a worker that lacks stock KCoral. It has only `errors`.

A program has the folder above at the end of `sys.path`, so an installed package comes first.
"""

from . import errors

__all__ = ["errors"]
