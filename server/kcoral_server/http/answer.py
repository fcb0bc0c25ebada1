"""The answer to a program that has run, in stock KCoral's encoding."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from starlette.responses import Response, StreamingResponse

from kcoral_jupyter.errors import ProtocolError, RequestError
from kcoral_jupyter.jobs.result import ProgramResult
from kcoral_jupyter.link.chunks import CHUNK, Reader
from kcoral_server.http.body import MAX_BODY

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}
_LONGEST_TRACEBACK = 8192
_COPIED = (
    "status", "request_id", "queue_ms", "elapsed_ms", "lease_wait_ms", "lease_held_ms",
    "stdout", "stderr", "stdout_truncated", "stderr_truncated", "results",
)  # fmt: skip


class ResultSpool:
    """Takes a worker's results as they arrive, and writes their binary parts to the file `path`.

    It reads what `ResultEncoder` writes, whose blobs are in the order that its JSON names them.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts: list[int] = []
        """The size of each part in the file."""
        self._size = 0
        self._oversized: str | None = None
        """The key of a file or folder that did not fit. No result after it is kept."""

    def take(self, reader: Reader) -> dict[str, Any]:
        """Read one payload of results, and return their encoded values by key."""
        results: dict[str, Any] = {}
        try:
            if self._oversized is None:
                self._take(reader, results)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ProtocolError(f"A program's results cannot be encoded: {error}") from None
        for _ in reader.rest():
            pass
        return results

    def _take(self, reader: Reader, results: dict[str, Any]) -> None:
        text_size, *sizes = reader.value(list[int])

        def part(blob: int) -> dict[str, Any]:
            self._reserve(sizes[blob])
            digest = hashlib.sha256()
            with open(self._path, "ab") as file:
                for piece in reader.pieces(sizes[blob]):
                    digest.update(piece)
                    file.write(piece)
            self._parts.append(sizes[blob])
            return {"part": f"return:{len(self._parts) - 1}", "sha256": digest.hexdigest()}

        def encoded(node: Any) -> dict[str, Any]:
            match node:
                case None:
                    return {"type": "null"}
                case list():
                    return {"type": "array", "value": list(map(encoded, node))}
                case {"dict": dict(items)}:
                    return {"type": "object", "value": {k: encoded(v) for k, v in items.items()}}
                case {"bytes": blob}:
                    return {"type": "bytes", **part(blob)}
                case {"tensor": [dtype, shape, blob]}:
                    return {"type": "tensor", "dtype": dtype, "shape": shape, **part(blob)}
                case {"file": blob}:
                    return {"type": "file", "size": sizes[blob], **part(blob)}
                case {"folder": [files, directories]}:
                    files = encoded(files)["value"]
                    return {"type": "folder", "files": files, "directories": directories}
            return {"type": _SCALARS[type(node)], "value": node}

        self._reserve(text_size)
        for key, node in json.loads(reader.copy(text_size)):
            before = len(self._parts)
            try:
                results[key] = encoded(node)
            except RequestError:
                if not (isinstance(node, dict) and node.keys() & {"file", "folder"}):
                    raise
                del self._parts[before:]
                self._oversized = key
                return

    def _reserve(self, size: int) -> None:
        self._size += size
        _check_size(self._size)

    def response(self, result: ProgramResult, instructions: list[dict[str, Any]]) -> Response:
        """The answer for a result whose values came from `take`. It streams the parts."""
        fields = {name: getattr(result, name) for name in _COPIED}
        if result.gpu_ids:
            fields |= {"gpu_ids": result.gpu_ids, "gpu_count": len(result.gpu_ids)}
        if error := self._size_error(instructions) or result.error:
            traceback = error["traceback"][-_LONGEST_TRACEBACK:]
            fields |= {"status": "FAILED", "error": error | {"traceback": traceback}}
        text = json.dumps(fields, separators=(",", ":")).encode()
        if not self._parts:
            _check_size(len(text))
            return Response(text, media_type="application/json")
        boundary = secrets.token_hex(16)

        def head(name: str, media_type: str) -> bytes:
            disposition = f'Content-Disposition: form-data; name="{name}"'
            return f"--{boundary}\r\n{disposition}\r\nContent-Type: {media_type}\r\n\r\n".encode()

        first = head("result", "application/json") + text + b"\r\n"
        heads = [head(f"return:{n}", "application/octet-stream") for n in range(len(self._parts))]
        last = f"--{boundary}--\r\n".encode()
        size = len(first) + sum(map(len, heads)) + sum(self._parts) + 2 * len(heads) + len(last)
        _check_size(size)

        def pieces() -> Iterator[bytes]:
            due = bytearray(first)
            with open(self._path, "rb") as file:
                for each, length in zip(heads, self._parts, strict=True):
                    due += each
                    for start in range(0, length, CHUNK):
                        due += file.read(min(CHUNK, length - start))
                        if len(due) >= CHUNK:
                            yield bytes(due)
                            due.clear()
                    due += b"\r\n"
            yield bytes(due + last)

        media_type = f"multipart/form-data; boundary={boundary}"
        return StreamingResponse(pieces(), 200, {"Content-Length": str(size)}, media_type)

    def _size_error(self, instructions: list[dict[str, Any]]) -> dict[str, Any] | None:
        if self._oversized is None:
            return None
        return {
            "kind": "serialization",
            "message": f"Cannot return {self._oversized!r}. With its files, the answer would be "
            f"over the limit of {MAX_BODY >> 20} MiB.",
            "instruction_index": [each.get("key") for each in instructions].index(self._oversized),
            "instruction_op": "return",
            "instruction_id": None,
            "traceback": "",
        }


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        problem = f"The answer is over the limit of {MAX_BODY >> 20} MiB. Return less."
        raise RequestError(problem, 500, "response_too_large")
