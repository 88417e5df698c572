"""Listing and description of components. Only describing a component imports its class."""

import inspect
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from vlbench.components.spec import ComponentKind
from vlbench.errors import ConfigError, suggest_closest_name
from vlbench.registry.discovery import COMPONENT_KINDS, Registry, RegistryEntry
lazy from vlbench.registry.instantiation import (
    BASE_CLASSES,
    format_parameter_value,
    import_target_class,
    inspect_shared_parameters,
)
lazy from vlbench.registry.parameters import REQUIRED, inspect_parameters


def list_components(
    kind: ComponentKind | None = None, plugins: Iterable[str | PathLike[str]] = ()
) -> list[RegistryEntry]:
    """List the available backbones, adapters, datasets and selectors, without importing them.

    Args:
        kind: `"backbone"`, `"adapter"`, `"dataset"` or `"selector"`. None lists all kinds.
        plugins: The paths of single-file plugins to load in addition to the installed plugins.

    Returns:
        One entry per component, with its `kind`, `spec` and `package`, grouped by kind and sorted
        by name. A dataset's benchmark files are in `spec.benchmarks`.

    Raises:
        ConfigError: If `kind` is unknown.
        PluginError: If a file in `plugins` cannot be loaded.
    """
    if kind is not None and kind not in COMPONENT_KINDS:
        hint = suggest_closest_name(str(kind), COMPONENT_KINDS)
        raise ConfigError(f"Unknown component kind '{kind}'. {hint}")
    registry = Registry(map(Path, plugins))
    selected_kinds = [kind] if kind else COMPONENT_KINDS
    return [
        entry for selected_kind in selected_kinds for entry in registry.list_entries(selected_kind)
    ]


def describe(name: str, plugins: Iterable[str | PathLike[str]] = ()) -> str:
    """Describe a component: its parameters and their defaults, license, training data and citation.

    Args:
        name: The name of a component of any kind.
        plugins: The paths of single-file plugins to load in addition to the installed plugins.

    Returns:
        The text that `vlbench list NAME` prints.

    Raises:
        ConfigError: If no component is registered as `name`.
        PluginError: If a file in `plugins` cannot be loaded, or the component cannot be imported.
    """
    entries = Registry(map(Path, plugins)).find_entries(name)
    return "\n".join(map(format_description, entries))


def summarize_capabilities(entry: RegistryEntry) -> dict[str, str]:
    """Return those of `needs`, `uses` and `provides` that apply to `entry`, comma-separated."""
    spec = entry.spec
    provides = ", ".join(spec.provides)
    if entry.kind in ("adapter", "selector"):
        return {"needs": ", ".join(spec.needs), "uses": ", ".join(spec.uses), "provides": provides}
    if entry.kind == "backbone" and not provides:
        return {"provides": "pooled"}
    return {"provides": provides}


def format_description(entry: RegistryEntry) -> str:
    """Format the metadata, parameters and class docstring of `entry` as plain text."""
    spec = entry.spec
    target_class = import_target_class(entry)
    lines = [f"{spec.name} ({entry.kind}): {spec.summary}".removesuffix(": "), ""]
    lines += [
        f"  {heading + ':':<14}{value}"
        for heading, value in _collect_metadata(entry).items()
        if value
    ]
    parameters = inspect_parameters(target_class, spec.params)
    parameters |= inspect_shared_parameters(entry, parameters)
    if parameters:
        lines += ["", "  Parameters:"]
    for name, parameter in parameters.items():
        if parameter.default is REQUIRED:
            lines.append(f"    {name} (required)")
        else:
            lines.append(f"    {name}={format_parameter_value(parameter.default)}")
    docstring = inspect.cleandoc(target_class.__doc__ or "")
    # A dataclass without a docstring gets its signature as `__doc__`.
    is_signature = docstring.startswith(f"{target_class.__name__}(")
    if docstring and not is_signature and target_class not in BASE_CLASSES.values():
        lines.append("")
        lines += [f"  {line}".rstrip() for line in docstring.splitlines()]
    return "\n".join(lines) + "\n"


def _collect_metadata(entry: RegistryEntry) -> dict[str, str]:
    spec = entry.spec
    metadata = {"package": entry.package, "version": spec.version, **summarize_capabilities(entry)}
    if spec.trained_on:
        metadata["trained on"] = ", ".join(spec.trained_on)
    elif entry.kind == "backbone":
        metadata["trained on"] = "unknown" if spec.trained_on is None else "nothing"
    return metadata | {
        "benchmarks": ", ".join(path.stem for path in spec.benchmarks),
        "prompt pools": ", ".join(spec.prompts),
        "license": spec.license,
        "citation": spec.citation,
        "caveat": spec.caveat,
    }
