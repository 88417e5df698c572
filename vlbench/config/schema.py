"""The schema and loader of benchmark files. Loading a benchmark file executes no user code."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
)

from vlbench.analysis.aggregation.loader import parse_metric_name
from vlbench.components.runtime import Precision
from vlbench.config.relocation import relocate_config
from vlbench.errors import ConfigError, format_bullet_list, suggest_closest_name
from vlbench.registry.component_config import ComponentConfig, parse_component_configs
from vlbench.registry.discovery import Registry
from vlbench.results.records import PublishedResult, Record, ReportConfig
from vlbench.splits.protocol import Protocol, Shots, Support
from vlbench.utils.atomic_io import read_text

type PromptSet = Path | str | Mapping[str, Any]
"""A prompt file, the name of a dataset's prompt pool, or prompts by class name."""

_MAX_FOLD_COUNT = 50
_SPLIT_STRATEGY_KEYS = ("folds", "leave_out", "test_fraction")


def _get_base_directory(validation_info: ValidationInfo) -> Path:
    """Return the base directory of relative paths, which `validation_info.context` holds."""
    base_directory: Path = validation_info.context or Path()
    return base_directory


def _to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _parse_comma_separated(value: object) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return _to_list(value)


def _parse_components(
    value: object, validation_info: ValidationInfo
) -> tuple[ComponentConfig, ...]:
    base_directory = _get_base_directory(validation_info)
    return tuple(
        component_config
        for item in _to_list(value)
        for component_config in parse_component_configs(item, base_directory)
    )


def _parse_shots(shots_text: str) -> Shots:
    if shots_text == "all":
        return "all"
    if re.fullmatch(r"[0-9]+", shots_text) and int(shots_text) > 0:
        return int(shots_text)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)? ?%", shots_text):
        percentage = float(shots_text.removesuffix("%"))
        if 0 < percentage <= 100:
            return "all" if percentage == 100 else f"{percentage:g}%"
    raise ValueError(
        f"expected a positive integer, a percentage such as 25%, or 'all', got '{shots_text}'"
    )


def _parse_shot_list(value: object) -> tuple[Shots, ...]:
    shot_values = [
        _parse_shots(shots_text.strip().lower())
        for item in _to_list(value)
        for shots_text in str(item).split(",")
    ]
    if not shot_values:
        raise ValueError("expected at least one shot count, got an empty list")
    return tuple(dict.fromkeys(shot_values))


def _parse_path(value: object, validation_info: ValidationInfo) -> Path:
    if not isinstance(value, str | PathLike):
        raise ValueError(f"expected a path as a quoted string, got {type(value).__name__}")
    return _get_base_directory(validation_info) / Path(value).expanduser()


def _require_datasets(datasets: tuple[ComponentConfig, ...]) -> tuple[ComponentConfig, ...]:
    if not datasets:
        raise ValueError("expected at least one dataset, got an empty list")
    return datasets


def _parse_prompt_sets(value: object, validation_info: ValidationInfo) -> tuple[PromptSet, ...]:
    """Parse `value` as prompt sets. A single word is a pool name; any other string is a path."""
    prompt_sets: list[PromptSet] = []
    for item in _to_list(value):
        is_pool_name = isinstance(item, str) and re.fullmatch(r"[\w-]+", item) is not None
        if is_pool_name or isinstance(item, Mapping):
            prompt_sets.append(item)
        else:
            prompt_sets.append(_parse_path(item, validation_info))
    return tuple(prompt_sets)


type _ComponentList = Annotated[tuple[ComponentConfig, ...], PlainValidator(_parse_components)]
type _CommaSeparatedList = Annotated[tuple[str, ...], BeforeValidator(_parse_comma_separated)]


class MethodGridConfig(Record):
    """A `[[methods]]` table: a Cartesian product of components, shot counts and seeds."""

    backbones: _ComponentList = ()
    adapters: _ComponentList = ()
    selectors: _ComponentList = ()
    shots: Annotated[tuple[Shots, ...], PlainValidator(_parse_shot_list)] = (1, 2, 4, 8, 16)
    seeds: Annotated[int, Field(ge=1, le=10_000)] | None = None


