"""Replies under a grammar: in each family's syntax, in a shared batch, and in training."""

import asyncio
import json
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from llguidance import LLParserLimits
from schemas import ANSWER, TOOLS, closed, tool, valid_answer, valid_calls

import perstep
from perstep.core import threads
from perstep.core.episode import Episode
from perstep.core.pieces import Cut, cut_step
from perstep.core.settings import PolicySettings
from perstep.core.steps import is_choice
from perstep.engine import grammar as matching
from perstep.judges.token_offsets import surprises
from perstep.models.base import Request
from perstep.models.local import LocalModel
from perstep.models.rendering import probing
from perstep.models.rendering.grammar import grammar
from perstep.models.rendering.renderer import Renderer
from perstep.models.reply_format import FormatError, ReplyFormat
from perstep.trainer.objectives.loss_mask import LossMask

import families
import helpers
import tiny
from samplers import Sampler
from servers import FakeServer, completion, error, quick  # noqa: F401

ASKED = [{"role": "user", "content": "Order bolts."}]
ONE_OF_EACH_SYNTAX = """qwen3 qwen3_5_think glm4_7 llama3_1 mistral_medium_3_5 deepseekv3
    deepseekv3_v5 deepseekv4_1_flash gemma4 gptoss smollm2 mistral_list own""".split()
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.role != 'assistant' %}"
    "[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}{% for c in m.tool_calls or [] %}CALLS"
    "{% endfor %}</s>{% endif %}{% endfor %}"
)
CALLS = {
    "mistral_list": "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{{ c.function | tojson }}"
    "{{ ']' if loop.last }}",
    "own": "RUN {{ c.function | tojson }};",
}
REQUIRED, AUTO = ReplyFormat(tool_choice="required"), ReplyFormat(tool_choice="auto")
IN_JSON = ReplyFormat(json_schema=ANSWER)


@cache
def renderer(family):
    if family not in CALLS:
        return Renderer(families.tokenizer(family))
    made = families.tokenizer("mistral", TEMPLATE.replace("CALLS", CALLS[family]))
    if family == "own":
        calls = {"open": "RUN ", "close": ";", "content": "json", "repeats": True}
        fields = {"content": {}, "tool_calls": calls | {"transform": {"function": "{content}"}}}
        made.response_template = {"start_anchor": "[/INST]", "fields": fields}
    return Renderer(made)


def matcher(family, wanted, tools=TOOLS):
    own = renderer(family)
    return own.vocabulary.matcher(grammar(own, wanted, own.render(ASKED, tools), tools))


def walks(family, wanted, count):
    """Yield replies that take any token that is allowed, and a special one sooner."""
    own, rng = renderer(family), np.random.default_rng(0)
    weights = np.ones(len(own.tokenizer))
    weights[list(own.vocabulary.special.values())] = 30
    weights[list(own.encode("</"))] = 100
    for _ in range(count):
        place, ids = matcher(family, wanted), ()
        while not (ids and ids[-1] in own.stop_ids):
            assert not place.error
            odds = place.mask * weights
            ids += (int(rng.choice(len(odds), p=odds / odds.sum())),)
            place.advance(ids[-1:])
        parsed = own.parse(own.decode(ids[:-1]), own.render(ASKED, TOOLS), TOOLS)
        assert not parsed.has_unreadable_call
        yield parsed.message


def takes(family, wanted, reply, tools=TOOLS):
    """Say whether a reply can be written, as text or as the template writes it after a thought."""
    own, place = renderer(family), matcher(family, wanted, tools)
    if not isinstance(reply, str):
        reply = own.written(reply | {"reasoning_content": "Hm." * own.thinks}, ASKED, tools)
    place.advance(own.encode(reply))
    return not place.error and place.allows(own.end_of_turn)


@pytest.mark.parametrize("family", ONE_OF_EACH_SYNTAX)
def test_whatever_the_grammar_allows_is_read_back_as_what_was_asked(family):
    assert all(valid_calls(reply) for reply in walks(family, REQUIRED, 4))
    single = IN_JSON.model_copy(update={"parallel_tool_calls": False})
    for reply in walks(family, single, 4):
        assert len(valid_calls(reply)) == 1 or valid_answer(reply["content"])


