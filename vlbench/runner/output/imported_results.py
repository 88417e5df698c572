"""Storage of imported predictions as a method in a run's output directory."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from vlbench.analysis.aggregation.method_results import ComparisonGroup
from vlbench.errors import ConfigError, OutputError
from vlbench.planning.imported_predictions import ImportedPredictions
from vlbench.registry.discovery import Registry
from vlbench.results.records import (
    ComponentRecord,
    EpisodeRecord,
    MethodRecord,
    ResultFile,
    ResultHeader,
)
from vlbench.results.store import ResultStore
from vlbench.runner.output.run_directory import create_local_directory
from vlbench.utils.hashing import hash_values

_MAX_NAME_LENGTH = 80


def validate_method_name(
    registry: Registry, primary_group: ComparisonGroup, method_name: str
) -> None:
    """Check that imported predictions can be listed as `method_name`.

    Raises:
        ConfigError: If `method_name` is empty or too long, or is the name of a method or
            component of the run, or of any adapter, which a later run could add.
    """
    if not 0 < len(method_name) <= _MAX_NAME_LENGTH:
        raise ConfigError(
            f"--name must have 1 to {_MAX_NAME_LENGTH} characters, got {len(method_name)}: "
            f"{method_name!r}."
        )
    reserved_names = {entry.spec.name for entry in registry.list_entries("adapter")}
    for method_results in primary_group.methods:
        method = method_results.method
        if "imported" not in method.inputs:
            reserved_names |= {method_results.name, method.name}
            reserved_names |= {component.name for component in method.components if component}
    name_without_params, _, _ = method_name.partition(":")
    if method_name in reserved_names or name_without_params in reserved_names:
        raise ConfigError(
            f"--name '{method_name}' is already the name of a vlbench method or component. Choose "
            f"another --name that is unique, such as 'imported-{name_without_params}'."
        )


def store_imported_predictions(
    directory: Path,
    primary_group: ComparisonGroup,
    method_name: str,
    predictions_by_split: Mapping[str, ImportedPredictions],
    *,
    replace: bool,
) -> None:
    """Store `predictions_by_split` as `method_name`. The caller must lock `directory`.

    Raises:
        OutputError: If different predictions are stored as `method_name` and `replace` is False.
            If it is True, they are moved to `local/replaced`.
    """
    method = _build_method_record(method_name, primary_group, predictions_by_split)
    store = ResultStore(directory / "results")
    superseded_filenames = [
        result.file_name
        for result in store.read_all().results
        if result.header.method.name == method_name and result.header.method.key != method.key
    ]
    if superseded_filenames and not replace:
        raise OutputError(
            f"{directory} already contains different predictions named '{method_name}'. Choose "
            "another --name, or pass --replace to move them to local/replaced."
        )
    for split_key, predictions in predictions_by_split.items():
        header = ResultHeader(
            split=split_key,
            setting=primary_group.key,
            protocol=primary_group.protocol,
            method=method,
            episodes=tuple(
                EpisodeRecord(shots=shots, seed=seed, labels=None)
                for shots, seed in predictions.episode_keys
            ),
        )
        store.add_result(ResultFile(header, predictions.log_odds))
    for filename in superseded_filenames:
        replaced_directory = create_local_directory(directory) / "replaced"
        replaced_directory.mkdir(exist_ok=True)
        (store.directory / filename).replace(replaced_directory / filename)


def _build_method_record(
    method_name: str,
    primary_group: ComparisonGroup,
    predictions_by_split: Mapping[str, ImportedPredictions],
) -> MethodRecord:
    """Build a method record whose key is a hash of `method_name` and `predictions_by_split`."""
    contents_by_split = {
        split_key: [
            [tuple(episode_key) for episode_key in predictions.episode_keys],
            hashlib.sha256(predictions.log_odds.tobytes()).hexdigest(),
        ]
        for split_key, predictions in predictions_by_split.items()
    }
    key = hash_values(method_name, contents_by_split)
    return MethodRecord.from_fields(
        backbone=None,
        adapter=ComponentRecord(
            label=method_name, name=method_name, version="1", params={}, key=key, package=""
        ),
        inputs=("image", "imported"),
        # A later run rejects an output directory that has results of another precision.
        precision=primary_group.methods[0].method.precision,
    )
