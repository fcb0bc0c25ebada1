"""Read a request's multipart body as it arrives, and write its blobs to files."""

import hashlib
from functools import partial
from pathlib import Path
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from kcoral_jupyter.errors import RequestError
from kcoral_server.http.program import DIGEST, refuse

MAX_BODY = 256 << 20
"""The most bytes in a request, and in an answer."""
MAX_PROGRAM = 2 << 20
"""The most bytes in a request's program, and in the headers of all its parts together.

Only these are held in memory. Parsed JSON can take 30 times its size, and no other request is
served while the parser has the GIL.
"""


class BodyReader:
    """Takes a body piece by piece, and raises a 400 or a 413 as soon as it is known to be bad.

    Each blob goes to a file in `folder` that is named by its SHA-256. The caller closes
    the reader.
    """

    def __init__(self, content_type: str, declared_size: int, folder: Path) -> None:
        self.blobs: set[str] = set()
        self._folder = folder
        self._program: bytearray | None = None
        self._size = 0
        self._header_size = 0
        self._is_complete = False
        self._headers: dict[bytes, bytes] = {}
        self._field = bytearray()
        self._value = bytearray()
        self._blob: BinaryIO | None = None
        self._hash = hashlib.sha256()
        _check_size("The request", declared_size, MAX_BODY)
        media_type, options = parse_options_header(content_type)
        if media_type.strip() != b"multipart/form-data" or not options.get(b"boundary"):
            refuse("The body must be multipart/form-data, with a boundary.")
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": partial(self._add_to_header, self._field),
                    "on_header_value": partial(self._add_to_header, self._value),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._add_to_part,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )
        except FormParserError as error:
            refuse(f"The body's boundary is malformed: {error}")

    def write(self, piece: bytes) -> None:
        self._size += len(piece)
        _check_size("The request", self._size, MAX_BODY)
        try:
            self._parser.write(piece)
        except FormParserError as error:
            refuse(f"The multipart body is malformed: {error}")

    def program(self) -> bytes:
        """The `program` part, once all of the body has been written."""
        if not self._is_complete:
            refuse("The multipart body is malformed: it ends before its last boundary.")
        if self._program is None:
            refuse("The body has no part named 'program'.")
        return bytes(self._program)

    def close(self) -> None:
        if self._blob:
            self._blob.close()

    def _add_to_header(self, half: bytearray, data: bytes, start: int, end: int) -> None:
        self._header_size += end - start
        _check_size("The total of the parts' headers", self._header_size, MAX_PROGRAM)
        half += data[start:end]

    def _end_header(self) -> None:
        field = bytes(self._field).lower()
        if field in self._headers:
            refuse(f"A part has the duplicate header {field.decode('latin-1')!r}.")
        self._headers[field] = bytes(self._value).strip()
        self._field.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        headers = self._headers
        self._headers = {}
        disposition, options = parse_options_header(headers.get(b"content-disposition"))
        if disposition.strip() != b"form-data" or b"name" not in options:
            refuse("A part is malformed: its Content-Disposition must be form-data, with a name.")
        name = options[b"name"].decode("latin-1")
        digest = name.removeprefix("blob:")
        is_blob = digest != name
        if not is_blob and name != "program":
            refuse(f"The part {name!r} is unsupported. Send 'program', and 'blob:SHA256' parts.")
        if is_blob and not DIGEST.fullmatch(digest):
            refuse(f"The name {name!r} is malformed: it must end in a SHA-256 in lower-case hex.")
        is_repeat = digest in self.blobs if is_blob else self._program is not None
        if is_repeat:
            refuse(f"The part {name!r} is a duplicate.")
        wanted = "application/octet-stream" if is_blob else "application/json"
        if parse_options_header(headers.get(b"content-type"))[0].strip() != wanted.encode():
            refuse(f"The part {name!r} must have the Content-Type {wanted}.")
        if headers.get(b"content-transfer-encoding", b"8bit").lower() not in (b"8bit", b"binary"):
            refuse(f"The part {name!r} has an unsupported transfer encoding. Send it raw.")
        if is_blob:
            self.blobs.add(digest)
            self._hash = hashlib.sha256()
            self._blob = (self._folder / digest).open("xb")
        else:
            self._program = bytearray()

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        piece = memoryview(data)[start:end]
        if self._blob:
            self._hash.update(piece)
            self._blob.write(piece)
        elif self._program is not None:
            self._program += piece
            advice = " Upload large data as bytes or a tensor, and many files as one archive."
            _check_size("The program's JSON", len(self._program), MAX_PROGRAM, advice)

    def _end_part(self) -> None:
        if blob := self._blob:
            self._blob = None
            blob.close()
            if (named := Path(blob.name).name) != (found := self._hash.hexdigest()):
                refuse(f"The blob {named} has a hash mismatch: its content's SHA-256 is {found}.")

    def _end(self) -> None:
        self._is_complete = True


def _check_size(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        problem = f"{what} is over the limit of {limit >> 20} MiB.{advice}"
        raise RequestError(problem, 413, "request_too_large")