@pytest.mark.parametrize("family", ONE_OF_EACH_SYNTAX)
def test_the_grammar_allows_the_right_replies_as_the_template_writes_them_and_no_others(family):
    right = {"part": "0<7", "count": None, "tags": ["a", "b"], "urgent": True}
    if family == "gemma4":  # it sorts them
        right = dict(sorted(right.items()))
    call, bare = probing.call("order_part", **right), probing.call("order")
    answer = {"role": "assistant", "content": '{"name": "x", "note": ""}'}
    words = answer | {"content": "Two <b>."}
    for wanted, fitting in [(REQUIRED, []), (AUTO, [words]), (IN_JSON, [answer])]:
        replies = [call, bare, words] if wanted is AUTO else [call, bare, answer, words]
        assert [one for one in replies if takes(family, wanted, one)] == [call, bare, *fitting]
    for wrong in (probing.call("order_part", part="7"), probing.call("other")):
        assert not takes(family, AUTO, wrong)
    shape = renderer(family).abilities.calls
    if not shape or shape.words:
        assert takes(family, AUTO, call | {"content": "Sure."})
    if not shape or shape.parallel:
        both = call | {"tool_calls": bare["tool_calls"] + call["tool_calls"]}
        assert takes(family, REQUIRED, both)
        assert not takes(family, ReplyFormat(parallel_tool_calls=False), both)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4"])
