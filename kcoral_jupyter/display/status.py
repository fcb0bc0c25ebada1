"""The banner of a new session, and what `%kcoral_status` adds to it."""

import enum
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kcoral_jupyter import formatting
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import AMBER, FAINT, TEAL, Notice, plain
from kcoral_jupyter.link.environment import Environment, release
from kcoral_jupyter.link.packets import Gauge, Usage, Welcome
from kcoral_jupyter.link.rpc import VariableInfo

_MOST_NAMES = 200
_SHOWN_VERSIONS = ("torch", "numpy", "kcoral-jupyter")
# A notebook's file keeps its outputs. Only one that has just arrived may speak of the present.
_IF_FRESH = (
    "<script>if (Math.abs(Date.now() / 1000 - %d) < 30) "
    'document.currentScript.previousElementSibling.textContent = "%s"</script>'
)


class Link(enum.Enum):
    """The state of a notebook's link to its session: how it is told later, and while it lasts."""

    CONNECTED = "Last seen connected", "● Connected", TEAL
    RECONNECTING = "The link went down", "◌ Reconnecting", AMBER
    SAVED = "Saved, to be rejoined by the next cell,", "", AMBER
    LEFT = "Left running", "", FAINT
    ENDED = "Ended", "", FAINT


@dataclass
class Facts:
    """What the banner shows about a session. `round_trip` is in seconds."""

    url: str
    welcome: Welcome
    environment: Environment
    load: Usage
    round_trip: float
    project: str
    link: Link = Link.CONNECTED
    since: float = field(default_factory=time.time)
    promised: Collection[str] = ()
    """The packages that the worker has yet to install."""
    background: str = ""
    """Words on a cell that runs in the background."""


def banner(
    facts: Facts, names: Sequence[list[str]] = (), differing: Sequence[list[str]] = ()
) -> Notice:
    """The session's host, devices and versions, with tables of `name_rows` and of packages."""
    welcome = facts.welcome
    packages = facts.environment.packages
    rows: list[tuple[str, str, str]] = []
    for gauge in facts.load.gauges:
        label, _, model = gauge.name.partition(": ")
        rows.append((label, *_gauge(model, gauge, is_read=facts.link is Link.CONNECTED)))
    if not rows:
        rows.append(("Device", f"CPU. {welcome.warning}." if welcome.warning else "CPU", ""))
    elif welcome.warning:
        rows.append(("Warning", f"{welcome.warning}.", ""))
    versions = [f"Python {facts.environment.python}"]
    for name in filter(packages.__contains__, _SHOWN_VERSIONS):
        when = " (installed at first use)" if name in facts.promised else ""
        versions.append(f"{name} {packages[name]}{when}")
    name = f" ({welcome.name})" if welcome.name else ""
    ram = formatting.size(facts.load.worker_memory)
    rows += [
        ("Versions", ", ".join(versions), ""),
        ("Session", f"{welcome.session}{name}, {ram} of RAM in use", ""),
        ("Project", facts.project, ""),
        ("Round trip", f"{facts.round_trip * 1000:.1f} ms", ""),
    ]
    if facts.load.time_left is not None:
        rows.append(("Time left", formatting.duration(facts.load.time_left), ""))
    if facts.background:
        rows.append(("Background", facts.background, ""))
    text, html = _title(facts)
    text += f"\n{notices.columns([row[:2] for row in rows])}"
    html += notices.grid([[label, rich or plain(words)] for label, words, rich in rows])
    if names:
        shown = [["Name", "Type", "Size", "Where"], *names[:_MOST_NAMES]]
        if len(names) > _MOST_NAMES:
            shown.append([f"and {len(names) - _MOST_NAMES:,} more", "", "", ""])
        table = notices.table(shown, right=[2], indent="  ")
        text += f"\n\n{table.text}"
        html += f'<div style="margin-top:8px">{table.html}</div>'
    if differing:
        table = notices.table([["Imported package", "Notebook", "Worker"], *differing], indent="  ")
        hint = "`%kcoral_install` gives the worker the notebook's versions."
        text += f"\n\n{table.text}\n  {hint}"
        html += f'<div style="margin-top:8px">{table.html}{notices.marked_up(hint)}</div>'
    return Notice(text, notices.boxed(html, facts.link.value[2]))


def _title(facts: Facts) -> tuple[str, str]:
    """The first line, as text and as HTML."""
    past, present, _ = facts.link.value
    place = f"{facts.load.host} ({facts.url})"
    clock = time.strftime("%H:%M", time.localtime(facts.since))
    when = time.strftime(f"at {clock} on %d %b", time.localtime(facts.since))
    html = f'<b>{plain(place)}</b><span style="margin-left:12px;opacity:.75">{past} {when}</span>'
    if present:
        html += _IF_FRESH % (time.time(), f"{present} since {clock}")
    if facts.link is Link.CONNECTED:
        return f"Connected to {place} {when}", html
    if facts.link is Link.RECONNECTING:
        when += ". Reconnecting…"
    return f"{place}: {past} {when}", html


def _gauge(model: str, gauge: Gauge, is_read: bool) -> tuple[str, str]:
    """One GPU, as text and as HTML. Unless the GPU `is_read`, its readings are outdated."""
    if not is_read:
        return model, plain(model)
    memory = f"{formatting.size(gauge.used)} of {formatting.size(gauge.total)} in use"
    readings = [(memory, gauge.used / max(gauge.total, 1))]
    if gauge.utilisation is not None:
        readings.append((f"{gauge.utilisation}% busy", gauge.utilisation / 100))
    text = ", ".join([model, *(words for words, _ in readings)])
    meters = (notices.meter(share, 60) + words for words, share in readings)
    return text, " ".join([plain(model), *meters])


def name_rows(here: list[VariableInfo], there: list[VariableInfo]) -> list[list[str]]:
    """The name, type, size and place of each variable of either side, largest first."""
    ours = {each.name: each for each in here}
    theirs = {each.name: each for each in there}
    rows = []
    for name in ours | theirs:
        local, remote = ours.get(name), theirs.get(name)
        if not (local and remote):
            where = "notebook" if local else "worker"
        elif local.outdated:
            where = "both, newer in the worker"
        else:
            where = "both, newer in the notebook" if remote.outdated else "both"
        newest = remote if remote and not remote.outdated else local or remote
        assert newest
        device = f" ({remote.device})" if remote and remote.device else ""
        rows.append((-newest.size, name, newest.kind, where + device))
    return [
        [name, kind, formatting.size(-size) if size else "", where]
        for size, name, kind, where in sorted(rows)
    ]


def differences(here: Environment, there: Environment) -> list[str]:
    """The differences in version that can change what a notebook does."""
    found = []
    if here.python_minor != there.python_minor:
        found.append(
            f"Python is {here.python_minor} here and {there.python_minor} on the worker. Data, "
            "functions and classes cross; code without source does not."
        )
    for name in here.packages.keys() & there.packages.keys():
        ours, theirs = here.packages[name], there.packages[name]
        parts = 1 if name == "numpy" else 2
        if release(ours, parts) != release(theirs, parts):
            found.append(
                f"{name} is {ours} here and {theirs} on the worker, so results may differ."
            )
    if "torch" in there.packages.keys() - here.packages.keys():
        found.append("torch is not installed here, so tensors arrive as NumPy arrays.")
    if "torch" in here.packages.keys() - there.packages.keys():
        found.append(
            "torch is not installed on the worker, so tensors arrive there as NumPy arrays."
        )
    return sorted(found)
