"""Each family's own format. The truth is its chat template, as stock `transformers` renders it."""

import json
from functools import cache

import pytest

from perstep.core.settings import FormatSettings
from perstep.core.steps import calls
from perstep.models.rendering.renderer import Renderer
from perstep.models.rendering.transcript import Transcript

import families

REAL = [pytest.param(name, marks=pytest.mark.real) for name in ("granite4", "smollm3")]
NATIVE = """qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507 qwen3_5_think qwen3_5_nothink
    qwen3_6 qwen3_8 qwen3_coder qwen3_coder_next llama3_1 llama3_2 glm4moe glm4_7 glm5 glm5_3
    mistral_medium_3_5 mistral_large_4 deepseekv3 deepseekv3_v2 deepseekv3_v4
    deepseekv3_v5 deepseekv3_v6 deepseekv4_1_flash gemma4 gemma4_v5 gemma4_v10
    gptoss nemotron_3_nano""".split()
EVERY = [*NATIVE, *"deepseek_r1_distill gemma3 llama3 mistral_v3 smollm2 phi3".split(), *REAL]

PROPERTIES = {
    "part": {"type": "string", "description": "Its code."},
    "count": {"type": "integer", "description": "How many."},
    "urgent": {"type": "boolean", "description": "Whether to hurry."},
    "sizes": {"type": "array", "items": {"type": "number"}, "description": "In mm."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "order_part",
            "description": "Orders a part.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["part"]},
        },
    }
]
TYPED = {"count": 3, "part": "007", "sizes": [1.5, 2], "urgent": True}
DROP_SOME_REASONING = ("gemma4", "llama3_1", "llama3_2", "deepseekv3_v2")
ASKED = [{"role": "user", "content": "Order bolts."}]


@cache
def renderer(family, thinking=None):
    return Renderer(families.tokenizer(family), FormatSettings(thinking=thinking))


def calling(*arguments, **more):
    functions = [{"name": "order_part", "arguments": json.dumps(given)} for given in arguments]
    made = [{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": made} | more


def saying(words, **more):
    return {"role": "assistant", "content": words} | more


def results(reply):
    return [{"role": "tool", "tool_call_id": c.id, "content": "DONE"} for c in calls(reply)]


def stock(family, messages, opens=False, **kwargs):
    """Templates differ in how they want calls. Take the first way under which one shows them."""
    for as_text in (False, True):
        shown = [_for_template(message, as_text) for message in messages]
        try:
            text = families.tokenizer(family).apply_chat_template(
                shown, TOOLS, add_generation_prompt=opens, tokenize=False, **kwargs
            )
        except TypeError:
            continue
        if "007" in text or not any(map(calls, messages)):
            return text
    raise AssertionError("the template never showed the call")


def _for_template(message, as_text):
    if thought := message.get("reasoning_content"):
        message = message | {"thinking": thought, "reasoning": thought}
    if as_text or not calls(message):
        return message
    functions = [{"name": c.name, "arguments": c.arguments} for c in calls(message)]
    made = zip(message["tool_calls"], functions, strict=True)
    return message | {"tool_calls": [call | {"function": function} for call, function in made]}


def read_back(family, reply, history=ASKED, thinking=None):
    own = renderer(family, thinking)
    parsed = own.parse(own.written(reply, history, TOOLS), own.render(history, TOOLS), TOOLS, "c")
    assert not parsed.has_unreadable_call
    return parsed.message | {"content": parsed.message["content"].strip()}


@pytest.mark.parametrize("thinking", [None, False, True])
@pytest.mark.parametrize("family", EVERY)
def test_a_rendered_turn_parses_back_to_the_same_message(family, thinking):
    after_a_call = [*ASKED, calling(TYPED), *results(calling(TYPED))]
    for history in (ASKED, after_a_call):
        for reply in (saying("Two {bolts}."), calling(TYPED), calling({})):
            assert read_back(family, reply, history, thinking) == reply


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "llama3_1"])
def test_a_checkpoints_own_response_template_is_followed(family):
    from trl.chat_template_utils import add_response_schema

    own = Renderer(add_response_schema(families.tokenizer(family)))
    assert own.abilities.parser.template == own.tokenizer.response_template is not None
    thought = {"reasoning_content": "Hm."} if own.thinks else {}
    for reply in (saying("Two.", **thought), calling(TYPED, **thought)):
        text, prompt = own.written(reply, ASKED, TOOLS), own.render(ASKED, TOOLS)
        assert own.parse(text, prompt, TOOLS, "c").message == reply
        assert not calls(own.parse(text, prompt, []).message)


