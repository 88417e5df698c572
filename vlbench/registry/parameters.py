"""Inspection of a component's constructor parameters, and validation of their values."""

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import ConfigDict, TypeAdapter, ValidationError

from vlbench.components.spec import Location
from vlbench.errors import ConfigError, suggest_closest_name

REQUIRED = inspect.Parameter.empty
"""The `default` of a parameter that has none."""

_VALIDATION_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


def _expand_aliases(
    annotation: Any,
    type_arguments: Mapping[Any, object],
    enclosing_aliases: tuple[TypeAliasType, ...] = (),
) -> Any:
    """Return `annotation` with each `type` alias, at any depth, replaced by its value.

    Args:
        annotation: A type annotation, or an argument of one.
        type_arguments: The values of the type variables of the enclosing generic alias.
        enclosing_aliases: The aliases being expanded. Recursive references are not expanded.
    """
    if isinstance(annotation, TypeVar):
        return type_arguments.get(annotation, annotation)
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    expanded_arguments = tuple(
        _expand_aliases(argument, type_arguments, enclosing_aliases) for argument in arguments
    )
    alias = annotation if origin is None else origin
    if isinstance(alias, TypeAliasType) and alias not in enclosing_aliases:
        alias_arguments = dict(zip(alias.__type_params__, expanded_arguments, strict=False))
        return _expand_aliases(alias.__value__, alias_arguments, (*enclosing_aliases, alias))
    return annotation if expanded_arguments == arguments else origin[expanded_arguments]


def _strip_metadata(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _expand_user(path: str | Path) -> Path:
    # `Path.expanduser` raises for "~name" if there is no such user, but it may be a file name.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_path_like(value: object) -> bool:
    """Return whether `value` is a `Path`, or a string with a directory separator or a suffix.

    A plain word is not path-like, since it may name an existing file by coincidence.
    """
    if isinstance(value, str):
        return bool(re.search(r"\w[/\\]|[/\\.]\w", value))
    return isinstance(value, Path)


@dataclass(frozen=True)
class ComponentParameter:
    """A parameter of a component's constructor."""

    name: str
    annotation: Any
    default: Any
    """The default value, or `REQUIRED`."""

    @cached_property
    def accepted_types(self) -> tuple[Any, ...]:
        """The union members of `annotation`, or `(annotation,)`, with aliases expanded."""
        annotation = _expand_aliases(self.annotation, {})
        return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)

    def find_paths(self, value: object) -> list[Path]:
        """Return the absolute paths of the local files and directories that `value` names.

        A `Path`, or a string for a `Path` parameter, always counts. Any other string counts if
        such a path exists, unless the parameter is a `Literal`.
        """
        if isinstance(value, list | tuple):
            return [path for item in value for path in self.find_paths(item)]
        if all(get_origin(accepted_type) is Literal for accepted_type in self.accepted_types):
            return []
        if isinstance(value, Path):
            return [value.expanduser().absolute()]
        # A string without a word character, such as "." or "/", may be a delimiter.
        if isinstance(value, str) and re.search(r"\w", value):
            path = _expand_user(value)
            if Path in self.accepted_types or path.exists():
                return [path.absolute()]
        return []

    def convert_value(self, value: object, base_directory: Path) -> Any:
        """Convert `value` to the parameter's type. Strings can become numbers, tuples and None.

        Args:
            value: A value from the command line, a benchmark file or Python.
            base_directory: The directory against which relative paths are resolved.

        Raises:
            pydantic.ValidationError: If `value` is invalid for the parameter's type.
        """
        if isinstance(value, str) and value.lower() == "none" and type(None) in self.accepted_types:
            return None
        base_types = list(map(_strip_metadata, self.accepted_types))
        accepts_sequence = any(get_origin(base_type) in (tuple, list) for base_type in base_types)
        if accepts_sequence and isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        elif accepts_sequence and not isinstance(value, tuple | list):
            value = [value]
        value = self._resolve_paths(value, base_directory)
        literals = {
            str(literal): literal for base_type in base_types for literal in get_args(base_type)
        }
        if isinstance(value, str) and isinstance(literals.get(value), int):
            value = literals[value]  # pydantic does not convert "224" to Literal[224].
        # pydantic rejects `config` for dataclasses and models, unless they are nested in a tuple.
        validator = TypeAdapter(tuple[self.annotation], config=_VALIDATION_CONFIG)  # type: ignore[name-defined]
        (converted_value,) = validator.validate_python((value,))
        return converted_value

    def _resolve_paths(self, value: object, base_directory: Path) -> object:
        """Return `value` with its paths resolved against `base_directory`."""
        if isinstance(value, list | tuple):
            return [self._resolve_paths(item, base_directory) for item in value]
        if not isinstance(value, str | Path) or value == "":
            return value
        path = (base_directory / _expand_user(value)).absolute()
        for accepted_type in self.accepted_types:
            if accepted_type is Path or Path in get_args(accepted_type):
                return path
        may_be_path = Location.__value__ in self.accepted_types or is_path_like(value)
        return str(path) if may_be_path and path.exists() else value


