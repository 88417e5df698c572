"""Conformance checks for plugin authors.

In a test, call `vlbench.testing.assert_conforms("my-method")`. Each check verifies one property of
the component contract, and reports a remedy if it fails.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any
from unittest import SkipTest

from vlbench.components.spec import ComponentKind, Spec
from vlbench.errors import ConfigError, format_bullet_list, format_error
from vlbench.registry.component_config import (
    ComponentConfig,
    ComponentLike,
    parse_component_configs,
)
from vlbench.registry.discovery import Registry
from vlbench.registry.instantiation import BASE_CLASSES, ComponentInstance, instantiate_component
from vlbench.testing.adapter_checks import (
    ADAPTER_CHECKS,
    SELECTOR_CHECKS,
    AdapterUnderTest,
    SelectorUnderTest,
)
from vlbench.testing.backbone_checks import BACKBONE_CHECKS, BackboneUnderTest
from vlbench.testing.base import ConformanceCheck
from vlbench.testing.dataset_checks import DATASET_CHECKS, DatasetUnderTest

__all__ = ["Outcome", "assert_conforms", "check"]


@dataclass(frozen=True)
class Outcome:
    """The result of one conformance check, which passed if `failure` and `skipped` are empty."""

    component: str
    """The label of the component."""
    check: str
    """The name of the check, such as `"valid-output"`."""
    failure: str = ""
    """The error message and the remedy, if the check failed."""
    skipped: str = ""
    """The reason, if the check was skipped."""


def check(
    component: ComponentLike,
    *,
    kind: ComponentKind | None = None,
    data: str | PathLike[str] | None = None,
    plugins: Iterable[str | PathLike[str]] = (),
) -> Iterator[Outcome]:
    """Run the conformance checks on a component.

    Args:
        component: A name with optional parameters, an object or a `Spec`, as for `vlbench.run`.
        kind: The kind of `component`. None checks every kind that has a component of that name.
        data: The root directory of a dataset, or a manifest of the samples in stored features.
        plugins: The paths of single-file plugins to load in addition to the installed plugins.

    Yields:
        The outcome of each check.

    Raises:
        ConfigError: If `component` is unknown, or has an invalid parameter.
        PluginError: If `component` or a file in `plugins` cannot be loaded.
    """
    registry = Registry(map(Path, plugins))
    data_root = Path(data).absolute() if data else None
    for component_config in parse_component_configs(component):
        for component_kind in [kind] if kind else _infer_kinds(registry, component_config):
            instance = instantiate_component(registry, component_kind, component_config)
            # Evaluate these now, so that a missing file raises instead of failing every check.
            _ = instance.spec
            if component_kind != "dataset":
                _ = instance.key
            yield from _check_instance(instance, component_kind, registry, data_root)


def assert_conforms(component: ComponentLike, **options: Any) -> None:
    """Assert that a component passes all conformance checks.

    Args:
        component: A name with optional parameters, an object or a `Spec`, as for `vlbench.run`.
        **options: The keyword arguments of `check`: `kind`, `data` and `plugins`.

    Raises:
        AssertionError: If any check fails. The message lists each failure and its remedy.
    """
    failed_outcomes = [outcome for outcome in check(component, **options) if outcome.failure]
    if failed_outcomes:
        failures = [f"{outcome.check}: {outcome.failure}" for outcome in failed_outcomes]
        label = failed_outcomes[0].component
        raise AssertionError(f"{label} failed conformance checks:{format_bullet_list(failures)}")


def _infer_kinds(registry: Registry, component_config: ComponentConfig) -> list[ComponentKind]:
    target: object = component_config.python_object
    if target is None:
        return [entry.kind for entry in registry.find_entries(component_config.name)]
    if isinstance(target, Spec):
        target = target.target
    target_class = target if isinstance(target, type) else type(target)
    kinds = [kind for kind, base in BASE_CLASSES.items() if issubclass(target_class, base)]
    if not kinds:
        raise ConfigError(
            f"Cannot infer the kind of '{component_config.name}' from its class. Set kind to one "
            f"of: {', '.join(BASE_CLASSES)}."
        )
    return kinds


def _check_instance(
    instance: ComponentInstance[Any],
    kind: ComponentKind,
    registry: Registry,
    data_root: Path | None,
) -> Iterator[Outcome]:
    match kind:
        case "backbone":
            backbone = BackboneUnderTest(instance, registry, data_root)
            return _run_checks(BACKBONE_CHECKS, backbone, instance.label)
        case "dataset":
            dataset = DatasetUnderTest(instance, registry, data_root)
            return _run_checks(DATASET_CHECKS, dataset, instance.label)
        case "adapter":
            return _run_checks(ADAPTER_CHECKS, AdapterUnderTest(instance), instance.label)
        case "selector":
            return _run_checks(SELECTOR_CHECKS, SelectorUnderTest(instance), instance.label)


def _run_checks[T](
    checks: Sequence[ConformanceCheck[T]], subject: T, label: str
) -> Iterator[Outcome]:
    """Run `checks` on `subject` in order, and yield their outcomes.

    A check that repeats an earlier error is reported as skipped, since its remedy would not apply.
    """
    check_names_by_error: dict[str, str] = {}
    for conformance_check in checks:
        name = conformance_check.name
        try:
            conformance_check.function(subject)
        except SkipTest as reason:
            yield Outcome(label, name, skipped=str(reason))
        except Exception as error:
            message = format_error(error)
            if message in check_names_by_error:
                yield Outcome(label, name, skipped=f"same error as {check_names_by_error[message]}")
            else:
                check_names_by_error[message] = name
                yield Outcome(label, name, failure=f"{message} {conformance_check.remedy}")
        else:
            yield Outcome(label, name)
