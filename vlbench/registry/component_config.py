"""Parsing of component references: `NAME`, `NAME:key=value,key=value`, a table or an object."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

lazy from numpy.typing import NDArray
lazy from pandas import DataFrame

from vlbench.components.spec import Component, Spec
from vlbench.errors import ConfigError

type InMemoryInput = DataFrame | NDArray[Any] | tuple[Any, Any]
"""A manifest, a feature array, a (paths, features) pair or a (torch module, transform) pair."""

type ComponentLike = str | PathLike[str] | Mapping[str, Any] | Spec | Component | InMemoryInput
"""Any value that the Python API accepts as a component."""

MAX_SWEEP_SIZE = 1000

_ASSIGNMENT_PATTERN = r"\s*[A-Za-z_][\w-]*\s*="


@dataclass(frozen=True)
class ComponentConfig:
    """A requested component and its parameters, before registry lookup and validation."""

    name: str
    params: Mapping[str, Any] = field(default_factory=dict)
    base_directory: Path = Path()
    """The directory against which relative paths are resolved."""
    python_object: Spec | Component | None = None
    """The object that a Python caller passed instead of a name."""


def parse_component_configs(
    component: ComponentLike | ComponentConfig, base_directory: Path = Path()
) -> list[ComponentConfig]:
    """Parse `component` into a list of `ComponentConfig`.

    Args:
        component: A string, path, table, `Spec` or component instance.
        base_directory: The directory against which relative paths are resolved.

    Returns:
        One config or, for a table with list values, one config per combination of those values.

    Raises:
        ConfigError: If `component` is malformed, or its sweep is empty or too large.
    """
    if isinstance(component, ComponentConfig):
        return [component]
    if isinstance(component, Spec):
        return [ComponentConfig(component.name, python_object=component)]
    if isinstance(component, Component):
        return [ComponentConfig(_to_kebab_case(type(component).__name__), python_object=component)]
    if isinstance(component, PathLike):
        return [ComponentConfig(str(component), base_directory=base_directory)]
    if isinstance(component, str):
        return [_parse_config_string(component, base_directory)]
    if isinstance(component, Mapping) and isinstance(component.get("name"), str):
        return _expand_sweep(component, base_directory)
    raise ConfigError(
        f'{component!r} is not a component: expected a string "NAME:key=value" or a table '
        '{ name = "NAME", key = 1 }.'
    )


def _to_kebab_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", class_name).strip("-").lower()


def _expand_sweep(table: Mapping[str, Any], base_directory: Path) -> list[ComponentConfig]:
    name = table["name"].strip()
    parameter_grid = {
        key: value if isinstance(value, list) else [value]
        for key, value in table.items()
        if key != "name"
    }
    for key, values in parameter_grid.items():
        if not values:
            raise ConfigError(
                f"Parameter '{key}' of '{name}' is an empty list. Specify at least one value."
            )
    combination_count = math.prod(map(len, parameter_grid.values()))
    if combination_count > MAX_SWEEP_SIZE:
        raise ConfigError(
            f"The parameter sweep of '{name}' has {combination_count:,} combinations, but the "
            f"limit is {MAX_SWEEP_SIZE:,}. Remove values from its lists."
        )
    return [
        ComponentConfig(name, dict(zip(parameter_grid, combination, strict=True)), base_directory)
        for combination in itertools.product(*parameter_grid.values())
    ]


def _parse_config_string(config_string: str, base_directory: Path) -> ComponentConfig:
    # Paths and hub ids contain colons and commas, so only those before `key=` are separators.
    separator = re.search(f":(?={_ASSIGNMENT_PATTERN})", config_string)
    if separator is None:
        return ComponentConfig(config_string.strip(), base_directory=base_directory)
    name = config_string[: separator.start()].strip()
    params: dict[str, str] = {}
    for assignment in re.split(f",(?={_ASSIGNMENT_PATTERN})", config_string[separator.end() :]):
        key, value = map(str.strip, assignment.split("=", maxsplit=1))
        if key in params:
            raise ConfigError(
                f"Parameter '{key}' is set twice in '{config_string}', to '{params[key]}' and "
                f"'{value}', expected 1 value. Remove one of the values."
            )
        params[key] = value
    return ComponentConfig(name, params, base_directory)
