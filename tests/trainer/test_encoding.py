"""Ids for steps that came without them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep import Episode, Step
from perstep.core.decision import StepPair, decisions
from perstep.models.encoding import Encoder, window

import tiny
from helpers import ROOT

BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def pair(prompt, chosen, rejected):
    """Under the bare template, each # is one token."""
    episode = Episode(messages=[{"role": "user", "content": "#" * prompt}], steps=[{}])
    sides = ({"role": "assistant", "content": "#" * n} for n in (chosen, rejected))
    return StepPair(next(decisions(episode)), *sides, "test")


def test_a_pair_keeps_both_its_sides_whole_or_is_dropped_and_counted():
    """Pitfall: truncation empties one side of a pair."""
    encoder = Encoder(tiny.engine(template=BARE), 16, closed=False)
    assert encoder.pair(pair(6, 3, 20)) == []
    chosen, rejected = encoder.pair(pair(16, 3, 7))
    assert (len(chosen.action), len(rejected.action)) == (3, 7)
    assert chosen.context == rejected.context
    assert 0 < len(chosen.context) <= 16 - 7
    assert encoder.counts == {"too_long": 1, "windowed": 1}


@given(st.integers(1, 400), st.integers(3, 400))
def test_a_window_fits_and_keeps_both_ends(size, room):
    kept = window(tuple(range(size)), room)
    assert min(size, 0.75 * room) <= len(kept) <= room
    assert (kept[0], kept[-1], list(kept)) == (0, size - 1, sorted(set(kept)))


def test_the_ids_are_those_that_the_policy_itself_saw(model_folder):
    played = perstep.run(env=f"{ROOT}/tests/games.py:Coins", model=model_folder, tasks=2)
    for episode in played:
        own = [(s.tokens.context, [*s.tokens.action, tiny.END]) for s in episode.steps]
        for step in episode.steps:
            step.tokens = None
        made = Encoder(tiny.engine(), closed=True).steps(episode)
        assert [(tokens.context, tokens.action) for tokens in made] == own


def test_calls_are_written_out_and_a_step_that_is_too_long_is_counted(caplog):
    call = {"function": {"name": "heat", "arguments": '{"to": 3}'}}
    steps = [Step(action={"role": "assistant", "tool_calls": [call]}), Step(action="#" * 3000)]
    engine = tiny.engine()
    encoder = Encoder(engine, closed=True)
    first, second = encoder.steps(Episode(steps=steps))
    encoder.warn()
    said = '<tool_call>{"name": "heat", "arguments": {"to": 3}}</tool_call><|im_end|>'
    assert engine.tokenizer.decode(first.action) == said
    assert (second, encoder.counts) == (None, {"too_long": 1})
    assert "1 steps were left out" in caplog.text


def test_an_image_is_refused():
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
    episode = Episode(messages=[picture], steps=[{"action": "up"}])
    with pytest.raises(perstep.InputError, match="has an image"):
        Encoder(tiny.engine(), closed=True).steps(episode)


def test_words_after_a_call_in_one_turn_do_not_repeat_the_turn():
    call = {"function": {"name": "look", "arguments": "{}"}}
    first = {"role": "assistant", "content": "go", "tool_calls": [call]}
    episode = Episode(steps=[Step(action=first), Step(action="left", continues=True)])
    engine = tiny.engine()
    called, said = Encoder(engine, closed=False).steps(episode)
    assert said.context == called.context + called.action
    assert engine.tokenizer.decode(said.action) == "left"
