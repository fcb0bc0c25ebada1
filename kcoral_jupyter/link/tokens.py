"""Tokens: the two CURVE keys that a client needs, as one word that survives copy and paste."""

import base64
import struct
import zlib
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from kcoral_jupyter.errors import TokenError

_PREFIX = "kcoral1_"
HTTP_PREFIX = f"{_PREFIX}http_"
"""How a key for `--http-port` starts. What keeps tokens out of notebooks thus finds keys too."""
_LAYOUT = struct.Struct("!32s32sI")


@dataclass(frozen=True)
class Token:
    """The server's public key and the user's secret key, both in Z85."""

    server_key: bytes
    secret_key: bytes = field(repr=False)

    @property
    def public_key(self) -> bytes:
        return zmq.curve_public(self.secret_key)

    def reveal(self) -> str:
        keys = z85.decode(self.server_key), z85.decode(self.secret_key)
        packed = _LAYOUT.pack(*keys, zlib.crc32(b"".join(keys)))
        return _PREFIX + base64.b32encode(packed).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, text: str, source: str) -> "Token":
        """Read a token as it was pasted. An error names `source`, and never repeats the text."""
        word = "".join(text.split()).strip("\ufeff'\"`").lower()
        if word.startswith(HTTP_PREFIX):
            raise TokenError(
                f"{source} is not a valid token: it is a key for stock KCoral's clients. Make a "
                "token with `kcoral-jupyter token create NAME`, without --http."
            )
        digits = word.removeprefix(_PREFIX).upper()
        try:
            server, secret, check = _LAYOUT.unpack(
                base64.b32decode(digits + "=" * (-len(digits) % 8))
            )
            if word.startswith(_PREFIX) and check == zlib.crc32(server + secret):
                return cls(z85.encode(server), z85.encode(secret))
        except (ValueError, struct.error):
            pass
        raise TokenError(
            f"{source} is not a valid token: it is mistyped or cut short. Copy the whole line "
            f"that `kcoral-jupyter token create NAME` printed; it starts with {_PREFIX}."
        )


def fingerprint(public_key: bytes) -> str:
    """A public key in a form that is safe as a file name."""
    return str(z85.decode(public_key).hex())
