"""The five sockets that a front end connects to, and the thread that owns them."""

import hmac
import json
import queue
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from jupyter_client.session import Session

from kcoral_jupyter.link import zmq_io
from kcoral_jupyter.link.jupyter import DELIMITER, SESSION, Message
from kcoral_jupyter.link.packets import Frames
from kcoral_jupyter.link.zmq_io import Waker

_TYPES = {
    "shell": zmq.ROUTER,
    "control": zmq.ROUTER,
    "stdin": zmq.ROUTER,
    "iopub": zmq.XPUB,
    "hb": zmq.ROUTER,
}
_PROMPT_RETRY_MS = 50


class FrontendRequest(NamedTuple):
    """A front end's message, with the ZeroMQ routing frames that its reply needs."""

    channel: str
    route: list[bytes]
    message: Message


class Sockets:
    """A kernel's sockets. `on_request` gets each message that is well signed, on their thread."""

    def __init__(
        self, connection_file: Path, on_request: Callable[[FrontendRequest], None]
    ) -> None:
        self._info = json.loads(connection_file.read_text("utf-8-sig"))
        self._on_request = on_request
        self._context: zmq.Context[Any] = zmq.Context()
        self._sockets = {channel: self._bind(channel, kind) for channel, kind in _TYPES.items()}
        self._outgoing: queue.SimpleQueue[tuple[str, Frames] | None] = queue.SimpleQueue()
        self._undelivered_prompt: Frames = ()
        self._waker = Waker()
        scheme = self._info.get("signature_scheme", "hmac-sha256")
        self._signer = Session(key=self._info.get("key", "").encode(), signature_scheme=scheme)
        self._thread = threading.Thread(target=self._run, name="front end", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, channel: str, route: list[bytes], message: Message) -> None:
        """Sign and send a message, from any thread."""
        # JupyterLab takes a change of session for a restart, and drops what it was handling.
        message.header["session"] = SESSION
        frames = message.frames()
        self._put((channel, [*route, DELIMITER, self._sign(frames), *frames]))

    def publish(self, message: Message) -> None:
        self.send("iopub", [message.kind.encode()], message)

    def withdraw_prompt(self) -> None:
        """Give up any prompt that has not been delivered, since nobody waits for its answer."""
        self._put(("stdin", ()))

    def close(self) -> None:
        """Send what is waiting, and stop."""
        self._put(None)
        self._thread.join(2)

    def _put(self, item: tuple[str, Frames] | None) -> None:
        self._outgoing.put(item)
        self._waker.wake()

    def _bind(self, channel: str, kind: int) -> "zmq.Socket[Any]":
        info = self._info
        bound: zmq.Socket[Any] = self._context.socket(kind)
        bound.linger = 1000
        bound.sndhwm = 0
        if kind == zmq.ROUTER:
            bound.router_handover = 1
            bound.router_mandatory = channel == "stdin"  # It then raises, and drops nothing.
        else:
            bound.xpub_verbose = 1  # Every subscriber gets its welcome, and not only the first.
        if info.get("curve_secretkey"):
            bound.curve_server = True
            bound.curve_secretkey = info["curve_secretkey"].encode()
        separator = ":" if info["transport"] == "tcp" else "-"
        bound.bind(f"{info['transport']}://{info['ip']}{separator}{info[f'{channel}_port']}")
        return bound

    def _sign(self, frames: Frames) -> bytes:
        return self._signer.sign(list(frames[:4]))

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (*self._sockets.values(), self._waker):
            poller.register(source, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(_PROMPT_RETRY_MS if self._undelivered_prompt else None))
            self._waker.clear(ready)
            for channel, source in self._sockets.items():
                if source in ready:
                    try:
                        self._receive(channel, source.recv_multipart())
                    except Exception:
                        traceback.print_exc()  # As ipykernel does: log it, and carry on.
            while not self._outgoing.empty():
                if (item := self._outgoing.get()) is None:
                    self._context.destroy()
                    return
                self._transmit(*item)
            if self._undelivered_prompt:
                self._transmit("stdin", self._undelivered_prompt)

    def _transmit(self, channel: str, frames: Frames) -> None:
        """Send a message. A prompt is kept until the front end can get it, or it is withdrawn.

        Each of a front end's sockets connects by itself, so the first cell can ask for a token
        before `stdin` has connected. If that prompt were dropped, the cell would wait for ever.
        """
        if channel == "stdin":
            self._undelivered_prompt = ()
        try:
            zmq_io.send(self._sockets[channel], frames)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._undelivered_prompt = frames

    def _receive(self, channel: str, frames: list[bytes]) -> None:
        if channel == "hb":
            self._sockets["hb"].send_multipart(frames)
        elif channel == "iopub":
            if frames[0].startswith(b"\x01"):
                topic = frames[0][1:]
                welcome = Message.new("iopub_welcome", {"subscription": topic.decode()})
                self.send("iopub", [topic] if topic else [], welcome)
        else:
            at = frames.index(DELIMITER)
            signature, *parts = frames[at + 1 :]
            if not hmac.compare_digest(signature, self._sign(parts)):
                raise ValueError("A message had the wrong signature, and was ignored.")
            self._on_request(FrontendRequest(channel, frames[:at], Message.parse(parts)))
