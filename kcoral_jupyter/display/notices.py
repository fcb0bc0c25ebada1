"""Our own messages under a cell, and the pieces of HTML and text that they are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any, Literal

from kcoral_jupyter import formatting

# Colours are the page's own, or translucent, so that they work in any theme.
TEAL = "#14a3a3"
AMBER = "#e09112"
FAINT = "rgba(128,128,128,.22)"
FONT = "font:12px/1.55 var(--jp-ui-font-family,system-ui,sans-serif)"
_INSTALLING = "installing"


@dataclass(frozen=True)
class Notice:
    """A message to display, as plain text and as HTML."""

    text: str
    html: str
    banner_id: str = ""
    """For a session's banner, the `display_id` by which it is kept up to date."""
    is_installing: bool = False
    """Whether the notice shows an installation. Time limits stand still until it is replaced."""

    def content(self, display_id: str | None = None) -> dict[str, Any]:
        """The content of a `display_data` message."""
        display_id = display_id or self.banner_id
        return {
            "data": {"text/plain": self.text, "text/html": self.html},
            "metadata": {"kcoral": {_INSTALLING: True} if self.is_installing else {}},
            "transient": {"display_id": display_id} if display_id else {},
        }


NOTHING = Notice("", "")


def quiet(text: str) -> Notice:
    """A notice in faint text, for what needs no action."""
    return Notice(text, f'<div style="{FONT};opacity:.7">{marked_up(text)}</div>')


def installing(text: str) -> Notice:
    """The progress of an installation. It must be replaced when that ends."""
    return replace(quiet(text), is_installing=True)


def track_installations(under_way: set[str], content: dict[str, Any]) -> None:
    """Update the display ids of the installations `under_way` from an output message's content."""
    match content:
        case {"metadata": {"kcoral": dict(marks)}, "transient": {"display_id": str(display_id)}}:
            if marks.get(_INSTALLING):
                under_way.add(display_id)
            else:
                under_way.discard(display_id)


def warning(text: str) -> Notice:
    return Notice(text, boxed(marked_up(text), AMBER))


def link(text: str, url: str) -> Notice:
    anchor = f'<a href="{escape(url)}" target="_blank">{plain(url)}</a>'
    return Notice(f"{text} {url}", f'<div style="{FONT}">{marked_up(text)} {anchor}</div>')


def progress(verb: str, done: int, total: int, rate: float) -> Notice:
    """A transfer's progress bar, for `done` of `total` bytes at `rate` bytes a second."""
    share = min(done / total, 1)
    words = f"{formatting.size(done)} of {formatting.size(total)}, {formatting.size(rate)}/s"
    text = f"{verb} [{'#' * round(share * 20):20}] {words}"
    return Notice(text, f'<div style="{FONT}">{verb} {meter(share, 200)} {words}</div>')


def meter(share: float, width: int) -> str:
    """A bar of `width` pixels, of which `share` is filled."""
    return (
        f'<span style="display:inline-block;width:{width}px;height:6px;margin:0 6px 1px;'
        f'border-radius:3px;background:linear-gradient(to right,{TEAL} {share:.1%},{FAINT} 0)">'
        "</span>"
    )


def boxed(html: str, colour: str) -> str:
    """HTML with a coloured rule down its left side."""
    return f'<div style="{FONT};border-left:3px solid {colour};padding:2px 10px">{html}</div>'


def grid(
    rows: Sequence[Sequence[str]],
    right: Sequence[int] = (),
    labels: Literal["row", "column", None] = "column",
) -> str:
    """Lay out rows of HTML cells, with the columns in `right` aligned right.

    `labels` says whether the first row or the first column is faint. This is not a `<table>`, which
    every front end would stripe its own way.
    """
    cells = []
    for line, row in enumerate(rows):
        for column, cell in enumerate(row):
            is_label = (labels == "row" and line == 0) or (labels == "column" and column == 0)
            style = "text-align:right;" if column in right else ""
            style += "opacity:.65" if is_label else ""
            cells.append(f'<span style="{style}">{cell}</span>')
    layout = f"display:grid;grid-template-columns:repeat({len(rows[0])},auto);justify-content:start"
    return f'<div style="{layout};column-gap:16px">{"".join(cells)}</div>'


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), indent: str = "") -> Notice:
    """Rows of plain text, of which the first is the heading, in both forms."""
    cells = [list(map(plain, row)) for row in rows]
    return Notice(columns(rows, indent), grid(cells, right, labels="row"))


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Lay out rows of plain text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)


def plain(text: str) -> str:
    """Users' text as HTML. The span keeps MathJax from reading its dollar signs."""
    return escape(text).replace("$", "<span>$</span>").replace("\n", "<br>")


def marked_up(text: str) -> str:
    """Our own text as HTML, with what is in backticks set as code."""
    parts = map(plain, text.split("`"))
    return "".join(f"<code>{part}</code>" if i % 2 else part for i, part in enumerate(parts))
