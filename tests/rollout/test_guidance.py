import json

import pytest

import perstep
from perstep import InputError
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.settings import Guidance, RunSettings, TrainSettings
from perstep.rollout.branches import Branch
from perstep.rollout.guidance import guide, likeness

from helpers import Repeater
from players import rollouts_in, roots

TOOL = {"type": "function", "function": {"name": "look", "description": "Old."}}
GUIDANCE = {
    "instructions": "Be kind.",
    "tools": {"look": "New."},
    "lessons": [{"state": "room 1", "text": "Mind the gap."}],
}


class Rooms:
    def __init__(self, system=None, own_context=False):
        self.system, self.own_context, self.room = system, own_context, 0

    def info(self):
        context = [{"role": "user", "content": f"room {self.room}"}] if self.own_context else None
        return {"system": self.system, "tools": [TOOL], "context": context}

    def reset(self, *, seed, options):
        return "room 0", self.info()

    def step(self, action):
        self.room += 1
        return f"room {self.room}", 0, self.room == 3, False, self.info()


@pytest.mark.parametrize("history", ["full", 0])
@pytest.mark.parametrize(
    ("system", "own_context", "start"),
    [("Rules.", False, "Rules.\n\n"), (None, False, ""), (None, True, "")],
)
def test_the_log_has_what_was_shown_and_replays_without_the_settings(
    system, own_context, start, history
):
    def env():
        return Rooms(system, own_context)

    given = {"instructions": "Go on.", "guidance": GUIDANCE, "history": history}
    [episode] = roots(rollouts_in(env, policy := Repeater(), **given))
    usual = f"{start}Go on.\n\nBe kind."
    systems = [messages[0]["content"] for messages, *_ in policy.prompts]
    assert systems == [usual, f"{usual}\n\nMind the gap.", usual]
    assert list(perstep.core.steps.contexts(episode)) == [prompt[0] for prompt in policy.prompts]
    assert episode.tools[0]["function"]["description"] == "New."
    assert [step.tools for step in episode.steps] == [None] * 3

    logged = perstep.Episode.model_validate_json(episode.model_dump_json())
    plain = rollouts_in(env, later := Repeater(), history=history)
    [branch] = plain.branch([Branch(logged, 2)], "b")
    assert (branch.status, branch.messages, branch.tools) == ("done", logged.messages, logged.tools)
    assert later.prompts == policy.prompts[2:]


def test_guide_gives_a_program_what_a_run_shows(tmp_path):
    (tmp_path / "guidance.json").write_text(json.dumps(GUIDANCE))
    [episode] = roots(rollouts_in(lambda: Rooms("Rules."), Repeater(), guidance=tmp_path))
    own = [{"role": "system", "content": "Rules."}, *episode.steps[1].context[1:]]
    assert guide(tmp_path, own, [TOOL]) == (episode.steps[1].context, episode.tools)
    assert TOOL["function"]["description"] == "Old."


def test_the_nearest_lessons_are_recalled():
    states = {"far": "x y z", "near": "a b c e", "same": "a b c d", "newer": "A b c d"}
    lessons = [{"state": state, "text": text} for text, state in states.items()]
    said = [{"role": "user", "content": "a b c d"}]
    assert likeness("a b c d", "a b c e") == 5 / 9
    assert guide(Guidance(lessons=lessons), said)[0][0]["content"] == "newer\nsame"
    assert guide(Guidance(lessons=lessons, recalled=9), said)[0][0]["content"].endswith("near")


def test_a_saved_config_holds_the_guidance_itself(tmp_path):
    (tmp_path / "guidance.json").write_text(json.dumps(GUIDANCE))
    config = resolve(TrainSettings, {"env": "games:Echo", "guidance": str(tmp_path)})
    (tmp_path / "a.toml").write_text(config.toml())
    again = resolve(TrainSettings, gather(tmp_path / "a.toml", {}))
    assert again.settings.guidance == Guidance(**GUIDANCE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("{", "not valid JSON"), ('{"format": 2}', "format")],
)
def test_bad_guidance_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "guidance.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        RunSettings.checked({"guidance": tmp_path})
