"""Likelihood judges against stock `transformers` on the stock chat template."""

import math
from functools import partial

import pytest
import torch
from tokenizers import pre_tokenizers

import perstep
from perstep.core.loading import load
from perstep.core.registry import JUDGES
from perstep.core.settings import RunSettings
from perstep.core.steps import signal
from perstep.judges.feedback import add_feedback
from perstep.judges.measured.answers import gold_answers
from perstep.judges.measured.consistency import targets
from perstep.judges.measured.gradients import QUESTION
from perstep.models.local import LocalModel
from perstep.rollout.groups import Rollouts

import tiny
from games import Coins
from players import roots

pytestmark = pytest.mark.usefixtures("no_float64")

STOCK, TOKENIZER = tiny.model(), tiny.tokenizer()
ON_THE_ENGINE = "accuracy answer_logprob attribution confidence follow_up info_gain".split()
ON_THE_ENGINE += ["self_consistency", "verdict_attribution"]
TALK = ["Which city?", "search", "It lies on the Seine.", "look again", "Paris", "So Paris"]
MESSAGES = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(TALK)]


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


def searching(**fields):
    steps = [
        {"action": a, "observation": o}
        for a, o in zip(TALK[1::2], [*TALK[2::2], None], strict=True)
    ]
    given = {"messages": MESSAGES[:1], "steps": steps, "reference": "Paris", "outcome": 1}
    return perstep.Episode(**given | fields)


def judged(name, episodes, engine, **settings):
    judge = partial(load(name, "judge", JUDGES), engine=engine, **settings)
    return add_feedback(episodes, judge, name)[0]


def scores(name, episode, engine, **settings):
    [got] = judged(name, [episode], engine, **settings)
    return [signal(on, name) for on in (got, *got.steps)]


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def prompt(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def likelihood(context, text):
    return tiny.stock_logprobs(STOCK, context, ids(text)).mean().item()


def level(turns, answer):
    lead = ids(prompt(MESSAGES[: 2 * turns + 1])) + ids("The answer is")
    return likelihood(lead, f" {answer}")


def test_the_potential_sums_over_aliases(engine):
    episode = searching(reference={"answer": "Paris", "answers": ["Paris", "Lutetia"]})
    expected = [
        math.log(math.exp(level(t, "Paris")) + math.exp(level(t, "Lutetia"))) for t in range(3)
    ]
    assert scores("answer_logprob", episode, engine)[:3] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("gain_in", "scale"), [("probability", math.exp), ("logprob", float)])
def test_gains_are_differences_and_an_ending_step_has_none(engine, gain_in, scale):
    a, b, c = (scale(level(t, "Paris")) for t in range(3))
    got = scores("info_gain", searching(), engine, gain_in=gain_in)[1:]
    assert got == pytest.approx([b - a, c - b, 0], rel=1e-3)
    unfinished = searching(status="open", outcome=None)
    del unfinished.steps[2]
    assert scores("info_gain", unfinished, engine, gain_in=gain_in)[1:] == pytest.approx(
        got[:2], rel=1e-3
    )


def test_a_long_history_is_computed_once():
    engine = tiny.engine(pack_tokens=64)
    episode = searching(messages=[{"role": "user", "content": "Which city? " * 60}])
    judged("answer_logprob", [episode], engine)
    assert engine.computed < 1.4 * len(ids(prompt(episode.messages + MESSAGES[1:])))


def test_the_pieces_of_one_turn_are_read_as_one_turn(engine):
    steps = [{"action": "One."}, {"action": "Two.", "continues": True}]
    episode = searching(steps=steps, reference="First this.\n#### 12")
    context = ids(prompt(MESSAGES[:1])) + ids("One.") + ids("\n\nTwo.") + ids("\n\nThe answer is")
    got = scores("answer_logprob", episode, engine)
    assert got[2] == pytest.approx(likelihood(context, " 12"), abs=1e-5)


@pytest.fixture(scope="module")
def played(engine):
    """A random model's free text, which does not encode back to the ids that it sampled."""
    settings = RunSettings(max_tokens=6)
    policy = LocalModel(engine, settings)
    return roots(Rollouts(policy, partial(Coins, free=True), "test", settings))[0]


