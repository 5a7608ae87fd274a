"""Against the real templates of several model families, which TRL ships."""

import json
from importlib.metadata import distribution

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from perstep import InputError
from perstep.models.rendering.renderer import Renderer
from perstep.models.rendering.transcript import Transcript
from perstep.models.tools import parse

import tiny

FAMILIES = [
    "smollm2",
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "llama3_1",
    "gemma",
    "gemma3",
    "phi3",
    "mistral",
]
TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Looks it up.",
        "parameters": {"type": "object", "properties": {"q": {"type": "string"}}},
    },
}


def real(family):
    path = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja")
    return tiny.tokenizer(path.read_text())


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def called(arguments):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "find", "arguments": arguments},
    }
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "RESULT"}
    return [user("hi"), {"role": "assistant", "content": None, "tool_calls": [call]}, result]


def second_context(tokenizer, ids, after, tools=(), keep=slice(None)):
    """Play a first turn that samples `ids`, and return its context and the next one."""
    template = Renderer(tokenizer)
    transcript, messages = Transcript(template), [user("hi")]
    first = transcript.context(messages, tools)
    messages.append(template.parse(template.decode(ids), transcript.prompt, tools).message)
    transcript.add_reply(messages[-1], ids)
    return first, transcript.context([*messages, after][keep], tools)


@pytest.mark.parametrize("family", FAMILIES)
def test_turns_join_exactly_as_the_template_joins_them(family):
    tokenizer = real(family)
    written = Renderer(tokenizer).written(reply("go left"))
    _, second = second_context(tokenizer, tuple(tokenizer.encode(written)), user("and now?"))
    whole = [user("hi"), reply("go left"), user("and now?")]
    expected = tokenizer.apply_chat_template(whole, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(second) == expected


@pytest.mark.parametrize("family", ["smollm2", "qwen2_5"])
def test_sampled_ids_are_never_encoded_again(family):
    """Pitfall: "ca" and "t" come back as the one id of "cat"."""
    tokenizer = real(family)
    ids = (*tokenizer.encode("ca"), *tokenizer.encode("t"))
    assert (len(ids), len(tokenizer.encode("cat"))) == (2, 1)
    first, second = second_context(tokenizer, ids, {"role": "tool", "content": "ok"}, [TOOL])
    assert second[: len(first) + 3] == (*first, *ids, tiny.END)


def test_sampled_ids_survive_a_history_that_loses_its_start():
    tokenizer = tiny.tokenizer()
    ids = (*tokenizer.encode("ca"), *tokenizer.encode("t"))
    _, second = second_context(tokenizer, ids, user("next"), keep=slice(1, None))
    opening = tuple(tokenizer.encode("<|im_start|>assistant\n"))
    assert second[: len(opening) + 3] == (*opening, *ids, tiny.END)


def test_a_template_that_drops_reasoning_starts_a_branch():
    """Pitfall: turn 2 is trained on a context with the reasoning, but was sampled without it."""
    tokenizer = real("qwen3")
    ids = tuple(tokenizer.encode("<think>SECRET</think>b"))
    first, second = second_context(tokenizer, ids, user("next"))
    assert second[: len(first)] == first
    assert tokenizer.decode(second[len(first) :]).startswith("b<|im_end|>")
    _, appended = second_context(real("qwen2_5"), ids, user("next"))
    assert "<think>SECRET</think>b" in tokenizer.decode(appended)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_template_loses_the_system_prompt_a_schema_a_call_or_a_result(family):
    messages = [{"role": "system", "content": "RULES"}, *called({"q": "NEEDLE"})]
    text = Renderer(real(family)).render(messages, [TOOL])
    assert all(part in text for part in ("RULES", "Looks it up.", "NEEDLE", "RESULT"))


@pytest.mark.parametrize(
    ("family", "native"),
    [("qwen2_5", True), ("qwen3", True), ("smollm2", False), ("qwen3_5_think", True)],
)
def test_the_fallback_for_tools_is_announced_and_used_only_where_needed(family, native, caplog):
    tokenizer, messages = real(family), called({"q": "x"})
    messages[1]["content"] = ""
    own = tokenizer.apply_chat_template(
        messages, [TOOL], add_generation_prompt=True, tokenize=False
    )
    assert (Renderer(tokenizer).render(messages, [TOOL]) == own) == native
    assert ("has no tools" in caplog.text) != native


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2"])
def test_arguments_are_encoded_once(family):
    """Pitfall: arguments logged as a JSON string are quoted a second time."""
    template = Renderer(real(family))
    as_object, as_string = (template.render(called(a), [TOOL]) for a in ({"q": "x"}, '{"q":"x"}'))
    assert as_object == as_string
    assert '{"q": "x"}' in as_string
    assert '\\"' not in as_string


def test_a_model_with_no_template_gets_a_plain_one(caplog):
    text = Renderer(tiny.tokenizer(None)).render([user("hi"), reply("yes"), user("go")])
    assert text == "<|im_start|>User:\nhi\nAssistant:\nyes<|im_end|>\nUser:\ngo\nAssistant:\n"
    assert "no chat template" in caplog.text


def test_a_tokenizer_that_adds_a_leading_space_adds_none_between_turns():
    pieces = ["</s>", "▁", "a", "b", "\n"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    template = Renderer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    assert (template.encode("a", start=True), template.encode("a")) == ((1, 2), (2,))
    assert template.decode((1, 3)) == " b"


@pytest.mark.parametrize(
    ("kind", "cause"), [("image_url", "has an image"), ("input_audio", "not text")]
)
def test_an_image_or_a_sound_is_refused_and_not_dropped(kind, cause):
    with pytest.raises(InputError, match=cause):
        Renderer(tiny.tokenizer()).render([user([{"type": kind, kind: {"url": "x"}}])])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (
            'Hm <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
            "Hm",
            [("f", {"a": 1})],
        ),
        (
            '<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "g"}</tool_call>',
            "",
            [("f", {}), ("g", {})],
        ),
        ('<tool_call>{"name": "f"}', "", [("f", {})]),
        ('{"name": "f", "parameters": {"a": 1}}', "", [("f", {"a": 1})]),
        (
            '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>',
            "",
            [("f", {"a": 1})],
        ),
        ('<tool_call>{"name": </tool_call>', '<tool_call>{"name": </tool_call>', []),
        ('{"name": "Ada", "age": 3}', '{"name": "Ada", "age": 3}', []),
        ('{"name": "Ada"}', '{"name": "Ada"}', []),
        (
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [("f", {"a": "</tool_call>"})],
        ),
        ("[" * 5000, "[" * 5000, []),
        ("<tool_call>" + "[" * 5000, "<tool_call>" + "[" * 5000, []),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("by_renderer", [False, True])
def test_parsing_tool_calls(text, content, calls, by_renderer):
    message = parse(text, "call_")
    if by_renderer:
        message = Renderer(tiny.tokenizer()).parse(text, "", [TOOL]).message
    found = [call["function"] for call in message.get("tool_calls", [])]
    assert message["content"] == content
    assert [(f["name"], json.loads(f["arguments"])) for f in found] == calls