def test_a_tool_that_is_not_strict_is_held_to_its_schema_only_in_a_required_call(family):
    loose, stray = [tool("find", closed(["q"], q={"enum": [1]}))], probing.call("find", z="a")
    assert takes(family, AUTO, stray, loose)
    assert not takes(family, REQUIRED, stray, loose)
    assert takes(family, REQUIRED, stray, [tool("find", {"properties": {"q": {"type": "int"}}})])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.order <|constrain|>json<|message|>{}",
        ),
        ("llama3_1", '<|python_tag|>{"name": "order", "parameters": {}}'),
        ("smollm2", '{"name": "order", "arguments": {}}'),
    ],
)
def test_a_model_may_spell_a_call_as_it_was_taught_and_not_as_its_template_does(family, text):
    assert valid_calls(renderer(family).parse(text, "", TOOLS).message) == ["order"]
    for wanted in (REQUIRED, AUTO, IN_JSON):
        assert takes(family, wanted, text)
        assert not takes(family, wanted, text.replace("order", "other"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4"])
def test_a_schema_may_refer_to_any_part_of_itself(family):
    below = {"type": "array", "items": {"$ref": "#"}}
    tree = closed(["a"], a={"enum": ["x"]}, b={"allOf": [{"$ref": "#/properties/a"}]}, c=below)
    tools = [tool("grow", tree, strict=True)]
    assert takes(family, AUTO, probing.call("grow", a="x", b="x", c=[{"a": "x"}]), tools)
    assert not takes(family, AUTO, probing.call("grow", a="x", b="y"), tools)
    assert not takes(family, AUTO, probing.call("grow", a="x", c=[{"a": "y"}]), tools)


def generate(model, *requests):
    async def together():
        return await asyncio.gather(*map(model.generate, requests), return_exceptions=True)

    return threads.run(together(), patience=60)


def test_each_sample_of_a_batch_keeps_to_its_own_format_and_a_costly_one_fails_alone(monkeypatch):
    limits = LLParserLimits(max_items_in_row=30)
    monkeypatch.setattr(matching, "LLParserLimits", lambda **_: limits)
    many = {"anyOf": [closed([f"k{n}"], **{f"k{n}": {}}) for n in range(50)]}
    costly = ReplyFormat(json_schema=closed(["a", "b"], a={"enum": [1, 2]}, b=many))
    model = LocalModel(tiny.engine(), PolicySettings(max_tokens=60))
    requests = [Request(ASKED, seed=n, format=IN_JSON) for n in range(4)]
    free, *answers, failed = generate(
        model, Request(ASKED), *requests, Request(ASKED, format=costly)
    )
    assert len({valid_answer(step.text)["note"] for step in answers}) == 4
    assert isinstance(failed, FormatError)
    assert [one.tokens.action for one in generate(model, Request(ASKED), requests[0])] == [
        free.tokens.action,
        answers[0].tokens.action,
    ]
    assert (free.tokens.allowed, free.meta) == (None, {})


def test_a_forced_token_is_not_asked_of_the_model_and_is_not_learned_from():
    engine = tiny.engine()
    model = LocalModel(engine, PolicySettings(temperature=0.7))
    [step] = generate(model, Request(ASKED, format=IN_JSON))
    tokens, step.advantage = step.tokens, 1.0
    assert {min(len(ids), 2) for ids in tokens.allowed} == {0, 1, 2}
    every = [ids or range(tiny.VOCABULARY) for ids in tokens.allowed]
    truth = tiny.stock_logprobs(tiny.model(), tokens.context, tokens.action, every, 0.7).tolist()
    assert tokens.logprobs == pytest.approx(truth, abs=1e-5)
    learned = engine.scorer.logprobs(LossMask([Episode(steps=[step])], engine).requests)
    drawn = [p for p, ids in zip(truth, tokens.allowed, strict=True) if len(ids) != 1]
    assert learned.tolist() == pytest.approx(drawn, abs=1e-5)


def test_an_enum_is_drawn_at_the_models_odds_and_gets_no_bonus_for_exploring():
    model = LocalModel(tiny.engine(), PolicySettings(temperature=0.3))
    digit = ReplyFormat(json_schema={"enum": [1, 2, 3]})
    steps = generate(model, *(Request(ASKED, seed=n, format=digit) for n in range(300)))
    with torch.no_grad():
        logits = tiny.model()(torch.tensor([steps[0].tokens.context])).logits[0, -1]
    odds = (logits[tiny.tokenizer().encode("123")] / 0.3).softmax(0).tolist()
    counts = Counter(step.text for step in steps)
    assert [counts[digit] / 300 for digit in "123"] == pytest.approx(odds, abs=0.07)
    assert not any(map(is_choice, [steps[0], *cut_step(steps[0], [Cut(1, tokens=1)])]))
    narrow = model.with_sampling(top_p=0.01)
    steps = generate(narrow, *(Request(ASKED, seed=n, format=digit) for n in range(9)))
    assert {step.text for step in steps} == {"123"[np.argmax(odds)]}


def test_a_reply_in_a_format_is_split_as_other_words_are():
    engine = tiny.engine()
    [step] = generate(LocalModel(engine, PolicySettings()), Request(ASKED, format=IN_JSON))
    places, _ = surprises([Episode(messages=ASKED, steps=[step])], engine, False, 0.5)
    assert places[id(step)]


class Answering:
    def reset(self, *, seed, options):
        return "Answer.", {"reply_format": {"json_schema": ANSWER}}

    def step(self, action):
        return "", float(valid_answer(action)["name"] == "x"), True, False, {}


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("sampler", [None, "vllm"])
def test_training_under_a_grammar_is_on_policy(model_folder, tmp_path, monkeypatch, sampler):
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)
    monkeypatch.setattr("perstep.models.served._AHEAD", 4)
    sizes = {"tasks": 1, "samples": 6, "eval_episodes": 1, "updates": 1, "temperature": 1.5}
    with Sampler(model_folder, "vllm") as server:
        refusals = []
        server.before = lambda _, body: refusals.extend(body.get("logit_bias", ()))
        sizes |= {"compute": {"sampler": server.url}} if sampler else {}
        perstep.train(env=Answering, model=model_folder, out=tmp_path / "run", **sizes)
    row = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())
    assert row["logprob_gap"] < 1e-5
    assert (row["failed"], row["grad_norm"] > 0, bool(refusals)) == (0, True, bool(sampler))


@pytest.mark.usefixtures("quick")
def test_a_hosted_model_is_asked_for_the_format_unless_it_refuses():
    wanted = {"json_schema": ANSWER, "tool_choice": "required", "top_logprobs": 1}
    info = {"tools": TOOLS, "reply_format": wanted | {"parallel_tool_calls": False}}
    entry = {"token": "ok", "logprob": -0.5, "bytes": [111, 107], "top_logprobs": []}
    answer = completion("ok", logprobs={"content": [entry]})
    with FakeServer([error(400, "Unsupported parameter: 'parallel_tool_calls'"), answer]) as server:
        env = helpers.scripted(("Go.", info), ("", 1, True, False, {}))
        [episode] = perstep.run(env=env, model=server.url, tasks=1)
    first, second = server.requests
    assert first.pop("parallel_tool_calls") is False
    assert first == second
    assert first["response_format"]["json_schema"]["schema"] == ANSWER
    assert (first["tool_choice"], first["top_logprobs"]) == ("required", 1)
    assert episode.steps[0].meta["token_logprobs"] == [entry]
