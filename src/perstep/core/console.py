"""Progress on standard error, which leaves standard output to results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from perstep.core.errors import InputError

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_bars: list[Progress] = []

quiet = ContextVar("quiet", default=False)
"""Where it is set no bar is shown, as for the many small jobs inside one that has its own."""


@contextmanager
def progress(label: str, total: int, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal while the block runs, and yield what advances it."""
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_hidden = quiet.get() or not (shown and stderr.is_terminal)
    with Progress(*columns, console=stderr, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(label, total=total)
        _bars.append(bar)
        try:
            yield lambda: bar.advance(task)
        finally:
            _bars.remove(bar)


@contextmanager
def paused() -> Iterator[None]:
    """Take the bars off the terminal, where they would draw over a question to a person."""
    hidden = list(_bars)
    for bar in reversed(hidden):
        bar.stop()
    try:
        yield
    finally:
        for bar in (bar for bar in hidden if bar in _bars):
            bar.start()


def printable(text: str) -> str:
    """Spell out control characters, or a model's text could hide a part of itself."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def typed(question: str) -> str:
    """Return the line with which a person answers."""
    stderr.print(question, end="")
    if not (line := sys.stdin.readline()):
        raise InputError("the input ended before a person had answered")
    return line.strip()
