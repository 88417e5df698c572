"""Argument types that several public commands have in common."""

from collections.abc import Sequence
from os import PathLike

from vlbench.registry.component_config import ComponentLike

type AnyPath = str | PathLike[str]

type ComponentArguments = ComponentLike | Sequence[ComponentLike]
"""One or more components. Each is a command-line string (`"hf:model=..."`), a mapping such as
`{"name": "shap", "k": [10, 12]}`, an instance, or a `Spec` whose target is an instance."""