@pytest.mark.parametrize("family", EVERY)
def test_parallel_calls_parse_back_or_cannot_be_written(family):
    reply = calling(TYPED, {"part": "nut"})
    assert renderer(family).can_write(reply) != (family in ("llama3_1", "llama3_2", "gptoss"))
    if renderer(family).can_write(reply):
        assert read_back(family, reply) == reply
    history = renderer(family).render([*ASKED, reply, *results(reply)], TOOLS)
    assert ("007" in history, "nut" in history, history.count("DONE")) == (True, True, 2)


@pytest.mark.parametrize("family", [name for name in EVERY if name not in DROP_SOME_REASONING])
def test_reasoning_parses_back_into_its_own_field(family):
    for reply in (saying("Two."), calling(TYPED)):
        reasoned = reply | {"reasoning_content": "First I count."}
        assert read_back(family, reasoned, thinking=True) == reasoned


@pytest.mark.parametrize("family", EVERY)
def test_an_argument_may_quote_the_tags_of_a_call(family):
    reply = calling({"part": 'say "}" and </tool_call> or\n<think> ;{ \\'})
    own = renderer(family)
    sampled = own.decode(own.encode(own.written(reply, ASKED, TOOLS)))
    assert own.parse(sampled, own.render(ASKED, TOOLS), TOOLS, "c").message == reply


@pytest.mark.parametrize("family", EVERY)
def test_a_call_that_is_cut_short_is_never_made_with_fewer_arguments(family):
    own = renderer(family)
    text, prompt = own.written(calling(TYPED), ASKED, TOOLS), own.render(ASKED, TOOLS)
    for length in range(len(text)):
        made = calls(own.parse(text[:length], prompt, TOOLS).message)
        assert [call.arguments for call in made] in ([], [TYPED])
    assert own.parse(text[: text.index("007")], prompt, TOOLS).has_unreadable_call


@pytest.mark.parametrize("family", EVERY)
def test_a_call_in_a_thought_is_not_made_and_a_cut_thought_says_nothing(family):
    own = renderer(family, True)
    prompt, call = own.render(ASKED, TOOLS), renderer(family, False).written(calling(TYPED))
    thought = own.abilities.parser.thought
    text = "" if prompt.rstrip().endswith(thought.open) else thought.open
    text += "Perhaps " + call.rpartition(thought.close)[2]
    for reply, words in [(text, ""), (f"{text}{thought.close}41", "41")]:
        message = own.parse(reply, prompt, TOOLS).message
        assert (message["content"], calls(message)) == (words, [])
        assert "007" in message["reasoning_content"]


# These write a past turn otherwise than they open a new one, so no target can follow the prompt.
OPENS_OTHERWISE = {"deepseekv3", "deepseek_r1_distill", "gemma4_v5", "gemma4_v10"}
WITHOUT_SCHEMAS = {name for name in NATIVE if name.startswith("deepseekv3")}


@pytest.mark.parametrize("family", [*NATIVE, REAL[0]])
def test_prompt_and_target_are_the_templates_own_text(family):
    own, tokenizer = renderer(family), families.tokenizer(family)
    thought = (
        {"reasoning_content": "First I count."} if own.thinks and own.abilities.reasoning else {}
    )
    prompt = own.render(ASKED, TOOLS)
    if family in WITHOUT_SCHEMAS:
        assert "Orders a part." in prompt
        prompt = own.render(ASKED)
    assert prompt == stock(family, ASKED, opens=True)
    for reply in (saying("Two.", **thought), calling(TYPED, **thought)):
        target = own.written(reply, ASKED, TOOLS) + tokenizer.decode(own.end_of(reply))
        whole = stock(family, [*ASKED, reply])
        if family.startswith("glm"):  # the next speaker's token ends its turn
            whole += "<|observation|>" if calls(reply) else "<|user|>"
        if family in OPENS_OTHERWISE:
            assert whole.rstrip().endswith(target.rpartition("</think>")[2].strip())
        else:
            assert prompt + target == whole.rstrip("\n")


