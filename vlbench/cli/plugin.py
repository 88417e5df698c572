"""The `vlbench plugin new` and `vlbench plugin check` commands."""

from typing import Annotated

from typer import Argument, Exit, Option, Typer

import vlbench
from vlbench.cli import options
from vlbench.cli.options import COMPONENT_METAVAR, drop_unset_arguments
lazy from vlbench.testing import Outcome, check

_KIND_METAVAR = "backbone|adapter|dataset|selector"

plugin_app = Typer(help="Create and check plugins.", no_args_is_help=True)


@plugin_app.command("new")
def create_plugin(
    name: Annotated[str, Argument(help="Name of the new directory and of its component.")],
    kind: Annotated[str, Option(metavar=_KIND_METAVAR, help="Kind of component to generate.")],
) -> None:
    """Generate an installable plugin package with an example component."""
    arguments = drop_unset_arguments(locals())
    directory = vlbench.new_plugin(**arguments)
    print(f"Created {directory}. Its README.md has the commands to install, check and run it.")


@plugin_app.command("check")
def check_component(
    component: Annotated[str, Argument(metavar=COMPONENT_METAVAR, help="Component to check.")],
    kind: Annotated[
        str | None,
        Option(
            metavar=_KIND_METAVAR,
            help="Kind of the component. Default: every kind that has a component of this name.",
        ),
    ] = None,
    data: options.DataOption = None,
    plugins: options.PluginsOption = None,
) -> None:
    """Run the conformance checks on a component."""
    arguments = drop_unset_arguments(locals())
    has_failures = False
    for outcome in check(**arguments):
        print(_format_outcome(outcome))
        if outcome.failure:
            has_failures = True
    if has_failures:
        raise Exit(1)


def _format_outcome(outcome: Outcome) -> str:
    if outcome.failure:
        return f"FAILED  {outcome.check}: {outcome.failure}"
    if outcome.skipped:
        return f"skipped {outcome.check}: {outcome.skipped}"
    return f"ok      {outcome.check}"
