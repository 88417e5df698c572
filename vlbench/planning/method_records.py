"""Builds the records, and therefore the keys, under which a method's results are stored."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vlbench.components.runtime import Precision
from vlbench.features.input_provider import InputProvider
from vlbench.features.input_types import INPUT_TYPES
from vlbench.planning.method_selection import Method
from vlbench.registry.instantiation import ComponentInstance
from vlbench.results.records import ComponentRecord, MethodRecord
from vlbench.utils.hashing import hash_values

type ComponentRecords = Mapping[ComponentInstance[Any] | None, ComponentRecord]


def build_component_records(methods: Iterable[Method]) -> ComponentRecords:
    """Return a record for each component of `methods`.

    Equal labels with different keys get a `#KEY` suffix.
    """
    instances = {
        instance
        for method in methods
        for instance in (method.config.backbone, method.config.adapter, method.config.selector)
        if instance
    }
    identities = {(instance.entry.kind, instance.label, instance.key) for instance in instances}
    key_counts = Counter((kind, label) for kind, label, _ in identities)
    records: dict[ComponentInstance[Any] | None, ComponentRecord] = {}
    for instance in instances:
        is_ambiguous = key_counts[instance.entry.kind, instance.label] > 1
        records[instance] = ComponentRecord(
            label=f"{instance.label}#{instance.key[:6]}" if is_ambiguous else instance.label,
            name=instance.name,
            version=instance.spec.version,
            params=instance.params,
            key=instance.key,
            weights=instance.weights_hash,
            package=instance.entry.package,
            citation=instance.spec.citation,
            control=instance.spec.control,
            trained_on=instance.spec.trained_on,
        )
    return records


def build_method_record(
    method: Method,
    component_records: ComponentRecords,
    fold_providers: Sequence[InputProvider],
    precision: Precision,
) -> MethodRecord:
    """Return the `MethodRecord` of `method`, keyed by the inputs of all `fold_providers`."""
    config = method.config
    specs = [spec for input_type, spec in INPUT_TYPES.items() if input_type in config.input_types]
    input_keys = {}
    for spec in specs:
        fold_keys = [spec.compute_key(provider) for provider in fold_providers]
        input_keys[spec.provider] = fold_keys[0] if len(fold_keys) == 1 else hash_values(fold_keys)
    return MethodRecord.from_fields(
        backbone=component_records.get(config.backbone),
        adapter=component_records[config.adapter],
        selector=component_records.get(config.selector),
        inputs=tuple(dict.fromkeys(spec.source for spec in specs if spec.source)),
        prompts=hash_values(*filter(None, method.prompt_pools)) if config.uses_text else None,
        prompt_set=method.prompt_set_name,
        baseline=tuple(fold_providers[0].attributes) if config.is_baseline else (),
        input_keys=input_keys,
        precision=precision,
    )
