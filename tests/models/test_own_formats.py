"""Whole runs of tiny models that have real chat templates, and whose replies are dictated."""

import json
import re

import openai
import pytest
import torch

import perstep
from perstep.core.settings import FormatSettings, ModelSettings
from perstep.engine.core import Engine
from perstep.engine.sampling import Sample
from perstep.models.encoding import Encoder
from perstep.models.rendering.renderer import Renderer

import families
import tiny
from helpers import ROOT

XML = "<tool_call>\n<function=count>\n<parameter=shelf>\n7\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
BAR, GAP = "\uff5c", "\u2581"
DEEPSEEK = "<|tool_calls_begin|><|tool_call_begin|>count<|tool_sep|>{}<|tool_call_end|>"

# What each family's models write, which is not always what their template does.
SAMPLED = {
    "qwen3_5_think": (f"Hm.\n</think>\n\n{XML}", "So.\n</think>\n\n41"),
    "qwen3_coder": (XML, "41"),
    "glm4moe": (
        "\n<think>Hm.</think>\n<tool_call>count\n<arg_key>shelf</arg_key>\n"
        "<arg_value>7</arg_value>\n</tool_call><|observation|>",
        "\n<think>So.</think>\n41<|user|>",
    ),
    "llama3_1": ('<|python_tag|>{"name": "count", "parameters": {"shelf": "7"}}', "41"),
    "mistral_medium_3_5": ('[THINK]Hm.[/THINK][TOOL_CALLS]count[ARGS]{"shelf":7}', "41"),
    "deepseekv3_v5": (DEEPSEEK.replace("|", BAR).replace("_", GAP).format('{"shelf":7}'), "41"),
    "gemma4_v10": (
        "On it.<|tool_call>call:count{shelf:7}<tool_call|><|tool_response>",
        "41<turn|>",
    ),
    "gptoss": (
        f"{ANALYSIS}<|channel|>commentary to=functions.count <|constrain|>json<|message|>"
        '{"shelf":7}<|call|>',
        f"{ANALYSIS}<|channel|>final<|message|>41<|return|>",
    ),
}


def count(shelf: int) -> int:
    """Count the bolts on a shelf."""
    return {7: 41}[shelf]


class Echo:
    def __init__(self, choices: bool = False):
        self.info = {"choices": ["left", "right"]} if choices else {}

    def reset(self, *, seed, options):
        return "Go on.", self.info

    def step(self, action):
        return None, 0.0, True, False, {"heard": str(action), "thought": action.reasoning}


@pytest.fixture
def tools(tmp_path):
    (data := tmp_path / "tasks.jsonl").write_text('{"prompt": "How many?", "answer": "41"}\n')
    return {"name": "tools", "tools": [count], "data": str(data)}


@pytest.fixture
def play(tmp_path):
    def played(family, *replies, env=Echo, **settings):
        model = families.save(tmp_path / family, family)
        with families.dictating(family, *replies):
            return perstep.run(env=env, model=model, tasks=1, **settings)[0]

    return played


@pytest.mark.parametrize("family", SAMPLED)
def test_a_familys_own_call_runs_and_its_answer_is_graded(family, play, tools):
    episode = play(family, *SAMPLED[family], env=tools)
    first, second = episode.steps
    assert [call[:2] for call in perstep.calls(first)] == [("count", {"shelf": 7})]
    assert (perstep.text_of(first.observation), second.text, episode.outcome) == ("41", "41", 1)
    if not family.startswith(("deepseek", "gemma")):  # these two drop what opened the turn
        sampled = first.tokens.context + first.tokens.action[:-1]
        assert second.tokens.context[: len(sampled)] == sampled


def test_a_call_that_cannot_be_read_is_an_error_and_no_answer(play, tools):
    episode = play("mistral_medium_3_5", "[TOOL_CALLS]count[ARGS]{41", "41", env=tools)
    assert episode.steps[0].meta == {"unreadable_call": True, "valid": False}
    assert "could not be read" in perstep.text_of(episode.steps[0].observation)


