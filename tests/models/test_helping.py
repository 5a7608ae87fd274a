"""A helper model as a policy."""

import asyncio

import pytest

from perstep.core.settings import PolicySettings
from perstep.models.teacher import TeacherPolicy

from scripted_judge import Scripted


@pytest.mark.parametrize(
    ("stop", "choices", "said"),
    [
        ((), None, "go. Seen: a wall"),
        (("Seen:",), None, "go. "),
        (("Seen:", ". See"), None, "go"),
        (("Seen:",), ["go. Seen: a wall"], "go. Seen: a wall"),
    ],
)
def test_a_teachers_action_ends_at_the_earliest_stop_string(stop, choices, said):
    policy = TeacherPolicy(Scripted(lambda *_: "go. Seen: a wall"), PolicySettings(stop=stop))
    with policy.conversation(0) as act:
        step = asyncio.run(act([{"role": "user", "content": "Move."}], [], choices))
    assert (step.text, step.meta) == (said, {})
