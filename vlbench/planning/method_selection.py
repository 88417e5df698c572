"""Selects the methods and prompts of a run from the task's metadata, before any image is opened."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from vlbench.analysis.aggregation.evaluation_set import infer_class_grades
from vlbench.components.class_names import find_positive_class, is_class_code
from vlbench.components.dataset import Task
from vlbench.config.schema import BenchmarkConfig
from vlbench.errors import ConfigError, DatasetError, format_bullet_list
from vlbench.io.prompts import PromptPools
from vlbench.planning.context import RunContext
from vlbench.planning.method_grid import MethodConfig, MethodGrid, expand_method_grid
from vlbench.planning.prompt_sets import load_prompt_sets
from vlbench.splits.base_to_novel import partition_classes
from vlbench.splits.episodes import EpisodeKey
from vlbench.utils.failures import FailureLog
from vlbench.utils.progress import logger

DEFAULT_SEED_COUNT = 30
DEFAULT_MODEL_SEED_COUNT = 10
"""The default for methods that run a large model in every episode."""
MAX_METHOD_COUNT = 2000
MAX_EPISODE_COUNT = 1_000_000
ZERO_SHOT_EPISODE = EpisodeKey(shots=0, seed=0)


@dataclass(frozen=True)
class Method:
    """A method's components, with the prompt set that it runs with."""

    config: MethodConfig
    prompt_set_name: str = ""
    prompt_pools: PromptPools = field(default_factory=PromptPools)


def select_methods(
    context: RunContext, task: Task, failures: FailureLog
) -> dict[Method, tuple[EpisodeKey, ...]]:
    """Return the methods of `context` that can run on `task`, each with its episodes.

    Components that cannot be loaded are recorded in `failures`.

    Raises:
        ConfigError: If the options do not suit the task, or exceed a size limit.
        VlbenchError: If no method can run.
    """
    config = context.config
    _check_options(task, config)
    prompt_sets = load_prompt_sets(context.registry, config.prompts, task)
    disabled_inputs = _find_disabled_inputs(config, task, prompt_sets)
    episode_keys: dict[MethodConfig, dict[EpisodeKey, None]] = {}
    for grid in context.method_grids:
        axis_sizes = map(len, (grid.backbones, grid.adapters, grid.selectors))
        combination_count = math.prod(max(size, 1) for size in axis_sizes)
        _check_limit(combination_count, 20 * MAX_METHOD_COUNT, "combinations")
        method_configs = expand_method_grid(grid, task, disabled_inputs, failures)
        _check_limit(len(episode_keys) + len(method_configs), MAX_METHOD_COUNT, "methods")
        episode_count = (
            len(method_configs) * len(grid.shots) * (grid.seed_count or DEFAULT_SEED_COUNT)
        )
        episode_count += sum(map(len, episode_keys.values()))
        _check_limit(episode_count, MAX_EPISODE_COUNT, "episodes")
        for method_config in method_configs:
            grid_keys = dict.fromkeys(_list_episode_keys(grid, method_config))
            episode_keys.setdefault(method_config, {}).update(grid_keys)

    methods = {}
    for method_config, keys in episode_keys.items():
        if not method_config.uses_text:
            methods[Method(method_config)] = tuple(keys)
        elif _has_tokenizer(method_config, failures):
            for name, pools in prompt_sets.items():
                methods[Method(method_config, name, pools)] = tuple(keys)
    if not methods:
        if failures:
            raise failures.build_error()
        raise ConfigError(
            f"No method can run on '{task.name}': every adapter requires an input that is "
            "unavailable. Choose another --adapter or --backbone."
            + format_bullet_list(list(disabled_inputs.values()))
        )
    has_selector = any(method.config.selector for method in methods)
    if "selectors" in config.overridden_keys and not has_selector:
        logger.warning("--selector is ignored, because no adapter in this run trains on prompts.")
    return methods