class BenchmarkConfig(ReportConfig, MethodGridConfig):
    """The validated keys of a benchmark file, which `docs/benchmarks.md` documents."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    datasets: Annotated[_ComponentList, AfterValidator(_require_datasets)] = Field(
        validation_alias=AliasChoices("dataset", "datasets")
    )
    data: Annotated[Path, PlainValidator(_parse_path)] | None = None
    prompts: Annotated[tuple[PromptSet, ...], PlainValidator(_parse_prompt_sets)] = ()
    by: Annotated[tuple[str, ...], BeforeValidator(_to_list)] = ()
    ordered: _CommaSeparatedList = ()
    rank_by: Annotated[str, AfterValidator(parse_metric_name)] | None = None
    baseline: _CommaSeparatedList = ()
    methods: tuple[MethodGridConfig, ...] = ()
    val_shots: Annotated[int, Field(ge=0)] | None = None
    support: Support = "balanced"
    equal_labels: bool = True
    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    split_seed: Annotated[int, Field(ge=0)] = 0
    folds: Annotated[int, Field(ge=2, le=_MAX_FOLD_COUNT)] | None = None
    leave_out: str | None = None
    test_on: _ComponentList = ()
    base_to_novel: bool = False
    precision: Precision = "float32"
    skip_bad: bool = False
    _overridden_keys: frozenset[str] = frozenset()

    @property
    def dataset(self) -> ComponentConfig:
        """The only element of `datasets`. Raises `ConfigError` if `datasets` has more than 1."""
        if len(self.datasets) > 1:
            raise ConfigError(
                f"This command takes one dataset, got {len(self.datasets)}: "
                f"{', '.join(dataset.name for dataset in self.datasets)}. Pass a single dataset; "
                "only `vlbench run` accepts several."
            )
        return self.datasets[0]

    @property
    def overridden_keys(self) -> frozenset[str]:
        """The keys that were set by command-line options or arguments rather than by a file."""
        return self._overridden_keys

    @property
    def protocol(self) -> Protocol:
        """The settings that determine how episodes are sampled."""
        return Protocol(
            val_shots=self.val_shots, support=self.support, equal_labels=self.equal_labels
        )

    def iter_method_grids(self) -> Iterator[MethodGridConfig]:
        """Yield each `[[methods]]` table, with its unset keys inherited from the top level.

        Without any such table, the top-level keys form a single grid.
        """
        for grid_config in self.methods or (MethodGridConfig(),):
            unset_keys = MethodGridConfig.model_fields.keys() - grid_config.model_fields_set
            yield grid_config.model_copy(update={key: getattr(self, key) for key in unset_keys})


_NESTED_TABLE_MODELS: dict[str, type[BaseModel]] = {
    "methods": MethodGridConfig,
    "published": PublishedResult,
}


def load_config(
    registry: Registry, source: str | Path | None, overrides: Mapping[str, Any]
) -> BenchmarkConfig:
    """Load a benchmark configuration, and apply `overrides` to it.

    Args:
        registry: The registry in which benchmark names are looked up.
        source: The name of a registered benchmark, a TOML file, or a directory that contains
            `benchmark.toml`. If None, `overrides` must specify a dataset.
        overrides: Values by key of `BenchmarkConfig`. None values are ignored. Relative paths are
            resolved against the working directory, and those in the file against its directory.

    Returns:
        The validated configuration.

    Raises:
        ConfigError: If `source` is not found, no dataset is specified, or a value is invalid.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if "dataset" in overrides:
        datasets = _to_list(overrides.pop("dataset"))
        overrides["datasets"] = datasets + _to_list(overrides.get("datasets", []))
    if source is not None:
        file_config = _read_config(_find_benchmark_file(registry, source))
        config = _apply_overrides(file_config, overrides)
    elif "datasets" in overrides:
        config = _validate_options(overrides)
    else:
        raise ConfigError(
            "No benchmark or dataset was specified. Pass a benchmark, as in `vlbench run demo`, "
            "or a dataset with --dataset PATH."
        )
    config._overridden_keys = frozenset(overrides)
    return config


def read_toml(path: Path) -> dict[str, Any]:
    """Return the top-level table of the TOML file at `path`.

    Raises:
        ConfigError: If the file has a syntax error.
    """
    try:
        return tomllib.loads(read_text(path, ConfigError))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Use ASCII spaces and quotes, and enclose Windows "
            "paths in single quotes."
        ) from error


