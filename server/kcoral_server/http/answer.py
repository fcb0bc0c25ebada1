"""Run a request's program, and make the answer in stock KCoral's encoding."""

import hashlib
import itertools
import json
import secrets
from typing import Any, BinaryIO

from starlette.responses import Response, StreamingResponse

from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import ProtocolError, RequestError
from kcoral_jupyter.jobs.execution import Execution
from kcoral_jupyter.jobs.result import ProgramResult
from kcoral_jupyter.link.chunks import Reader, of_file
from kcoral_jupyter.link.rpc import Fault
from kcoral_jupyter.link.transfer import Payload
from kcoral_server.http.body import MAX_BODY
from kcoral_server.http.program import StockProgram

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}
_LONGEST_TRACEBACK = 8192


class SpooledExecution(Execution):
    """Writes the binary results to the file `spool` as they arrive, as the parts of the answer.

    It reads what `ResultEncoder` writes, whose blobs are in the order that its JSON names them.
    """

    def __init__(self, program: StockProgram, payload: Payload, spool: BinaryIO, id: str) -> None:
        super().__init__(program.instructions, payload, program.limits, id)
        self._spool = spool
        self._boundary = secrets.token_hex(16)
        self._numbers = itertools.count()
        self._text_size = 0
        self._oversized: Fault | None = None
        """The failure of a file or folder that did not fit. No result after it is kept."""

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        """The protocol has no place for notices."""

    def response(self, result: ProgramResult) -> Response:
        """The answer for the result of `run`. It streams the parts."""
        answer = dict(vars(result))
        del answer["gpu_ids"], answer["error"]
        if result.gpu_ids:
            answer |= {"gpu_ids": result.gpu_ids, "gpu_count": len(result.gpu_ids)}
        if error := self._error(self._oversized) if self._oversized else result.error:
            traceback = error["traceback"][-_LONGEST_TRACEBACK:]
            answer |= {"status": "FAILED", "error": error | {"traceback": traceback}}
        text = json.dumps(answer, separators=(",", ":")).encode()
        if not self._spool.tell():
            _check_size(len(text))
            return Response(text, media_type="application/json")
        self._spool.write(f"--{self._boundary}--\r\n".encode())
        first = self._head("result", "application/json") + text + b"\r\n"
        size = len(first) + self._spool.tell()
        _check_size(size)
        self._spool.seek(0)
        pieces = itertools.chain([first], of_file(self._spool))
        media_type = f"multipart/form-data; boundary={self._boundary}"
        return StreamingResponse(pieces, 200, {"Content-Length": str(size)}, media_type)

    def _read_results(self, payload: Reader) -> None:
        try:
            if not self._oversized:
                self._encode_results(payload)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ProtocolError(f"A program's results cannot be encoded: {error}") from None
        for _ in payload.rest():
            pass

    def _encode_results(self, reader: Reader) -> None:
        text_size, *sizes = reader.value(list[int])

        def part(blob: int) -> dict[str, Any]:
            _check_size(self._text_size + self._spool.tell() + sizes[blob])
            name = f"return:{next(self._numbers)}"
            digest = hashlib.sha256()
            self._spool.write(self._head(name, "application/octet-stream"))
            for piece in reader.pieces(sizes[blob]):
                digest.update(piece)
                self._spool.write(piece)
            self._spool.write(b"\r\n")
            return {"part": name, "sha256": digest.hexdigest()}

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

        self._text_size += text_size
        _check_size(self._text_size + self._spool.tell())
        for key, node in json.loads(reader.copy(text_size)):
            before = self._spool.tell()
            try:
                self._results[key] = encoded(node)
            except RequestError:
                if not (isinstance(node, dict) and node.keys() & {"file", "folder"}):
                    raise
                self._spool.truncate(self._spool.seek(before))
                index = [each.get("key") for each in self._instructions].index(key)
                why = f"With its files, the answer would be over the limit of {MAX_BODY >> 20} MiB."
                self._oversized = Fault(index, "serialization", f"Cannot return {key!r}. {why}")
                return

    def _head(self, name: str, media_type: str) -> bytes:
        disposition = f'Content-Disposition: form-data; name="{name}"'
        return f"--{self._boundary}\r\n{disposition}\r\nContent-Type: {media_type}\r\n\r\n".encode()


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        problem = f"The answer is over the limit of {MAX_BODY >> 20} MiB. Return less."
        raise RequestError(problem, 500, "response_too_large")
