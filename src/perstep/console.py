"""Progress on standard error, which leaves standard output to results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_bars: list[Progress] = []


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal while the block runs, and yield what advances it."""
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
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
