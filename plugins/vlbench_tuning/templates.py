"""Class prompts, which consist of a context, the class name and a period."""

import itertools

from vlbench import ConfigError, Episode, Towers

DEFAULT_CONTEXT = "a photo of a"


def build_class_suffixes(episode: Episode) -> list[str]:
    """Return the prompt suffix of each class of `episode`: the class name and a period."""
    return [f"{class_name}." for class_name in episode.prompts.names]


def build_prompts(context: str, episode: Episode) -> list[str]:
    """Return the prompt that starts with `context`, for each class of `episode`."""
    return [f"{context} {suffix}" for suffix in build_class_suffixes(episode)]


def check_prompts_distinct(episode: Episode, towers: Towers, context: str) -> None:
    """Check that `towers` tokenizes each class prompt of `episode` differently.

    Every prompt starts with `context`.

    Raises:
        ConfigError: If two classes have identical tokens, so that training cannot separate them.
    """
    token_ids = [towers.tokenize(prompt) for prompt in build_prompts(context, episode)]
    for i, j in itertools.combinations(range(len(token_ids)), 2):
        if token_ids[i] == token_ids[j]:
            raise ConfigError(
                f"The prompts of classes '{episode.classes[i]}' and '{episode.classes[j]}' have "
                f"identical tokens with context={context!r}: expected a distinct token sequence "
                "for each class. Use short, common class names with the dataset parameter "
                "names=OLD:NEW|..., or shorten the 'context' parameter."
            )
