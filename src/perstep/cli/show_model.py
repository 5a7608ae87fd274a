"""How to use the model that a run has trained."""

import shlex
from pathlib import Path

from perstep.cli.text import say
from perstep.core.settings import find_reward
from perstep.trainer.run_folder import RunFolder


def uses(out: Path) -> None:
    run, name = RunFolder(out), shlex.quote(str(out))
    ways = {}
    if find_reward(out):
        ways["score a log"] = f"perstep judge LOG --judge {name}"
        ways["train a policy on it"] = f"perstep train --env ENV --judge {name}"
    if run.results and run.writes_text(model := run.results[-1]):
        ways["serve it"] = f"perstep serve --model {name}"
        ways["load it"] = f"transformers.AutoModelForCausalLM.from_pretrained({str(model)!r})"
    ways["read its episodes"] = f"perstep view {name}"
    ways["upload it"] = f"perstep push {name} OWNER/NAME"
    for purpose, way in ways.items():
        say(f"To {purpose}: {way}")
