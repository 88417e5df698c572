"""The `vlbench` command, which registers the subcommands and maps errors to exit statuses."""

import io
import logging
import os
import sys

import typer

from vlbench.cli.cache import cache_app
from vlbench.cli.compare import compare_methods
from vlbench.cli.encode import encode_dataset
from vlbench.cli.errors import export_misclassifications
from vlbench.cli.fit import fit_classifier
from vlbench.cli.import_predictions import import_predictions
from vlbench.cli.inspect import inspect_dataset
from vlbench.cli.leaderboard import build_leaderboards
from vlbench.cli.list import list_components
from vlbench.cli.plugin import plugin_app
from vlbench.cli.predict import predict_labels
from vlbench.cli.run import run_benchmark
from vlbench.errors import VlbenchError

_EXIT_INVALID_INPUT = 2
_EXIT_INTERRUPTED = 130

app = typer.Typer(
    help="Benchmark medical vision-language models and the methods that adapt them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help formatter would double the run time of --help.
)
app.command("run")(run_benchmark)
app.command("encode")(encode_dataset)
app.command("list")(list_components)
app.command("inspect")(inspect_dataset)
app.command("leaderboard")(build_leaderboards)
app.command("compare")(compare_methods)
app.command("errors")(export_misclassifications)
app.command("import")(import_predictions)
app.command("fit")(fit_classifier)
app.command("predict")(predict_labels)
app.add_typer(cache_app, name="cache")
app.add_typer(plugin_app, name="plugin")


class _StderrHandler(logging.Handler):
    """A log handler that resolves `sys.stderr` per record, since a progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


_stderr_handler = _StderrHandler()


def main(args: list[str] | None = None) -> None:
    """Run the command line, and exit.

    The exit status is 0 on success, 1 if a method or a check failed, 2 for invalid input, and 130
    on Ctrl-C.

    Args:
        args: The command-line arguments. None uses `sys.argv`.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Redirected streams default to cp1252 on Windows.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    logger = logging.getLogger("vlbench")
    logger.addHandler(_stderr_handler)
    logger.setLevel(logging.INFO)
    try:
        app(args, prog_name="vlbench")
    except (VlbenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_EXIT_INVALID_INPUT)
    except SystemExit as system_exit:
        if system_exit.code == _EXIT_INTERRUPTED:
            message = "Interrupted. Completed results are saved: run the same command to resume."
            print(message, file=sys.stderr, flush=True)
            os._exit(_EXIT_INTERRUPTED)  # `sys.exit` would wait for threads that are decoding.
        raise
