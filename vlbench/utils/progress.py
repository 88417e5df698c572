"""Progress bars and the package's logger, which both write to standard error."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar

lazy from rich.console import Console
lazy from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

logger = logging.getLogger("vlbench")
_active_display: ContextVar[Progress | None] = ContextVar("active_display", default=None)


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[None]:
    """Display the progress bars that are opened inside the `with` block, if `enabled`."""
    if not enabled or _active_display.get() is not None:
        yield
        return
    console = Console(stderr=True)
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("remaining"),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    reset_token = _active_display.set(display)
    try:
        with display:
            yield
    finally:
        _active_display.reset(reset_token)


@contextmanager
def open_progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Open a progress bar of `total` steps, and yield a function that advances it by a step count.

    If standard error is not a terminal, print `description` once instead.
    """
    display = _active_display.get()
    if display is None or total == 0:
        yield lambda _: None
        return
    if display.disable:
        display.console.out(f"{description} ({total})" if total else description, highlight=False)
    task_id = display.add_task(description, total=total)
    try:
        yield lambda step_count: display.advance(task_id, step_count)
    finally:
        display.remove_task(task_id)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items` with a progress bar, if the current command displays progress.

    Args:
        items: The items to iterate over.
        description: The label of the progress bar.
        total: The number of items. It is used only if `items` has no length.

    Yields:
        Each element of `items`.
    """
    if isinstance(items, Sized):
        total = len(items)
    with open_progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)
