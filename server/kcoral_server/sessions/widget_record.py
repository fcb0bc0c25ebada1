"""What a client that attaches needs, in order to show a session's widgets."""

import contextlib
from collections import deque

from kcoral_jupyter.link.jupyter import COMMS, Message
from kcoral_jupyter.link.packets import Frames
from kcoral_jupyter.link.widgets import VIEW, Widgets
from kcoral_server.settings import MAX_WIDGET_STATE

_MOST_VIEWS = 100


class WidgetRecord:
    """The state of the worker's widgets, and the outputs by which the running cell shows them."""

    def __init__(self) -> None:
        self._widgets = Widgets(MAX_WIDGET_STATE)
        self._views: deque[Frames] = deque(maxlen=_MOST_VIEWS)

    def note(self, kind: str, payload: Frames) -> None:
        """Take in a Jupyter message of the worker's."""
        if kind in COMMS:
            with contextlib.suppress(TypeError, IndexError):  # It is no widget's after all.
                self._widgets.note(Message.parse(payload))
        elif kind == "display_data" and _shows_widget(payload):
            self._views.append(payload)

    def end_cell(self) -> None:
        self._views.clear()

    def end_worker(self) -> None:
        self._views.clear()
        self._widgets.orphan_all()

    def before(self, missed: list[Frames], *, only_if_shown: bool = False) -> list[Frames]:
        """What must go ahead of the `missed` output: the widgets, and views that it lacks."""
        if only_if_shown and not any(map(_shows_widget, missed)):
            return []
        headers = {bytes(payload[0]) for payload in missed}
        views = [payload for payload in self._views if bytes(payload[0]) not in headers]
        return [*(message.frames() for message in self._widgets.replay()), *views]


def _shows_widget(payload: Frames) -> bool:
    return VIEW.encode() in bytes(payload[3])
