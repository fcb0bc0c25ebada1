"""The state of Jupyter widgets, from their messages, for a front end that has missed those."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kcoral_jupyter.link.jupyter import Message, encode_part
from kcoral_jupyter.link.packets import Buffer, weight

VIEW = "application/vnd.jupyter.widget-view+json"
"""The MIME type of an output that shows a widget."""
_ALL_STATES = "jupyter.widget.control"
_TARGET = "jupyter.widget"
_ORPHAN = "kcoral_orphan"
_MOST_BYTES = 64 << 20


@dataclass
class _Widget:
    """One widget's model. An orphan's worker has ended, so that nobody else can answer for it."""

    metadata: dict[str, Any]
    is_orphan: bool
    state: dict[str, Any] = field(default_factory=dict)
    buffers: dict[tuple[Any, ...], Buffer] = field(default_factory=dict)
    """The binary parts of the state, by their paths in it."""
    sizes: dict[Any, int] = field(default_factory=dict)
    """The bytes of each attribute, and under None those of the rest of a message."""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def update(self, data: dict[str, Any], buffers: list[Buffer]) -> None:
        paths = list(map(tuple, data.get("buffer_paths", ())))
        changed = {*data["state"], *(path[0] for path in paths)}
        self.state |= data["state"]
        self.buffers = {path: each for path, each in self.buffers.items() if path[0] not in changed}
        self.buffers.update(zip(paths, buffers, strict=False))
        for name in changed:
            binary = {path: len(each) for path, each in self.buffers.items() if path[0] == name}
            text = encode_part({name: [self.state.get(name), *binary]})
            self.sizes[name] = len(text) + sum(binary.values())

    def message(self, kind: str, comm_id: str) -> Message:
        """A `comm_open` or a `comm_msg` with the whole state."""
        data = {"method": "update", "state": self.state, "buffer_paths": list(self.buffers)}
        message = Message.new(kind, {"comm_id": comm_id, "target_name": _TARGET, "data": data})
        message.metadata = self.metadata | {_ORPHAN: self.is_orphan}
        message.buffers = list(self.buffers.values())
        return message


class Widgets:
    """The widgets that are open. Past about `limit` bytes, the oldest are forgotten."""

    def __init__(self, limit: int = _MOST_BYTES) -> None:
        self._widgets: dict[str, _Widget] = {}
        self._room = limit

    def __contains__(self, comm_id: object) -> bool:
        return comm_id in self._widgets

    def __bool__(self) -> bool:
        return bool(self._widgets)

    def for_page(self, message: Message) -> Message:
        """Take in a message of the worker's, and return the one to pass on.

        A widget that the page has already is updated, and not opened again.
        """
        comm_id = message.content.get("comm_id", "")
        was_open = comm_id in self
        self.note(message)
        if message.kind == "comm_open" and was_open and (widget := self._widgets.get(comm_id)):
            return widget.message("comm_msg", comm_id)
        return message

    def note(self, message: Message) -> None:
        """Take in a message of the worker's."""
        comm_id = str(message.content.get("comm_id"))
        data = message.content.get("data")
        if message.kind == "comm_close":
            self._forget(comm_id)
        elif message.kind == "comm_open" and message.content.get("target_name") == _TARGET:
            self._forget(comm_id)
            new = _Widget(message.metadata, bool(message.metadata.get(_ORPHAN)))
            new.sizes[None] = weight(new.message("comm_open", comm_id).frames())
            self._widgets[comm_id] = new
            self._room -= new.size
        widget = self._widgets.get(comm_id)
        if widget and isinstance(data, dict) and isinstance(data.get("state"), dict):
            before = widget.size
            widget.update(data, [bytes(buffer) for buffer in message.buffers])
            self._room -= widget.size - before
        while self._room < 0:
            self._forget(next(iter(self._widgets)))

    def replay(self) -> Iterator[Message]:
        """Messages that open each widget as it is now."""
        return (each.message("comm_open", comm_id) for comm_id, each in self._widgets.items())

    def orphan_all(self) -> list[Message]:
        """Note that the worker has ended. Returns messages that disable its controls."""
        updates = []
        for comm_id, widget in list(self._widgets.items()):
            widget.is_orphan = True
            if widget.state.get("disabled") is False:
                widget.state["disabled"] = True
                updates.append(widget.message("comm_msg", comm_id))
        return updates

    def orphans(self, target: str | None = None) -> dict[str, dict[str, str]]:
        """As a `comm_info_reply` for this target lists them."""
        widgets = list(self._widgets.items()) if target in (None, _TARGET) else []
        return {comm_id: {"target_name": _TARGET} for comm_id, each in widgets if each.is_orphan}

    def answer(self, request: Message) -> list[Message] | None:
        """The answer to a front end's message for an orphan, or None if it is for no orphan."""
        comm_id = str(request.content.get("comm_id"))
        widget = self._widgets.get(comm_id)
        if not (widget and widget.is_orphan):
            return None
        if request.content.get("data", {}).get("method") != "request_state":
            return []
        update = widget.message("comm_msg", comm_id)
        update.parent = request.header
        return [update]

    def _forget(self, comm_id: str) -> None:
        if widget := self._widgets.pop(comm_id, None):
            self._room += widget.size


def refuse_all_states(request: Message) -> Message | None:
    """If a reloaded page asks for every widget at once, the `comm_close` that has it ask each one.

    ipywidgets' own answer has only the widgets of its process.
    """
    if request.kind == "comm_open" and request.content.get("target_name") == _ALL_STATES:
        content = {"comm_id": request.content["comm_id"], "data": {}}
        return Message.new("comm_close", content, request.header)
    return None
