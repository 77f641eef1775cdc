"""Progress and messages, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 30


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar with a time estimate, or in a log file an occasional line. Yields the function that advances it."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    times = TimeElapsedColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns,
        *times,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    task = bar.add_task(description, total=total, completed=done)
    started = told = monotonic()

    def advance(count: int) -> None:
        nonlocal told
        bar.advance(task, count)
        now, reached = monotonic(), int(bar.tasks[0].completed)
        if not console.is_terminal and now - told > _SECONDS_BETWEEN_LINES and done < reached < total:
            say(
                f"{description}: {reached}/{total}, about "
                f"{(now - started) * (total - reached) / (reached - done):.0f} s left"
            )
            told = now

    with bar:
        yield advance
