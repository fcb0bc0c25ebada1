"""Tab completion and Shift+Tab help for values that are on the worker. Neither fetches one."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher
from IPython.utils.tokenutil import token_at_cursor

from kcoral_jupyter import patches
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.notebook.magics.comms import CommBridge
from kcoral_jupyter.notebook.magics.variable_views import VariableViews
from kcoral_jupyter.patches import Patch

_TIMEOUT = 10  # The first completion on a worker takes seconds.
_CHAIN = re.compile(r"""(?<![\w.])(\w+)(?:\.\w+|\[[^][]+\])*(?:\.\w*|\[["'][^"']*)$""")
"""A name with attributes and subscripts, which ends in an unfinished attribute or key."""


class Introspection:
    """Extends a shell's completion and its kernel's inspection to the worker's values."""

    def __init__(self, sync: ShellSync, comms: CommBridge, views: VariableViews) -> None:
        self._sync = sync
        self._comms = comms
        self._views = views
        made = patches.of(sync.shell)
        matcher = _matcher(sync, self._ask, views)
        made.insert(Patch.COMPLETION, sync.shell.Completer, "custom_matchers", matcher, first=False)
        if kernel := getattr(sync.shell, "kernel", None):
            self._inspect_here = kernel.do_inspect
            made.replace(Patch.COMPLETION, kernel, "do_inspect", self._inspect)

    def _ask(self, name: str, request: Message) -> Message | None:
        """The worker's reply about a name, unless the notebook has bound that name since."""
        is_ahead = self._sync.replica.table.bindings[name].status is SyncStatus.AHEAD
        return None if is_ahead else self._comms.ask("shell", request, _TIMEOUT)

    def _inspect(
        self, code: str, cursor_pos: int, detail_level: int = 0, omit_sections: Iterable[str] = ()
    ) -> Any:
        """The content of an `inspect_reply`: the worker's, if it has the latest and answers."""
        token = token_at_cursor(code, cursor_pos)
        if stand_in := self._views.stand_in(name := token.partition(".")[0]):
            content = {
                "code": token,
                "cursor_pos": len(token),
                "detail_level": detail_level,
                "omit_sections": list(omit_sections),
            }
            reply = self._ask(name, Message.new("inspect_request", content))
            if reply and reply.content.get("status") == "ok":
                return reply.content
            # Of an outdated copy, only the help on a method still holds.
            if self._sync.shell.object_inspect(token).get("type_name") != "method":
                data = {"text/plain": f"{name}: {stand_in}. Use it in a cell to see it."}
                return {"status": "ok", "found": True, "data": data, "metadata": {}}
        return self._inspect_here(code, cursor_pos, detail_level, omit_sections)


def _matcher(
    sync: ShellSync, ask: Callable[[str, Message], Message | None], views: VariableViews
) -> Any:
    """A matcher for IPython's completer."""

    @context_matcher(identifier="kcoral_jupyter.worker")  # type: ignore[untyped-decorator]
    def complete(context: Any) -> dict[str, Any]:
        """Names are known here. For their attributes and keys, the worker is asked."""
        token = context.token
        namespace = sync.shell.user_ns
        there = [
            n for n in sync.replica.table.bindings if n not in namespace and results.is_users(n)
        ]
        found = [name for name in there if token and name.startswith(token)]
        chain = _CHAIN.search(context.text_until_cursor)
        if chain and views.stand_in(chain[1]):
            code = chain[0]
            request = Message.new("complete_request", {"code": code, "cursor_pos": len(code)})
            if reply := ask(chain[1], request):
                start = code[: reply.content.get("cursor_start", 0)]
                before = len(code) - len(token)
                found = [(start + match)[before:] for match in reply.content.get("matches", ())]
        return {"completions": [SimpleCompletion(text, type="worker") for text in found]}

    return complete