@pytest.mark.parametrize("family", ["qwen3_5_think", "deepseek_r1_distill"])
def test_a_thought_that_is_cut_off_earns_nothing_and_is_reported(family, play, tools, caplog):
    episode = play(family, "The answer is 41" + " hm" * 20, env=tools, max_tokens=20)
    assert (episode.outcome, episode.status, episode.steps[0].text) == (0, "truncated", "")
    assert "Most were still thinking" in caplog.text


def test_an_environment_gets_the_thought_apart_and_a_stop_string_never_cuts_it(play):
    [step] = play("qwen3", "<think>\nA.\nB.\n</think>\n\nleft\nmore", stop="\n").steps
    assert step.meta == {"heard": "left", "thought": "A.\nB."}
    assert families.tokenizer("qwen3").decode(step.tokens.action).startswith("<think>\nA.")


def test_an_agent_gets_the_thought_in_its_own_field(tmp_path):
    got = []

    def agent(task, base_url):
        client, asked = openai.OpenAI(base_url=base_url, api_key="x"), {"model": "m"}
        said = [{"role": "user", "content": "Bolts?"}]
        message = client.chat.completions.create(**asked, messages=said).choices[0].message
        got.append((message.reasoning_content, message.content))
        with client.responses.stream(**asked, input="Nuts?") as stream:
            answer = stream.get_final_response()
        got.append((answer.output[0].content[0].text, answer.output_text))
        return 1

    model = families.save(tmp_path, "qwen3")
    with families.dictating("qwen3", "<think>\nnot 40\n</think>\n\n41"):
        [episode] = perstep.run(agent=agent, model=model, tasks=1)
    assert (got, episode.outcome) == ([("not 40", "41")] * 2, 1)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_a_choice_is_drawn_after_the_thought(family, tmp_path):
    model, env = families.save(tmp_path, family), {"name": Echo, "choices": True}
    [step] = perstep.run(env=env, model=model, tasks=1)[0].steps
    assert families.tokenizer(family).decode(step.tokens.context).rstrip().endswith("</think>")


@pytest.mark.parametrize(
    ("family", "settings", "ending"),
    [
        ("qwen3", {}, "assistant\n"),
        ("qwen3", {"thinking": False}, "<think>\n\n</think>\n\n"),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
        ("qwen3_thinking_2507", {"thinking": False}, "<think>\n\n</think>\n\n"),
        ("deepseekv3_v5", {"thinking": True}, "<think>"),
    ],
)
def test_thinking_reaches_the_template(family, settings, ending, play):
    [step] = play(family, "left", **settings).steps
    assert families.tokenizer(family).decode(step.tokens.context).endswith(ending)


@pytest.mark.parametrize(
    ("family", "thinking", "length"),
    [("qwen3", None, 1101), ("qwen3", False, 1024), ("llama3_1", None, 1024)],
)
def test_the_token_limit_follows_the_model(family, thinking, length, play):
    [step] = play(family, "x" * 1100, thinking=thinking).steps
    assert len(step.tokens.action) == length


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gptoss", "glm4_7"])
def test_a_supervised_target_is_the_templates_own_turn(family, tmp_path):
    engine = Engine.load(ModelSettings(model=families.save(tmp_path, family)))
    asked = [{"role": "user", "content": "How many?"}]
    reply = {"role": "assistant", "content": "41", "reasoning_content": "Hm."}
    whole = engine.tokenizer.apply_chat_template([*asked, reply], tokenize=False).rstrip("\n")
    for action in (reply, "<think>Hm.</think>41"):
        episode = perstep.Episode(messages=asked, steps=[{"action": action}])
        [tokens] = Encoder(engine, closed=True).steps(episode)
        text = engine.tokenizer.decode(tokens.context + tokens.action)
        assert text.removesuffix("<|user|>") == whole