def _find_benchmark_file(registry: Registry, source: str | Path) -> Path:
    registered_paths = registry.get_benchmarks()
    if isinstance(source, str) and source in registered_paths:
        return registered_paths[source]
    path = Path(source).expanduser()
    if (path / "benchmark.toml").is_file():
        return path / "benchmark.toml"
    if path.is_file() and path.suffix.lower() == ".toml":
        return path
    if path.exists():
        raise ConfigError(
            f"{source} is not a benchmark: expected a .toml file, or a directory that contains "
            f"benchmark.toml. If it is a dataset, pass --dataset {source}."
        )
    raise ConfigError(
        f"Unknown benchmark '{source}': it is neither a file nor a registered benchmark name. "
        f"{suggest_closest_name(str(source), registered_paths)}"
    )


def _read_config(config_path: Path) -> BenchmarkConfig:
    default_name = "" if config_path.name.startswith("benchmark.") else config_path.stem
    values = {"name": default_name, **relocate_config(read_toml(config_path), config_path)}
    return _validate_config(values, config_path.parent, f"benchmark file {config_path}")


def _apply_overrides(config: BenchmarkConfig, overrides: Mapping[str, Any]) -> BenchmarkConfig:
    """Return a copy of `config` with `overrides` applied, also to every `[[methods]]` table."""
    override_config = _validate_options({"datasets": config.datasets, **overrides})
    updates = {key: getattr(override_config, key) for key in overrides}
    if overrides.keys() & _SPLIT_STRATEGY_KEYS:
        # The strategies are mutually exclusive, so overriding one resets the others.
        updates = dict.fromkeys(_SPLIT_STRATEGY_KEYS) | updates
    if "datasets" in overrides:
        updates.setdefault("data", None)
        updates["datasets"] = tuple(
            _inherit_suite_params(dataset, config.datasets) for dataset in override_config.datasets
        )
        original_names = {dataset.name for dataset in config.datasets}
        if any(dataset.name not in original_names for dataset in override_config.datasets):
            # These keys describe the original datasets.
            updates |= {"name": "", "description": "", "published": ()}
    grid_updates = {key: updates[key] for key in MethodGridConfig.model_fields if key in updates}
    updates["methods"] = tuple(grid.model_copy(update=grid_updates) for grid in config.methods)
    return config.model_copy(update=updates)


def _inherit_suite_params(
    dataset: ComponentConfig, suite_datasets: Sequence[ComponentConfig]
) -> ComponentConfig:
    """Return `dataset` with defaults from the only item of `suite_datasets` with its name."""
    matches = [candidate for candidate in suite_datasets if candidate.name == dataset.name]
    if len(suite_datasets) > 1 and len(matches) == 1:
        return replace(dataset, params={**matches[0].params, **dataset.params})
    return dataset


def _validate_options(values: Mapping[str, Any]) -> BenchmarkConfig:
    return _validate_config(values, Path(), "options")


def _validate_config(
    values: Mapping[str, Any], base_directory: Path, source_description: str
) -> BenchmarkConfig:
    try:
        return BenchmarkConfig.model_validate(values, context=base_directory)
    except ValidationError as error:
        messages = [_format_validation_error(details) for details in error.errors()]
        raise ConfigError(f"Invalid {source_description}:{format_bullet_list(messages)}") from error


def _format_validation_error(details: Mapping[str, Any]) -> str:
    """Format `details`, an item of `ValidationError.errors()`, as "key: reason"."""
    # Pydantic's location also contains validator names, such as "function-after[...]".
    key_path = [str(key) for key in details["loc"] if re.fullmatch(r"\w+", str(key))]
    last_key = str(details["loc"][-1])
    reason = details["msg"]
    if details["type"] == "extra_forbidden":
        table_name = key_path[0] if len(key_path) > 1 else ""
        model = _NESTED_TABLE_MODELS.get(table_name, BenchmarkConfig)
        reason = f"unknown key. {suggest_closest_name(last_key, [*model.model_fields, 'dataset'])}"
    elif details["type"] == "value_error":
        reason = reason.removeprefix("Value error, ")
    elif isinstance(details["input"], str | int | float):
        reason += f", got {details['input']!r}"
    return f"{'.'.join(key_path) or last_key}: {reason}"
