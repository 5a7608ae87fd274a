"""The command that sends a trained model to the hub."""

from pathlib import Path
from typing import Annotated

import typer

from perstep import api
from perstep.cli.options import app
from perstep.cli.text import say


@app.command()
def push(
    run: Annotated[Path, typer.Argument(help="The folder of a finished run.")],
    name: Annotated[str, typer.Argument(help="The repository, as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it.")] = False,
) -> None:
    """Upload a run's model and its card to the Hugging Face hub, privately unless told."""
    say(f"Pushed to {api.push(run, name, public=public)}")