def test_parallel_calls_are_left_out_for_a_model_that_makes_one_at_a_time(tmp_path):
    encoder = Encoder(
        Engine.load(ModelSettings(model=families.save(tmp_path, "gptoss"))), closed=True
    )
    made = [{"function": {"name": "count", "arguments": "{}"}}] * 2
    steps = [{"action": {"role": "assistant", "tool_calls": made}}]
    assert encoder.steps(perstep.Episode(messages=[{"content": "Go."}], steps=steps)) == [None]
    assert encoder.counts == {"parallel_calls": 1}


def test_a_users_templates_are_used(play, tools, tmp_path):
    (chat := tmp_path / "chat.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}RUN {{ c.function | tojson }}{% endfor %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    calls = {"open": "RUN ", "content": "json", "repeats": True}
    fields = {"content": {}, "tool_calls": calls | {"transform": {"function": "{content}"}}}
    (reading := tmp_path / "reply.json").write_text(
        json.dumps({"start_anchor": "assistant: ", "fields": fields})
    )
    replies = 'RUN {"name": "count", "arguments": {"shelf": 7}}', "41"
    episode = play("qwen3", *replies, env=tools, chat_template=chat, response_template=reading)
    context = families.tokenizer("qwen3").decode(episode.steps[1].tokens.context)
    assert context.endswith(f"assistant: {replies[0]}<|im_end|>tool: 41<|im_end|>assistant: ")
    assert episode.outcome == 1


def test_the_renderer_in_the_docs_is_used(play, tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    [step] = play("qwen2_5", "Hm. ANSWER: left", renderer=f"{tmp_path}/mine.py:Notes").steps
    assert step.meta == {"heard": "left", "thought": "Hm. "}


def test_mistrals_older_list_of_calls_and_its_short_ids():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] ["
        "{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('id') }}"
        "{% endif %}{{ c.function | tojson }}{{ ', ' if not loop.last }}{% endfor %}]</s>"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    renderer = Renderer(families.tokenizer("mistral", template))
    text = '[TOOL_CALLS] [{"name": "a", "arguments": {}}, {"name": "b", "arguments": {"x": 1}}]'
    message = renderer.parse(text, "", [{"name": "a"}], "call_0_").message
    assert [call[:2] for call in perstep.calls(message)] == [("a", {}), ("b", {"x": 1})]
    assert renderer.written(message) == text


def test_an_argument_is_typed_through_a_reference():
    shelf = {"anyOf": [{"$ref": "#/$defs/Shelf"}, {"type": "null"}]}
    parameters = {"properties": {"shelf": shelf}, "$defs": {"Shelf": {"type": "integer"}}}
    tool = {"type": "function", "function": {"name": "count", "parameters": parameters}}
    message = Renderer(families.tokenizer("qwen3_coder")).parse(XML, "", [tool]).message
    assert perstep.calls(message)[0].arguments == {"shelf": 7}


def test_bad_formats_are_named(tmp_path):
    (bad := tmp_path / "reply.json").write_text('{"fields": {}}')
    for settings, cause in [
        ({"chat_template": tmp_path / "none.jinja"}, "none.jinja: No such file"),
        ({"response_template": bad}, "reply.json: .*fields"),
    ]:
        with pytest.raises(perstep.InputError, match=cause):
            Renderer(tiny.tokenizer(), FormatSettings(**settings))


def test_top_p_draws_from_the_nucleus_alone_and_keeps_whole_log_probs():
    engine, context = tiny.engine(), (3, 4, 5)
    with torch.no_grad():
        logprobs = tiny.model()(torch.tensor([context])).logits[0, -1].log_softmax(-1)
    ranked, order = logprobs.exp().sort(descending=True)
    nucleus = set(order[: int((ranked.cumsum(0) < 0.05).sum()) + 1].tolist())
    samples = engine.sampler.step(Sample(context, (n,), 1, top_p=0.05) for n in range(300))
    assert {sample.action[0] for sample in samples} == nucleus
    assert samples[0].logprobs[0] == pytest.approx(logprobs[samples[0].action[0]].item(), abs=1e-5)
