"""The `vlbench list` command."""

from collections.abc import Sequence
from typing import Annotated
lazy import textwrap
lazy import tomllib

from typer import Argument

from vlbench.cli import options
from vlbench.errors import PluginError
lazy from vlbench.components.spec import ComponentKind
lazy from vlbench.registry.discovery import COMPONENT_KINDS, Registry, RegistryEntry
lazy from vlbench.registry.listing import format_description, summarize_capabilities
lazy from vlbench.utils.atomic_io import read_text

_MAX_DESCRIPTION_LENGTH = 100


def list_components(
    name: Annotated[
        str | None,
        Argument(
            help="Category to list (backbones, adapters, datasets, selectors or benchmarks), or "
            "component to describe. Default: all categories."
        ),
    ] = None,
    plugins: options.PluginsOption = None,
) -> None:
    """List the installed components, or describe one."""
    registry = Registry(plugins or ())
    categories = [
        category
        for category in (*COMPONENT_KINDS, "benchmark")
        if name in (None, category, f"{category}s")
    ]
    if name is not None and not categories:
        print("\n".join(map(format_description, registry.find_entries(name))), end="")
        return
    for kind in COMPONENT_KINDS:
        if kind in categories:
            _print_components(registry, kind)
    if "benchmark" in categories:
        _print_benchmarks(registry)
    for entry in registry.entries:
        registry.get_entry(entry.kind, entry.spec.name)  # Raises if two plugins register the name.


def _print_components(registry: Registry, kind: ComponentKind) -> None:
    table_rows = [
        (entry.spec.name, entry.package, _format_summary(entry))
        for entry in registry.list_entries(kind)
    ]
    _print_table(f"{kind.capitalize()}s", table_rows)


def _format_summary(entry: RegistryEntry) -> str:
    tags = []
    if capabilities := summarize_capabilities(entry)["provides"]:
        tags.append(capabilities)
    if entry.spec.default:
        tags.append("default")
    return f"{entry.spec.summary} [{'; '.join(tags)}]" if tags else entry.spec.summary


def _print_benchmarks(registry: Registry) -> None:
    table_rows = []
    for name, path in registry.get_benchmarks().items():
        description = tomllib.loads(read_text(path, PluginError)).get("description", "")
        table_rows.append((name, textwrap.shorten(description, _MAX_DESCRIPTION_LENGTH)))
    _print_table("Benchmarks", table_rows)


def _print_table(title: str, table_rows: Sequence[Sequence[str]]) -> None:
    column_widths = [max(map(len, column)) for column in zip(*table_rows, strict=True)]
    print(title)
    for row in table_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, column_widths, strict=True)]
        print("  " + "  ".join(cells).rstrip())
    print()
