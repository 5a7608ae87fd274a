"""The command that serves a model and records what agents do with it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perstep.cli.options import Judge, MaxCost, Model, Search, Set, app, given, main_settings
from perstep.cli.text import counted, say
from perstep.core.settings import RunSettings

if TYPE_CHECKING:
    from perstep.serve.endpoint import Server


@app.command(
    epilog=main_settings(
        RunSettings,
        "servers",
        max_tokens="The limit on a reply whose request sets none.",
        thinking="Whether the model thinks before it answers.",
        max_context="The limit on a prompt and its reply together.",
    )
)
def serve(
    model: Model = None,
    search: Search = None,
    judge: Judge = None,
    out: Annotated[Path | None, typer.Option(help="A new file for the log.")] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs PERSTEP_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="0 takes any free port.", show_default="7879"),
    ] = None,
    max_cost: MaxCost = None,
    pairs: Set = None,
) -> None:
    """Answer OpenAI's and Anthropic's clients, and record the episodes and their feedback."""
    from perstep.api import serving

    def announce(server: "Server") -> None:
        say(f"Serving at {server.url}v1 (Ctrl-C stops)")
        say(f"Recording to {out}" if out else "Give --out FILE to keep the episodes.")

    settings = given(pairs, model=model, search=search, judge=judge, max_cost=max_cost)
    count = serving.serve(settings, out, host, port, announce)
    episodes = counted(count, "episode")
    say(f"Wrote {episodes} to {out}" if out and count else f"Served {episodes}.")