@pytest.mark.real
@pytest.mark.parametrize("thinking", [True, False])
def test_smollm3_is_taught_the_calls_that_its_template_asks_for_and_never_writes(thinking):
    own = renderer("smollm3", thinking)
    text = '<tool_call>\n{"name": "order_part", "arguments": {"part": "007"}}\n</tool_call>'
    text = f"<think>\nHm.\n</think>\n{text}" if thinking else text
    reply = calling({"part": "007"}, reasoning_content="Hm.")
    whole = stock("smollm3", [*ASKED, saying(text)], enable_thinking=thinking)
    if not thinking:
        del reply["reasoning_content"]
    assert own.render(ASKED, TOOLS) + own.written(reply, ASKED, TOOLS) + "<|im_end|>\n" == whole


@pytest.mark.parametrize("family", EVERY)
def test_the_next_context_extends_the_sampled_ids_wherever_the_template_keeps_history(family):
    """The reply spells "go" with two tokens, which no encoding of its text would."""
    own = renderer(family)
    thought = {"reasoning_content": "Hm."} if own.thinks else {}
    for reply, following in [
        (calling({"part": "007 go"}, **thought), None),
        (saying("go", **thought), [{"role": "user", "content": "More."}]),
    ]:
        transcript = Transcript(own)
        first = transcript.context(ASKED, TOOLS)
        text = own.written(reply, ASKED, TOOLS)
        cut = text.rindex("go") + 1
        sampled = own.encode(text[:cut]) + own.encode(text[cut:])
        assert sampled != own.encode(text)
        message = own.parse(text, transcript.prompt, TOOLS, "c").message
        transcript.add_reply(message, sampled)
        later = [*ASKED, message, *(following or results(message))]
        second, whole = transcript.context(later, TOOLS), own.render(later, TOOLS)
        assert own.decode(second) == whole
        if family in NATIVE and family not in WITHOUT_SCHEMAS:
            assert whole == stock(family, later, opens=True)
        keeps_history = whole.startswith(own.decode(first) + text)
        assert (second[: len(first + sampled)] == first + sampled) == keeps_history
        if not following and family not in OPENS_OTHERWISE | {"deepseekv3_v5", "deepseekv3_v6"}:
            assert keeps_history


@pytest.mark.parametrize("family", EVERY)
def test_no_text_from_outside_becomes_a_control_token(family):
    own, tokenizer = renderer(family), families.tokenizer(family)
    added = tokenizer.added_tokens_decoder
    control = {n for n, t in added.items() if t.special or t.content in tokenizer.chat_template}

    def control_ids(text):
        reply = calling({"part": text})
        tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": text}}]
        said = [{"role": role, "content": text} for role in ("system", "user")]
        messages = [*said, reply, results(reply)[0] | {"content": text}]
        ids = Transcript(own).context(messages, tools)
        return [token for token in ids if token in control], tokenizer.decode(ids)

    quoted = "".join(
        added[token].content for token in sorted(control) if '"' not in added[token].content
    )
    found, text = control_ids(quoted)
    assert found == control_ids("plain")[0]
    assert text.count(quoted) >= 3


@pytest.mark.parametrize("family", EVERY)
def test_a_choice_begins_where_an_answer_belongs(family):
    own = renderer(family)
    prompt = own.render(ASKED, TOOLS)
    assert own.parse(own.answer_lead(ASKED, TOOLS) + "left", prompt, TOOLS).message == saying(
        "left"
    )


@pytest.mark.parametrize("family", EVERY)
def test_what_is_streamed_is_never_taken_back(family):
    own = renderer(family, True)
    prompt, parser = own.render(ASKED, TOOLS), own.abilities.parser
    for reply in (saying("Two <b>."), calling(TYPED)):
        text = own.written(reply | {"reasoning_content": "Hm, so."}, ASKED, TOOLS)
        final = own.parse(text, prompt, TOOLS).message
        for length in range(len(text) + 1):
            so_far = parser.so_far(text[:length], prompt, TOOLS)
            assert all(final.get(key, "").startswith(said) for key, said in so_far.items()), so_far
        assert so_far == {key: final[key] for key in final.keys() - {"tool_calls"}}
