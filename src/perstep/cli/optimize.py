"""The command that improves prompts and memory."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from perstep import api
from perstep.cli.options import (
    Agent,
    Env,
    MaxCost,
    Model,
    Seed,
    Set,
    app,
    fail,
    given,
    main_settings,
)
from perstep.cli.text import counted, say, stdout
from perstep.core.console import printable
from perstep.core.settings import OptimizeSettings
from perstep.optimize.result import Gain, Result

_COLOURS = {"+": "green", "-": "red", "@": "dim"}


@app.command(
    epilog=main_settings(
        OptimizeSettings,
        "steering",
        budget="The most episodes to play.",
        judge_model="The model that rewrites the prompt. By default, the policy.",
        improve="prompt, tools or both.",
        validation_tasks="The tasks by which prompts are chosen.",
        test_tasks="The tasks on which the result is reported.",
    )
)
def optimize(
    out: Annotated[Path, typer.Option(help="A new folder.")],
    env: Env = None,
    agent: Agent = None,
    model: Model = None,
    prompt: Annotated[
        Path | None, typer.Option(help="A system prompt or skill to start from. It is only read.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="A name from `perstep methods`, or a recipe file.", show_default="gepa"),
    ] = None,
    judge: Annotated[
        list[str] | None, typer.Option(help="A judge whose feedback to learn from. Repeatable.")
    ] = None,
    budget: Annotated[
        int | None, typer.Option(help="Episodes that the search may play.", show_default="400")
    ] = None,
    seed: Seed = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with what --out holds.")] = False,
    max_cost: MaxCost = None,
    pairs: Set = None,
) -> None:
    """Improve a prompt, tool descriptions or a memory, and test the result on held-out tasks."""
    settings = given(
        pairs,
        env=env,
        agent=agent,
        model=model,
        prompt=prompt,
        method=method,
        judge=judge or None,
        budget=budget,
        seed=seed,
        max_cost=max_cost,
    )
    result = api.optimize(out=out, resume=resume, **settings)
    _show(result)
    if not result.tried:
        fail("nothing but the original was tried: the method proposed no usable change")


def _show(result: Result) -> None:
    if not result.diff:
        say(f"\nNothing better was found in {counted(result.episodes, 'episode')}.")
        before = result.before
        say(f"The result is the original, whose {before.measure} on the test tasks is {before}.")
        return
    for line in ["", *printable(result.diff).splitlines(), ""]:
        stdout.print(line, style=_COLOURS.get(line[:1]), soft_wrap=True)
    success, score = result.success, result.score
    if gain := score or success:
        say(f"On {counted(gain.tasks, 'test task')}, paired, with 95% intervals:")
        if success:
            say(f"  success  {_figures(success, '.1%')}")
        if score and (not success or _figures(score, ".6f") != _figures(success, ".6f")):
            say(f"  score    {_figures(score, '.3g')}")
        if lost := result.before.failed + result.after.failed:
            say(f"{counted(lost, 'episode')} failed, and went unscored.")
        low, high = gain.interval
        verdict = "It is better." if low > 0 else "The test cannot tell it from the original."
        say("It is worse: keep the original." if high < 0 else verdict)
    say(f"To use it: perstep run ... --set guidance={shlex.quote(str(result.out))}")


def _figures(gain: Gain, form: str) -> str:
    low, high = (f"{end:+{form}}" for end in gain.interval)
    return f"{gain.before:{form}} to {gain.after:{form}}: {gain.change:+{form}} ({low} to {high})"
