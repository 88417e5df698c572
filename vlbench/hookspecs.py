"""The plugin hooks. A plugin is a module that implements at least one of them.

A package registers its module in the `vlbench` entry-point group:

    [project.entry-points.vlbench]
    my_method = "my_method"

Every command calls every hook once, including `vlbench list`. A hook should therefore only yield
`Spec` records, and its module should import no large library. `Spec.target` is imported on use.
"""

from collections.abc import Iterable

import pluggy

from vlbench.components.spec import Spec

hookspec = pluggy.HookspecMarker("vlbench")
hookimpl = pluggy.HookimplMarker("vlbench")
"""The decorator that marks a plugin's hook, such as `vlbench_adapters`, which yields `Spec`s."""


@hookspec
def vlbench_backbones() -> Iterable[Spec]:
    """Yield a `Spec` for each `Backbone`, which encodes images and prompts as features."""
    return ()


@hookspec
def vlbench_adapters() -> Iterable[Spec]:
    """Yield a `Spec` for each `Adapter`, which fits a classifier to an episode."""
    return ()


@hookspec
def vlbench_datasets() -> Iterable[Spec]:
    """Yield a `Spec` for each `Dataset`, including its benchmark files and prompt pools."""
    return ()


@hookspec
def vlbench_selectors() -> Iterable[Spec]:
    """Yield a `Spec` for each `Selector`, which selects the prompts that an adapter trains on."""
    return ()