def _list_episode_keys(grid: MethodGrid, method_config: MethodConfig) -> list[EpisodeKey]:
    if method_config.is_zero_shot:
        return [ZERO_SHOT_EPISODE]
    default_count = DEFAULT_MODEL_SEED_COUNT if method_config.requires_model else DEFAULT_SEED_COUNT
    seeds = range(grid.seed_count or default_count)
    return list(itertools.starmap(EpisodeKey, itertools.product(grid.shots, seeds)))


def _has_tokenizer(method_config: MethodConfig, failures: FailureLog) -> bool:
    """Return whether `method_config.backbone` loads its tokenizer. Log errors in `failures`."""
    if method_config.backbone is None:
        return True
    label = f"{method_config.backbone.label} (text)"
    if label not in failures:
        with failures.capture_errors(label):
            method_config.backbone.component.text_fingerprint()
    return label not in failures


def _check_options(task: Task, config: BenchmarkConfig) -> None:
    min_class_count = 1 if task.multilabel else 2
    if len(task.classes) < min_class_count:
        raise DatasetError(
            f"The dataset '{task.name}' needs at least {min_class_count} classes, got "
            f"{list(task.classes)}. "
            "Add labelled samples of another class to the dataset."
        )
    if task.multilabel and config.support != "balanced":
        raise ConfigError(
            f"--support {config.support} requires a single-label task, but '{task.name}' is "
            "multi-label. Remove --support."
        )
    if config.base_to_novel:
        partition_classes(task)
        if config.test_on:
            raise ConfigError(
                "--base-to-novel and --test-on are mutually exclusive, got --test-on "
                f"{', '.join(dataset.name for dataset in config.test_on)}. Remove one of the "
                "options."
            )
    if config.positive:
        _check_positive_option(task, config)
    if config.ordered and sorted(config.ordered) != sorted(task.classes):
        raise ConfigError(
            f"--ordered must list each of {', '.join(task.classes)} once, got "
            f"{', '.join(config.ordered)}."
        )
    is_ordinal = (
        not task.multilabel and infer_class_grades(task.classes, config.ordered) is not None
    )
    if config.rank_by == "kappa" and not is_ordinal:
        raise ConfigError(
            f"--rank-by kappa requires ordinal classes, but the classes {list(task.classes)} of "
            f"'{task.name}' have no known order. List them from lowest to highest with --ordered."
        )


def _check_positive_option(task: Task, config: BenchmarkConfig) -> None:
    """Raise `ConfigError` if `config.positive` does not apply to `task`. In a suite, only warn."""
    if task.multilabel or len(task.classes) != 2:
        class_kind = "findings" if task.multilabel else "classes"
        cause = f"requires a binary task, but '{task.name}' has {len(task.classes)} {class_kind}"
        remedy = "Remove --positive."
    elif find_positive_class(task.classes, config.positive) is None:
        cause = f"is not a class of '{task.name}'"
        remedy = f"Pass '{task.classes[0]}' or '{task.classes[1]}'."
    else:
        return
    if len(config.datasets) == 1:
        raise ConfigError(f"--positive '{config.positive}' {cause}. {remedy}")
    logger.warning(f"--positive '{config.positive}' {cause}, so it is ignored for that dataset.")


def _find_disabled_inputs(
    config: BenchmarkConfig, task: Task, prompt_sets: Mapping[str, PromptPools]
) -> dict[str, str]:
    """Map "validation" and "text" to the reason why `config` or `prompt_sets` disables each."""
    reasons = {}
    if config.val_shots == 0:
        reasons["validation"] = (
            "there are no validation images with --val-shots 0. Increase --val-shots."
        )
    if not prompt_sets:
        class_code = min(filter(is_class_code, task.classes))
        reasons["text"] = (
            f"there are no prompts, because the class name '{class_code}' is only a code. Name the "
            f"classes with the dataset parameter names={class_code}:NAME|..., or pass --prompts."
        )
    return reasons


def _check_limit(item_count: int, limit: int, unit: str) -> None:
    if item_count > limit:
        raise ConfigError(
            f"This run has {item_count:,} {unit}, and the limit is {limit:,}. Pass fewer values of "
            "--backbone, --adapter, --selector or --shots, or decrease --seeds."
        )
