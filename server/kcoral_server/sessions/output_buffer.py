"""What a worker has said that is not yet on its way to the client, in order and within bounds."""

from collections import deque
from dataclasses import dataclass, field

from kcoral_jupyter import formatting
from kcoral_jupyter.link import jupyter
from kcoral_jupyter.link.packets import Body, Frames, Jupyter, MissedOutput, weight
from kcoral_server.settings import MAX_BUFFERED_OUTPUT

_LONGEST_TEXT = 1 << 16


@dataclass
class _Text:
    """Consecutive text of one stream and one cell, which becomes a single message."""

    name: str
    parent: bytes
    missed: bool = False
    pieces: list[str] = field(default_factory=list)
    size: int = 400

    def message(self) -> tuple[Body, Frames]:
        content = {"name": self.name, "text": "".join(self.pieces)}
        header, _, metadata, encoded = jupyter.Message.new("stream", content).frames()
        body = MissedOutput() if self.missed else Jupyter("iopub")
        return body, [header, self.parent, metadata, encoded]


@dataclass
class _Packet:
    """Anything but text. A packet can be cut only if it `is_output`."""

    body: Body
    payload: Frames
    is_output: bool
    size: int


class OutputBuffer:
    """A bounded queue of packets for the client.

    Text is merged as it comes. Past the limit the oldest output is cut, and a mark says so.
    """

    def __init__(self) -> None:
        self.size = 0
        self._items: deque[_Text | _Packet] = deque()
        self._uncut: deque[_Packet] = deque()  # Older than the cut, but not output.
        self._cut = 0
        self._cut_parent = b"{}"

    def __bool__(self) -> bool:
        return bool(self._items or self._uncut or self._cut)

    def add_text(self, name: str, parent: bytes, text: str, missed: bool = False) -> None:
        last = self._items[-1] if self._items else None
        if (
            not isinstance(last, _Text)
            or (last.name, last.parent) != (name, parent)
            or last.size > _LONGEST_TEXT
        ):
            self._items.append(last := _Text(name, parent, missed))
            self.size += last.size
        if len(last.pieces) > 100:
            last.pieces = ["".join(last.pieces)]
        last.pieces.append(text)
        last.size += len(text)
        self._grow(len(text))

    def add(self, body: Body, payload: Frames, is_output: bool = False) -> None:
        self._items.append(item := _Packet(body, payload, is_output, weight(payload)))
        self._grow(item.size)

    def pop(self) -> tuple[Body, Frames]:
        """Take the oldest packet. The mark for any cut comes first."""
        if self._cut:
            size = formatting.size(self._cut)
            mark = f"\n[{size} of output was cut here, as nobody was reading]\n"
            self._cut = 0
            return _Text("stderr", self._cut_parent, pieces=[mark]).message()
        item = (self._uncut or self._items).popleft()
        self.size -= item.size
        return item.message() if isinstance(item, _Text) else (item.body, item.payload)

    def _grow(self, count: int) -> None:
        """Count `count` more bytes, and cut the oldest output until the rest fits."""
        self.size += count
        while self.size > MAX_BUFFERED_OUTPUT and len(self._items) > 1:
            oldest = self._items.popleft()
            if isinstance(oldest, _Packet) and not oldest.is_output:
                self._uncut.append(oldest)
                continue
            self.size -= oldest.size
            self._cut += oldest.size
            self._cut_parent = (
                oldest.parent if isinstance(oldest, _Text) else bytes(oldest.payload[1])
            )