def test_its_own_ids_are_read_as_they_were_sampled(engine, played):
    assert any(ids(step.text) != step.tokens.action for step in played.steps)
    contexts = [step.tokens.context + ids("The answer is") for step in played.steps]
    expected = [likelihood(context, f" {played.reference}") for context in contexts]
    assert scores("answer_logprob", played, engine)[:3] == pytest.approx(expected, abs=1e-5)
    own = [sum(step.tokens.logprobs) / len(step.tokens.action) for step in played.steps]
    assert scores("confidence", played, engine)[1:] == pytest.approx(own, abs=1e-4)


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_another_models_ids_are_not_read(engine, name):
    foreign = searching()
    for step in foreign.steps:
        step.tokens = perstep.core.episode.Tokens(context=[10**6], action=[10**6])
    assert scores(name, foreign, engine) == scores(name, searching(), engine)


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_what_cannot_be_read_is_missing_and_counted(engine, name, caplog):
    long = searching(messages=[{"role": "user", "content": "? " * 3000}])
    picture = searching(messages=[{"role": "user", "content": [{"type": "image_url"}]}])
    *unread, read, _ = judged(name, [long, picture, searching(), searching(steps=[])], engine)
    assert all(signal(step, name) is None and step.feedback for e in unread for step in e.steps[:2])
    assert all(signal(step, name) is not None for step in read.steps)
    assert f"{name} gave no score to" in caplog.text


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_an_unfinished_episode_with_a_tool_call_is_scored(engine, name):
    call = {"tool_calls": [{"function": {"name": "find", "arguments": '{"a": 1}'}}]}
    step = {"action": {"role": "assistant"} | call, "observation": {"role": "tool", "content": "x"}}
    log = [searching(steps=[step], status="open", outcome=None, group="g"), searching(group="g")]
    assert math.isfinite(signal(judged(name, log, engine)[0].steps[0], name))


@pytest.mark.parametrize(
    ("reference", "answers"),
    [
        ({"answer": 0}, ["0"]),
        ({"target": ["Apollo 11", "Apollo XI"]}, ["Apollo 11", "Apollo XI"]),
        ("3 * 9 = 27 candles\n 27", ["27"]),
        (r"So it is $\boxed{\frac{1}{2}}$.", [r"\frac{1}{2}"]),
        ([{"name": "pay"}], []),
    ],
)
def test_the_shapes_of_a_reference(reference, answers):
    assert gold_answers(searching(reference=reference)) == answers


def test_with_no_reference_there_is_no_gain(engine, caplog):
    assert scores("info_gain", searching(reference=None), engine) == [None] * 4
    assert "3 steps: their episodes have no reference answer" in caplog.text


def test_follow_up(engine):
    opening = prompt([*MESSAGES[:2], {"role": "user", "content": "@"}]).partition("@")[0]
    yes, sure, no = (likelihood(ids(opening), reply) for reply in ("yes", "sure", "no"))
    got = scores("follow_up", searching(), engine, approving=("yes", "sure"), complaining=("no",))
    assert got[1] == pytest.approx((yes + sure) / 2 - no, abs=1e-5)


def test_confidence_by_entropy(engine):
    context, action = ids(prompt(MESSAGES[:3])), ids(TALK[3])
    logits = STOCK(torch.tensor([context + action])).logits[0, len(context) - 1 : -1]
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    got = scores("confidence", searching(), engine, confidence_in="entropy")
    assert got[2] == pytest.approx(-entropy, abs=1e-5)


def test_a_frozen_scorer_is_the_model_before_training(model_folder):
    engine = tiny.Engine.load(tiny.ModelSettings(model=model_folder, dtype="float32"), lora_rank=2)
    before = scores("answer_logprob", searching(), engine)
    for weight in engine.weights.values():
        weight.data = weight.data + 0.05
    assert scores("answer_logprob", searching(), engine) != pytest.approx(before)
    assert scores("answer_logprob", searching(), engine, frozen_scorer=True) == pytest.approx(
        before
    )
    scores("attribution", searching(), engine)
    assert all(weight.grad is None for weight in engine.weights.values())


def slope(stock, context, span, logprob, width=0.01):
    """How a log-prob changes as the embeddings of a span are scaled, by finite differences."""

    def scaled(by):
        embedded = stock.get_input_embeddings()(torch.tensor([context])).detach()
        embedded[0, slice(*span)] *= by
        return logprob(stock(inputs_embeds=embedded).logits[0]).item()

    return (scaled(1 + width) - scaled(1 - width)) / (2 * width)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), tiny.FLAT["opt"]])
