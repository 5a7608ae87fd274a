"""Small episodes of tool calls, for the judges."""

import json

import perstep
from perstep.core.loading import load
from perstep.core.registry import JUDGES
from perstep.judges.feedback import add_feedback


def call(name, result="ok", /, **arguments):
    """A step that makes one call."""
    return together((name, arguments, result))


def together(*calls):
    """A step that makes several calls, each a name, arguments and a result."""
    made = [
        {"id": f"c{i}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for i, (n, a, _) in enumerate(calls)
    ]
    seen = [{"role": "tool", "tool_call_id": f"c{i}", "content": c[2]} for i, c in enumerate(calls)]
    return {"action": {"role": "assistant", "tool_calls": made}, "observation": seen}


def talk(text, reply="I see."):
    return {"action": text, "observation": [{"role": "user", "content": reply}]}


def gold(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def run(*steps, wanted=None, outputs=(), outcome=0, **keys):
    if wanted is not None:
        keys["reference"] = {"actions": wanted, "outputs": list(outputs)}
    return perstep.Episode(steps=list(steps), outcome=outcome, **keys)


def verdicts(name, episode, *others, **settings):
    """A built-in judge's feedback on the first episode, as pairs of a step (or None) and it."""
    judge = load(name, "judge", JUDGES)
    judged = add_feedback([episode, *others], lambda log: judge(log, **settings), name)[0][0]
    on_steps = [(i, entry) for i, step in enumerate(judged.steps) for entry in step.feedback]
    return on_steps + [(None, entry) for entry in judged.feedback]


def causes(name, *episodes, **settings):
    return [(at, f.meta["cause"], f.score) for at, f in verdicts(name, *episodes, **settings)]
