"""Loads the prompt sets of a run: from files, named pools, the dataset or the class names."""

import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlbench.components.class_names import is_class_code
from vlbench.components.dataset import Task
from vlbench.config.schema import PromptSet
from vlbench.errors import ConfigError, suggest_closest_name
from vlbench.io.prompts import (
    PromptPools,
    build_pools_from_class_names,
    build_pools_from_mapping,
    find_unused_keys,
    read_prompts,
)
from vlbench.registry.discovery import Registry
from vlbench.utils.hashing import hash_values
from vlbench.utils.progress import logger


def load_prompt_sets(
    registry: Registry, prompt_sets: Sequence[PromptSet], task: Task
) -> dict[str, PromptPools]:
    """Return the distinct pools of `prompt_sets` by name.

    If `prompt_sets` is empty, the dataset's prompts or its class names are returned under the name
    "". The result is empty if the class names are codes, such as 0 and 1.
    """
    class_names, multilabel = sorted(task.classes), task.multilabel
    if not prompt_sets:
        if task.prompts is not None:
            origin = f"The dataset '{task.name}'"
            return {"": build_pools_from_mapping(task.prompts, class_names, origin, multilabel)}
        if any(map(is_class_code, class_names)):
            return {}
        return {"": build_pools_from_class_names(class_names, multilabel)}
    pools_by_name: dict[str, PromptPools] = {}
    for prompt_set in prompt_sets:
        origin, prompts_by_class = _read_prompt_set(registry, prompt_set, class_names)
        pools = build_pools_from_mapping(prompts_by_class, class_names, origin, multilabel)
        if unused_keys := find_unused_keys(prompts_by_class, class_names, multilabel):
            key_list = ", ".join(map(repr, unused_keys[:10]))
            logger.warning(f"{origin} has keys that match no class, and are ignored: {key_list}.")
        if pools not in pools_by_name.values():
            name = get_prompt_set_name(prompt_set)
            if name in pools_by_name:
                name = f"{name}#{hash_values(pools)[:6]}"
            pools_by_name[name] = pools
    return pools_by_name


def get_prompt_set_name(prompt_set: PromptSet) -> str:
    """Return the name under which a leaderboard shows `prompt_set`."""
    return "table" if isinstance(prompt_set, Mapping) else Path(prompt_set).stem


def _read_prompt_set(
    registry: Registry, prompt_set: PromptSet, class_names: Sequence[str]
) -> tuple[str, Mapping[str, Any]]:
    """Return `(origin, prompts_by_class)` for `prompt_set`, where `origin` is for messages."""
    if isinstance(prompt_set, Mapping):
        return "The prompt table", prompt_set
    if isinstance(prompt_set, Path):
        return str(prompt_set), read_prompts(prompt_set)
    pool_factories = registry.get_prompt_pools()
    if prompt_set not in pool_factories:
        hint = suggest_closest_name(prompt_set, pool_factories)
        raise ConfigError(f"--prompts '{prompt_set}' is not a file or a prompt pool. {hint}")
    build_pool = pkgutil.resolve_name(pool_factories[prompt_set])
    return f"The prompt pool '{prompt_set}'", build_pool(class_names)