def test_attribution_is_the_slope_in_a_steps_embeddings(kind, changes):
    stock = tiny.model(kind, **changes)
    engine = tiny.engine(tiny.model(kind, **changes))
    answer, start = ids(" Paris"), len(ids(prompt(MESSAGES[:3])))
    whole = ids(prompt(MESSAGES[:5])) + ids("The answer is") + answer

    def logprob(logits):
        return logits[-len(answer) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].sum()

    span = start, start + len(ids(TALK[3]))
    expected = slope(
        stock.double(), whole, span, logprob, width=1e-3
    )  # a wider one meets ReLU's kinks
    assert abs(expected) > 2e-3
    assert scores("attribution", searching(), engine)[2:] == pytest.approx([expected, 0], abs=5e-4)


def test_a_verdict_is_attributed_to_each_sampled_token(engine, played):
    last = played.steps[-1].tokens
    asking = prompt(
        [MESSAGES[0], {"role": "assistant", "content": "@"}, {"role": "user", "content": QUESTION}]
    )
    context = last.context + last.action + ids(asking.partition("@")[2])

    def logprob(logits):
        return logits[-1, [ids("Yes")[0], ids("No")[0]]].log_softmax(-1)[0]

    [got] = judged("verdict_attribution", [played], engine)
    places = range(len(last.context), len(last.context) + len(last.action))
    expected = [slope(STOCK, context, (i, i + 1), logprob) for i in places]
    assert got.steps[-1].feedback[-1].meta["by_token"] == pytest.approx(expected, abs=1e-4)
    verdict = logprob(STOCK(torch.tensor([context])).logits[0]).exp().item()
    assert signal(got, "verdict_attribution") == pytest.approx(verdict, abs=1e-5)


def answering(answer, seen="nothing", **fields):
    steps = [{"action": "search", "observation": seen}, {"action": answer}]
    return searching(steps=steps, reference=None, outcome=None, group="g", **fields)


def test_answers_are_clustered_and_weighed_by_share_and_evidence():
    said = ["<answer>The Seine</answer>", "seine.", "1,000", r"\boxed{1000.0}", "x" * 200]
    group = [
        answering(said[0], "by the Seine"),
        *map(answering, said[1:]),
        answering("", status="open"),
    ]
    q = math.exp(0.5) / (math.exp(0.5) + 1)
    got = [target for _, target in targets(group)]
    assert [target.reliability for target in got] == pytest.approx([q, q, 1 - q, 1 - q, 0, q])
    assert got[1].answers == got[5].answers == ["The Seine", "seine."]


def test_siop_needs_no_outcome_and_reads_before_the_observation(engine):
    log = judged("self_consistency", list(map(answering, ["Paris", "paris", "Lyon"])), engine)
    context = ids(prompt(MESSAGES[:1])) + ids("search") + ids("\n\nThe answer is")
    mean = sum(math.exp(likelihood(context, answer)) for answer in (" Paris", " paris")) / 2
    start, first = (signal(on, "self_consistency") for on in (log[0], log[0].steps[0]))
    assert first == pytest.approx(math.log(mean), abs=1e-5)
    reward = perstep.assign_credit(log, "siop")[0].steps[0].meta["shaped_reward"]
    assert reward == pytest.approx(2 / 3 * (first - start), abs=1e-4)


def test_accuracy_rises_at_the_step_after_which_the_model_knows():
    model = tiny.model()
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        for turns, answer in ((0, " Lyon"), (1, " Lyon"), (2, " Paris")):
            context = ids(prompt(MESSAGES[: 2 * turns + 1])) + ids("The answer is")
            (-tiny.stock_logprobs(model, context, [*ids(answer), tiny.END]).mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
    got = scores("accuracy", searching(), tiny.engine(model.requires_grad_(False)))
    assert got[:3] == pytest.approx([0, 0, 1], abs=0.21)


def test_a_remembered_answer_is_spelt_as_the_policy_would_write_it():
    """Some tokenizers put a space before a text that stands alone."""
    spacing, note = tiny.engine(), ids("go left")
    backend = spacing.tokenizer.backend_tokenizer
    first = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([first, backend.pre_tokenizer])
    assert spacing.tokenizer.encode("left", add_special_tokens=False) == ids(" left")
    steps = [
        {"tokens": {"context": ids("pick"), "action": note}},
        {"tokens": {"context": note + ids("?"), "action": ids("left")}},
    ]
    given, own = (searching(steps=steps, reference=answer) for answer in ("left", None))
    expected = scores("memory_attribution", own, spacing)
    assert expected[1]
    assert scores("memory_attribution", given, spacing) == expected
