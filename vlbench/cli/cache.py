"""The `vlbench cache` and `vlbench cache prune` commands."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Context, Option, Typer
lazy from rich.filesize import decimal as format_size

import vlbench

cache_app = Typer(invoke_without_command=True)


@cache_app.callback()
def show_cache_usage(context: Context) -> None:
    """Show the disk usage of the cache, or prune it."""
    if context.invoked_subcommand is None:
        _print_entries(vlbench.cache_usage(), total_label=f"in {vlbench.cache_folder()}")


@cache_app.command("prune")
def prune_cache(
    categories: Annotated[
        list[str] | None,
        Argument(help="Cache categories, as listed by `vlbench cache`. Default: features."),
    ] = None,
    older_than: Annotated[
        float,
        Option(
            metavar="DAYS",
            min=0,
            show_default=False,
            help="Minimum time since an entry was last used; 0 deletes all entries. Default: 30.",
        ),
    ] = 30,
) -> None:
    """Delete cache entries that have not been used recently.

    Only files that vlbench wrote are deleted.
    """
    deleted_entries = vlbench.prune_cache(categories or ["features"], older_than)
    _print_entries(deleted_entries, total_label="freed")


def _print_entries(entries: Sequence[vlbench.CacheEntry], total_label: str) -> None:
    for entry in entries:
        name = f"{entry.part} {entry.label}".rstrip()
        print(f"{format_size(entry.bytes):>10}  {entry.idle_days:4.0f} days idle  {name}")
    total_bytes = sum(entry.bytes for entry in entries)
    print(f"{format_size(total_bytes):>10}  {total_label}")
