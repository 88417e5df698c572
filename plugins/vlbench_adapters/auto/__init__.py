"""The `auto` adapter: an ensemble of kernel regression, zero-shot scores and self-training.

docs/adapters.md describes the method.
"""

from vlbench_adapters.auto.adapter import AutoAdapter

__all__ = ["AutoAdapter"]
