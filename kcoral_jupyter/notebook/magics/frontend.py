"""Show a worker's output in the notebook's own shell, be that a kernel or a terminal."""

import functools
import sys
from typing import Any

from kcoral_jupyter import ipykernel_internals
from kcoral_jupyter.client.frontend import Sink, Terminal
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.notebook.magics.comms import CommBridge
from kcoral_jupyter.syntax import editor_requests


class ShellFrontend(Terminal):
    """The `Frontend` of a notebook that uses the magics."""

    def __init__(self, shell: Any, comms: CommBridge) -> None:
        self.kernel = getattr(shell, "kernel", None)
        self.comms = comms
        self._shell = shell

    def show(self, message: Message) -> None:
        """Show output through the shell, so that `%%capture` and the like see it too."""
        content = message.content
        publisher = self._shell.display_pub
        match message.kind:
            case "stream":
                stream = sys.stderr if content["name"] == "stderr" else sys.stdout
                stream.write(content["text"])
                stream.flush()
            case "display_data" | "update_display_data":
                is_update = message.kind != "display_data"
                transient = content.get("transient")
                publisher.publish(
                    content["data"], content["metadata"], transient=transient, update=is_update
                )
            case "clear_output":
                publisher.clear_output(wait=content["wait"])
            case "execute_result":
                self._show_result(content["data"], content["metadata"])
            case "error" if not self.kernel:
                print("\n".join(content["traceback"]))
            case _:
                self.comms.publish(message, self._shell.get_parent() if self.kernel else None)

    def _show_result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        hook = self._shell.displayhook
        if id(sys.displayhook) != id(hook):  # As under `%%capture`.
            self._shell.display_pub.publish(data, metadata)
            return
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.log_output(data)
        hook.finish_displayhook()

    @property
    def has_page(self) -> bool:
        return bool(self.kernel)

    @property
    def editors_purpose(self) -> editor_requests.Purpose | None:
        """What the running request is for, if it is an editor's own."""
        request = self._shell.get_parent() if self.kernel else {}
        return editor_requests.purpose(request.get("content", {}))

    def pin(self) -> Sink:
        if not self.kernel:
            return _print
        return functools.partial(self.comms.publish, parent=self._shell.get_parent())

    def forward(self, channel: str, message: Message) -> None:
        self.comms.on_message(channel, message)

    def worker_lost(self) -> None:
        self.comms.worker_lost()

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        if self.editors_purpose:
            return  # VS Code takes a hidden request's first output for its answer.
        if self.kernel:
            self._shell.display_pub.publish(**notice.content(display_id), update=update)
        elif not display_id:
            print(notice.text, file=sys.stderr)
        elif sys.stderr.isatty():
            print(f"\r\x1b[K{notice.text}", end="", file=sys.stderr, flush=True)
        elif notice.text and not update:
            print(notice.text, file=sys.stderr)

    @property
    def can_ask(self) -> bool:
        return ipykernel_internals.allows_input(self.kernel) if self.kernel else super().can_ask


def _print(message: Message) -> None:
    """Show a message in a terminal, without the shell, which may be running another cell."""
    content = message.content
    shown = content.get("data", {})
    if message.kind == "stream":
        print(content["text"], end="", file=getattr(sys, content["name"]), flush=True)
    elif text := "\n".join(content.get("traceback", ())) or shown.get("text/plain"):
        print(text, file=sys.stderr if "kcoral" in content.get("metadata", ()) else sys.stdout)
