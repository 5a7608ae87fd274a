import threading
from collections import Counter

import pytest

import perstep
from perstep.core.settings import PolicySettings
from perstep.engine import batching, sampling
from perstep.models.local import LocalModel

import tiny
from helpers import play, scripted

GO_ON, END = ("more", 0, False, False, {}), ("bye", 1, True, False, {})
TWO_TURNS = scripted(("hi", {}), GO_ON, END)
encode = tiny.tokenizer().encode


def local(**settings):
    return LocalModel(tiny.engine(), PolicySettings(**settings))


@pytest.fixture
def says(monkeypatch):
    """Make the model draw these ids, and these again."""

    def script(ids):
        left = list(ids) * 9
        monkeypatch.setattr(sampling, "_draw_free", lambda *_: [left.pop(0)])

    return script


def test_a_sampled_end_of_turn_is_part_of_the_action(says):
    ids = [*encode("ca"), *encode("t"), tiny.END]
    says(ids)
    first, second = play(TWO_TURNS, local())[0].steps
    assert (first.text, first.tokens.action, first.tokens.cut) == ("cat", ids, False)
    stock = tiny.stock_logprobs(tiny.model(), first.tokens.context, ids)
    assert first.tokens.logprobs == pytest.approx(stock.tolist(), abs=1e-5)
    after = encode("\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n")
    assert second.tokens.context == first.tokens.context + ids + after


def test_a_cut_action_is_marked_and_the_added_end_of_turn_is_context(says, caplog):
    says([40])
    [episode] = play(TWO_TURNS, local(max_tokens=3))
    first, second = (step.tokens for step in episode.steps)
    assert (first.action, first.cut, episode.status) == ([40] * 3, True, "truncated")
    assert second.context[: len(first.context) + 4] == [*first.context, 40, 40, 40, tiny.END]
    assert "2 of 2 actions were cut" in caplog.text


def test_a_stop_string_ends_the_action_and_is_left_out_of_its_text(says):
    says(ids := encode("go left;;"))
    step = play(TWO_TURNS, local(stop=";;"))[0].steps[0]
    assert (step.text, step.tokens.action, step.tokens.cut) == ("go left", ids, False)


def test_every_stop_token_of_the_model_ends_the_turn(says):
    model = tiny.model()
    model.generation_config.eos_token_id = [0, tiny.END]
    says([*encode("go"), 0])
    first, second = play(TWO_TURNS, LocalModel(tiny.engine(model), PolicySettings()))[0].steps
    assert (first.text, first.tokens.action[-1]) == ("go", 0)
    assert "go<|im_end|>\n<|im_start|>user" in tiny.tokenizer().decode(second.tokens.context)


def test_tool_calls_reach_the_environment_and_results_come_back(says):
    written = '<tool_call>{"name":"find","arguments":{"q":1}}</tool_call>'
    says([*encode(written), tiny.END])

    class Lookup:
        def reset(self, *, seed, options):
            return "hi", {"tools": [{"type": "function", "function": {"name": "find"}}]}

        def step(self, action):
            return f"found {action.tool_calls[0]['function']['arguments']}", 0, False, False, {}

    first, second = play(Lookup, local(), max_steps=2)[0].steps
    [call] = first.action["tool_calls"]
    assert first.observation == [
        {"role": "tool", "tool_call_id": call["id"], "content": 'found {"q": 1}'}
    ]
    seen = tiny.tokenizer().decode(second.tokens.context)
    assert f'{written}<|im_end|>\n<|im_start|>user\n<tool_response>found {{"q": 1}}' in seen


def test_choices_of_any_length_make_a_distribution_that_the_stock_model_agrees_with():
    choices = ["go", "go left", "go left twice", "zebra é", ""]
    env = scripted(("hi", {"choices": choices}), END)
    steps = [episode.steps[0] for episode in play(env, local(max_tokens=1), samples=200)]
    assert set(Counter(step.text for step in steps)) == set(choices)
    total = 0
    for tokens in {step.text: step.tokens for step in steps}.values():
        stock = tiny.stock_logprobs(tiny.model(), tokens.context, tokens.action, tokens.allowed)
        assert tokens.logprobs == pytest.approx(stock.tolist(), abs=1e-5)
        total += stock.sum().exp().item()
    assert total == pytest.approx(1)


def test_overflow_truncates_the_episode_which_is_still_scored(caplog):
    env = scripted(("hi", {}), ("long " * 99, 0.5, False, False, {}))
    [episode] = play(env, local(max_context=80, max_tokens=2))
    assert (episode.status, len(episode.steps), episode.outcome) == ("truncated", 1, 0.5)
    assert episode.reason.startswith("context overflow")
    assert "1 episodes outgrew the context" in caplog.text


def test_the_checkpoints_generation_defaults_are_ignored(tmp_path, model_folder):
    """Pitfall: top_k and the like in generation_config.json change what is sampled."""
    model = tiny.model()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=1.1)
    plain, opinionated = (
        [e.steps[0].tokens for e in perstep.run(env=TWO_TURNS, model=folder, max_tokens=5)]
        for folder in (model_folder, tiny.save(tmp_path, model))
    )
    assert plain == opinionated
    assert len({tuple(tokens.action) for tokens in plain}) == len(plain) > 1


def test_a_slow_environment_stalls_nobody():
    others_done = threading.Barrier(4)

    class OneWaits:
        def reset(self, *, seed, options):
            self.turns = 1 if seed == 0 else 5
            return "hi", {}

        def step(self, action):
            self.turns -= 1
            if not self.turns:
                others_done.wait(20)
            return "more", 1, not self.turns, False, {}

    episodes = play(OneWaits, local(max_tokens=2), tasks=4)
    assert [(e.status, len(e.steps)) for e in episodes] == [
        ("truncated", 1),
        *[("truncated", 5)] * 3,
    ]


def test_waiting_episodes_share_each_forward_pass():
    engine, passes = tiny.engine(), []
    engine.network.model.model.register_forward_hook(lambda *_: passes.append(1))
    env = scripted(("hi", {"choices": ["left", "right"]}), GO_ON, GO_ON, END)
    play(env, LocalModel(engine, PolicySettings()), tasks=4, samples=8)
    assert len(passes) == 3


def test_an_error_in_the_model_reaches_the_caller():
    engine = tiny.engine()
    engine.network.model.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(FloatingPointError, match="not a number"):
        play(TWO_TURNS, LocalModel(engine, PolicySettings()), samples=3)


def test_quick_environments_are_waited_for_once_a_round_however_long_the_actions(monkeypatch):
    engine, joins = tiny.engine(), []
    step = engine.sampler.step
    monkeypatch.setattr(engine.sampler, "step", lambda new: joins.append(len(new)) or step(new))
    monkeypatch.setattr(batching, "PATIENCE", 60)
    episodes = play(TWO_TURNS, LocalModel(engine, PolicySettings(stop=list("aeiou"))), samples=8)
    assert len({len(episode.steps[0].tokens.action) for episode in episodes}) > 1
    assert [count for count in joins if count] == [8, 8]
