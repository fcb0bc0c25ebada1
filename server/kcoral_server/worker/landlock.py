"""What bubblewrap leaves open, closed where Linux is 6.12 or later."""

import ctypes
import os

_CREATE_RULESET, _RESTRICT_SELF = 444, 446
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2


def keep_to_ourselves() -> None:
    """No signal to, and no abstract Unix socket of, a process that we did not start."""
    call, long = ctypes.CDLL(None).syscall, ctypes.c_long
    rules = (ctypes.c_uint64 * 3)(0, 0, _ABSTRACT_SOCKETS | _SIGNALS)
    if (handle := call(long(_CREATE_RULESET), rules, long(ctypes.sizeof(rules)), long(0))) >= 0:
        call(long(_RESTRICT_SELF), long(handle), long(0))
        os.close(handle)
