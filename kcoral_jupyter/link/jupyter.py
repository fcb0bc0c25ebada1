"""Jupyter messages as they are relayed: unsigned, and without routing frames."""

import datetime
import json
import uuid
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kcoral_jupyter.errors import ProtocolError, headline
from kcoral_jupyter.link.packets import Buffer, Frames

DELIMITER = b"<IDS|MSG>"
OUTPUTS = frozenset(
    {"stream", "display_data", "update_display_data", "execute_result", "error", "clear_output"}
)
COMMS = frozenset({"comm_open", "comm_msg", "comm_close"})
SERVING = "kcoral_serving"
SAVING = "kcoral_saving"
"""The parent types of a worker's `status` and output while it answers a call, or writes a save."""
SESSION = uuid.uuid4().hex
_encode = json.JSONEncoder(default=lambda date: date.isoformat()).encode


@dataclass
class Message:
    """A Jupyter message, parsed."""

    header: dict[str, Any]
    parent: dict[str, Any]
    metadata: dict[str, Any]
    content: dict[str, Any]
    buffers: Frames = field(default=(), repr=False)

    @classmethod
    def new(
        cls, kind: str, content: dict[str, Any], parent: dict[str, Any] | None = None
    ) -> "Message":
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": kind,
            "session": SESSION,
            "username": "kcoral",
            "date": datetime.datetime.now(datetime.timezone.utc).isoformat(),
            "version": "5.4",
        }
        return cls(header, parent or {}, {}, content)

    @classmethod
    def parse(cls, frames: Frames) -> "Message":
        header, parent, metadata, content = map(parse_part, frames[:4])
        return cls(header, parent, metadata, content, frames[4:])

    def frames(self) -> list[Buffer]:
        parts = self.header, self.parent, self.metadata, self.content
        return [*map(encode_part, parts), *self.buffers]

    @property
    def kind(self) -> str:
        return str(self.header.get("msg_type"))

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id"))

    @property
    def parent_id(self) -> str:
        return str(self.parent.get("msg_id"))

    @property
    def is_idle(self) -> bool:
        return self.kind == "status" and self.content.get("execution_state") == "idle"


def error(name: str, text: str) -> Message:
    """An error that has no frames to show."""
    content = {"ename": name, "evalue": text, "traceback": [headline(name, text)]}
    return Message.new("error", content)


def parse_part(frame: Buffer) -> dict[str, Any]:
    try:
        try:
            part = msgspec.json.decode(frame)
        except (ValueError, msgspec.DecodeError):
            # Python's own JSON also has NaN, and halves of surrogate pairs.
            part = json.loads(str(frame, "utf-8", "replace"))
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"A Jupyter message was malformed: {error}") from None
    if not isinstance(part, dict | None):
        raise ProtocolError("A Jupyter message was malformed: a part was not a JSON object.")
    return part or {}


def encode_part(part: dict[str, Any]) -> bytes:
    return _encode(part).encode()


def strip_routing(frames: Frames) -> Frames:
    """The frames of a kernel's message that follow its routing, delimiter and signature."""
    return frames[frames.index(DELIMITER) + 2 :]
