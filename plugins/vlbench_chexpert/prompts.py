"""MedCLIP's prompt pools for the five CheXpert5x200 findings."""

import re
import tomllib
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from vlbench import ConfigError

_SYNONYMS = {"effusion": "pleural effusion", "pulmonary edema": "edema"}


def build_prompt_pools(class_names: Sequence[str]) -> dict[str, list[str]]:
    """Build the prompts for each of `class_names` as MedCLIP's code does.

    Args:
        class_names: Names of CheXpert5x200 findings, in any case, or their synonyms.

    Returns:
        The prompts by class name, in the authors' order and with their duplicates and extra spaces.

    Raises:
        ConfigError: If a class is not one of the five findings.
    """
    config = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    phrase_lists = {
        _normalize_finding(finding): prompt_fields.values()
        for finding, prompt_fields in config.items()
    }
    unknown_names = [name for name in class_names if _normalize_finding(name) not in phrase_lists]
    if unknown_names:
        raise ConfigError(
            f"--prompts chexpert has no prompts for {', '.join(unknown_names)}; it covers "
            f"{', '.join(config)}. Pass a JSON file with prompts for every class, or omit "
            "--prompts."
        )
    return {
        name: [" ".join(phrases) for phrases in product(*phrase_lists[_normalize_finding(name)])]
        for name in class_names
    }


def _normalize_finding(name: str) -> str:
    normalized_name = re.sub(r"[\s_-]+", " ", name).strip().casefold().replace("oedema", "edema")
    return _SYNONYMS.get(normalized_name, normalized_name)