def inspect_parameters(
    target_class: type, preset: Mapping[str, object]
) -> dict[str, ComponentParameter]:
    """Return the constructor parameters of `target_class`, with defaults overridden by `preset`.

    A parameter without an annotation gets the type of its default, if that is a number or string.
    """
    signature = inspect.signature(target_class)
    constructor = inspect.getattr_static(target_class, "__init__")
    try:
        annotations = get_type_hints(constructor, include_extras=True)
    except NameError:
        # A dataclass's constructor has the globals of its own module only, so it cannot resolve
        # the string annotation of a field that it inherits from another module.
        annotations = get_type_hints(target_class, include_extras=True)
    parameters = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = preset.get(name, parameter.default)
        inferred_type = type(default) if isinstance(default, int | float | str) else Any
        parameters[name] = ComponentParameter(name, annotations.get(name, inferred_type), default)
    return parameters


def validate_parameters(
    parameters: Mapping[str, ComponentParameter],
    raw_values: Mapping[str, object],
    base_directory: Path,
    component_description: str,
) -> dict[str, Any]:
    """Convert `raw_values` to the types that `parameters` declare.

    Args:
        parameters: The constructor's parameters, by name.
        raw_values: The user's values. Hyphens in their names are read as underscores.
        base_directory: The directory against which relative paths are resolved.
        component_description: The component's kind and name, for error messages.

    Returns:
        The converted values, by parameter name.

    Raises:
        ConfigError: If a name is unknown, a value is invalid or a required parameter is missing.
    """
    values = {}
    for raw_name, raw_value in raw_values.items():
        name = raw_name.replace("-", "_")
        if name not in parameters:
            raise ConfigError(
                f"The {component_description} has no parameter '{raw_name}'. "
                + _format_parameter_hint(name, parameters)
            )
        try:
            values[name] = parameters[name].convert_value(raw_value, base_directory)
        except ValidationError as error:
            reasons = "; ".join(dict.fromkeys(detail["msg"] for detail in error.errors()))
            raise ConfigError(
                f"Invalid value {raw_name}={raw_value} for the {component_description}: {reasons}."
            ) from error
    for name, parameter in parameters.items():
        if parameter.default is REQUIRED and name not in values:
            raise ConfigError(
                f"The {component_description} requires the parameter {name}. Append "
                f":{name}=VALUE to its name."
            )
    return values


def _format_parameter_hint(unknown_name: str, parameters: Mapping[str, ComponentParameter]) -> str:
    """List the names of `parameters`, and suggest the closest match to `unknown_name`."""
    if not parameters:
        return "It accepts no parameters."
    hint = f"Its parameters are {', '.join(parameters)}."
    suggestion = suggest_closest_name(unknown_name, parameters)
    # Without a close match, the suggestion would only repeat the list.
    return f"{hint} {suggestion}" if suggestion.endswith("?") else hint
