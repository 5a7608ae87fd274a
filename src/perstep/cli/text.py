"""Printing for a person to read. Text from logs is only ever shown as text."""

from collections.abc import Iterable
from typing import TypeAlias

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from perstep.core.errors import counted as counted

MOST_CHARACTERS = 120

Line: TypeAlias = tuple[str, str | Text | Table]

stdout = Console(markup=False, emoji=False, highlight=False)


def excerpt(text: str | None) -> Text:
    """Return text on one line, with control characters escaped so a terminal cannot obey them."""
    text = text or ""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:MOST_CHARACTERS])
    return Text(shown + "…" * (len(text) > MOST_CHARACTERS))


def figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3g}"


def columns(*headers: Column | str) -> Table:
    return Table(*headers, box=None, header_style="dim")


def say(text: str) -> None:
    stdout.print(text, soft_wrap=True)


def print_sections(*sections: Iterable[Line]) -> None:
    """Print titles beside their lines, with a gap after each section that has any."""
    page = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for line in [line for lines in map(list, sections) if lines for line in (("", ""), *lines)][1:]:
        page.add_row(*line)
    for segments in stdout.render_lines(page, pad=False):
        line_ = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line_.rstrip()
        stdout.print(line_)
