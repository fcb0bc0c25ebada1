"""Tell a waiting user that the link is down, and that it is back."""

from kcoral_jupyter import interrupts
from kcoral_jupyter.client.frontend import Console, LiveLine
from kcoral_jupyter.display import notices
from kcoral_jupyter.hosts.launchers.base import Launcher


class OutageNotice:
    """One line about the link, which is rewritten as that changes."""

    def __init__(self, launcher: Launcher, console: Console) -> None:
        self._launcher = launcher
        self._line = LiveLine(console)
        self._text = ""
        self._tried_despite: str | None = None
        """The obstacle at this wait's last attempt to reconnect, if there has been one."""

    def begin_wait(self) -> None:
        self._tried_despite = None

    def link_is_down(self, is_cell_running: bool, may_ask: bool) -> None:
        """With `may_ask`, also try to reconnect, for which the user may be asked a password."""
        launcher = self._launcher
        if may_ask and self._tried_despite != launcher.obstacle:
            with interrupts.raising():
                launcher.try_again()
            self._tried_despite = launcher.obstacle
        text = f"The link to {launcher.address} is down. {launcher.obstacle or 'Reconnecting…'}"
        if is_cell_running:
            text += " The cell runs on, and its output will follow."
        if text != self._text:
            self._line.set(notices.warning(text))
        self._text = text

    def link_is_up(self) -> None:
        if self._text:
            self._line.finish(notices.quiet("The link was down, and is back."))
        self._text = ""

    def remove(self) -> None:
        self._line.finish()
