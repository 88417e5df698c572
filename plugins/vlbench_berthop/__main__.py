"""`python -m vlbench_berthop`: plot the PixelHop++ feature maps of an image."""

from pathlib import Path
from typing import Annotated

import typer

from vlbench import VlbenchError

lazy from .heatmaps import draw_channels

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    image: Annotated[Path, typer.Argument(help="Image whose feature maps are plotted.")],
    output_path: Annotated[
        Path, typer.Option("--out", help="Output figure: a PNG, JPG, PDF or SVG file.")
    ],
    fit_on: Annotated[
        list[Path] | None,
        typer.Argument(help="Training images for the Saab kernels. Defaults to IMAGE."),
    ] = None,
    level: Annotated[int, typer.Option(help="Level of the PixelHop++ tree, from 1 to 3.")] = 3,
    top: Annotated[int, typer.Option(help="Number of highest-energy channels to plot.")] = 11,
) -> None:
    """Plot the PixelHop++ channels of an image as heatmaps."""
    try:
        draw_channels(image, output_path, fit_on or (), level=level, top=top)
    except VlbenchError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from error


if __name__ == "__main__":
    app()
