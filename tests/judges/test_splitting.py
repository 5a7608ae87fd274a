import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import perstep
from perstep.core.decision import decisions
from perstep.core.episode import Tokens
from perstep.core.settings import ModelSettings
from perstep.core.steps import calls
from perstep.engine.core import Engine
from perstep.judges.splitting import split
from perstep.models import tools
from perstep.models.rendering.renderer import Renderer
from perstep.trainer.objectives.loss_mask import request

QUESTION = [{"role": "user", "content": "Go on."}]


@pytest.fixture(scope="module")
def engine(model_folder):
    return Engine.load(ModelSettings(model=str(model_folder), dtype="float32"))


def pieces(step, at, engine=None, **settings):
    episode = perstep.Episode(messages=QUESTION, steps=[step])
    return split([episode], engine, split_at=at, **settings)[0][0].steps


@pytest.mark.parametrize(
    ("at", "parts"),
    [
        ("paragraph", ["\n\nOne.\n \n", "Two\nlines\r\n\r\n", "```\na\n\nb\n```\n\n", "End\n\n"]),
        ("sentence", ["Dr. Who has 3.5 kg, e.g. Rice. ", "Why? ", "It is 12.\n", "1. Add it!"]),
        ("sentence", ["好。", "再见。"]),
    ],
)
def test_text_is_cut_where_a_reader_would(at, parts):
    assert [step.text for step in pieces({"action": "".join(parts)}, at)] == parts


@given(st.text("aB .!\n`。"), st.sampled_from(["paragraph", "sentence"]))
def test_no_text_is_lost(text, at):
    assert "".join(step.text for step in pieces({"action": text}, at)) == text


def test_what_followed_an_action_follows_its_last_piece_and_spans_move_with_their_text():
    said = [{"source": "a", "score": 1}, {"source": "b", "span": [2, 7]}]
    step = {"action": "One. Two. Three.", "observation": "ok", "reward": 2, "state": "s"}
    cut = pieces(step | {"feedback": said}, "sentence")
    assert [(s.continues, s.reward, s.observation) for s in cut] == [
        (False, 0, None),
        (True, 0, None),
        (True, 2, "ok"),
    ]
    assert [[(f.source, f.span) for f in s.feedback] for s in cut] == [
        [("b", (2, 5))],
        [("b", (0, 2))],
        [("a", None)],
    ]
    assert len({s.state for s in cut}) == 3


def test_a_branch_still_shares_the_same_text():
    steps = [{"action": "A b. C d.", "observation": "ok"}, {"action": "E f. G h."}]
    episode = perstep.Episode(steps=steps, parent={"episode": "p", "shared": 1})
    [cut], _ = split([episode], split_at="sentence")
    assert [step.text for step in cut.own_steps] == ["E f. ", "G h."]


def test_an_action_with_an_image_stays_whole(caplog):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    action = {"role": "assistant", "content": [{"type": "text", "text": "One. Two."}, image]}
    assert [step.action for step in pieces({"action": action}, "sentence")] == [action]
    assert "1 steps stay whole" in caplog.text


def sampled(engine, text):
    template = Renderer(engine.tokenizer)
    context = template.encode(template.render(QUESTION), start=True)
    tokens = Tokens(context=context, action=(*template.encode(text), template.end_of_turn))
    tokens.logprobs = engine.scorer.logprobs([request(tokens)]).tolist()
    return perstep.Step(action=tools.parse(text, "c"), tokens=tokens)


CALL = '<tool_call>{"name": "%s", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("at", "text", "parts"),
    [
        ("sentence", "Café €1. Then 好. End", ["Café €1.", "Then 好.", "End"]),
        ("tool_call", f"Look.{CALL % 'f'}{CALL % 'g'}", ["Look.", CALL % "f", CALL % "g"]),
    ],
)
def test_pieces_keep_the_sampled_ids_and_their_log_probs(engine, at, text, parts):
    step = sampled(engine, text)
    cut = pieces(step, at, engine)
    spelt = [engine.tokenizer.decode(s.tokens.action, skip_special_tokens=True) for s in cut]
    assert [text.strip() for text in spelt] == parts
    assert [i for s in cut for i in s.tokens.action] == step.tokens.action
    scored = engine.scorer.logprobs([request(s.tokens) for s in cut]).tolist()
    assert scored == pytest.approx([p for s in cut for p in s.tokens.logprobs], abs=1e-5)
    *_, last = decisions(perstep.Episode(steps=cut))
    assert (last.reply(), len(calls(cut[-1]))) == (step.action, at == "tool_call")


@pytest.mark.parametrize("at", ["low_confidence", "high_entropy"])
def test_a_model_cuts_before_the_token_that_stock_transformers_finds_most_surprising(
    engine, model_folder, at
):
    text = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = sampled(engine, text).tokens
    action = tokens.action[:-1]
    logits = AutoModelForCausalLM.from_pretrained(model_folder)(
        torch.tensor([tokens.context + action])
    ).logits[0, len(tokens.context) - 1 : -1]
    drawn = torch.distributions.Categorical(logits=logits.detach())
    surprise = drawn.entropy() if at == "high_entropy" else -drawn.log_prob(torch.tensor(action))
    top = sorted(set(np.argsort(-surprise.numpy())[:3]) - {0})
    cut = pieces({"action": text}, at, engine, split_share=2.5 / (len(action) - 1))
    assert [s.text for s in cut] == [engine.tokenizer.decode(p) for p in np.split(action, top)]


def test_ids_are_never_cut_without_the_model_that_wrote_them(engine):
    step = {"action": "One. Two.", "tokens": {"context": [5], "action": [6, 7]}}
    with pytest.raises(perstep.InputError, match="needs a local --model"):
        pieces(step, "sentence")
    with pytest.raises(perstep.InputError, match="do not spell its text"):
        pieces(step, "sentence", engine)
