import pytest
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

import perstep
from perstep.core.steps import signal

QUESTION = {"role": "user", "content": "Add 2 and 3."}


@pytest.fixture
def made(model_folder, tmp_path):
    def make(kind, **changes):
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(model_folder, **changes)
        model = getattr(transformers, f"AutoModelFor{kind}Classification").from_config(config)
        tokenizer = AutoTokenizer.from_pretrained(model_folder)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "rm")
        return model.eval(), tokenizer

    return make


def scores(steps, model, **settings):
    episode = {"messages": [QUESTION], "steps": steps}
    [judged] = perstep.judge([episode], "classifier", classifier_model=model, **settings)
    return [signal(step, "classifier") for step in judged.steps]


def test_a_chat_reward_model_reads_the_conversation_up_to_each_step(made, tmp_path):
    model, tokenizer = made("Sequence", num_labels=1)
    said = [("assistant", "Hm"), ("user", "Well?"), ("assistant", "5")]
    chat = [QUESTION, *({"role": role, "content": text} for role, text in said)]
    stock = [model(**tokenizer.apply_chat_template(chat[:n], return_tensors="pt")) for n in (2, 4)]
    steps = [{"action": "Hm", "observation": "Well?"}, {"action": "5"}]
    assert scores(steps, tmp_path / "rm") == pytest.approx([out.logits.item() for out in stock])


def test_a_search_pays_for_what_the_classifier_reads(made, model_folder, tmp_path):
    made("Sequence", num_labels=1)
    given = {"judge": "classifier", "classifier_model": tmp_path / "rm", "max_tokens": 4}
    steered = perstep.steer("best-of-n", model=model_folder, budget_tokens=90, **given)
    spent = steered("Go.").meta["search"]
    assert 0 < spent["judge_tokens"] < spent["tokens"] <= 90


def test_a_token_classifier_is_read_by_position_though_a_step_holds_the_separator(made, tmp_path):
    model, tokenizer = made("Token", num_labels=2)
    texts, ids, ends = ["2\n+ 3.", "is\n\n5.", "Done."], [], []
    ids += [tokenizer.bos_token_id] * (tokenizer.bos_token_id is not None)
    for part in [QUESTION["content"], *(part for text in texts for part in (text, "\n"))]:
        ids += tokenizer.encode(part, add_special_tokens=False)
        ends.append(len(ids) - 1)
    good = model(torch.tensor([ids])).logits[0, ends[2::2]].softmax(-1)[:, 1]
    steps = [{"action": text, "continues": bool(i)} for i, text in enumerate(texts)]
    assert scores(steps, tmp_path / "rm") == pytest.approx((2 * good - 1).tolist(), abs=1e-6)


def test_a_long_history_is_windowed_and_a_step_is_never_cut(made, tmp_path, caplog):
    made("Sequence", num_labels=1, max_position_embeddings=100)
    steps = [{"action": f"go {i}", "observation": "you see nothing"} for i in range(9)]
    *fitting, huge = scores([*steps, {"action": "x y " * 200}], tmp_path / "rm")
    assert None not in fitting
    assert huge is None
    assert "lost their oldest messages" in caplog.text
    assert "no score to 1 steps" in caplog.text


def test_a_model_with_no_classifier_is_refused_and_not_given_a_random_one(model_folder):
    with pytest.raises(perstep.InputError, match="no classifier to read"):
        scores([{"action": "5"}], model_folder)


@pytest.mark.real
def test_an_encoder_from_the_hub_reads_a_pair():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    stock = transformers.pipeline("text-classification", name, function_to_apply="none")
    expected = stock({"text": QUESTION["content"], "text_pair": "2 plus 3 is 5."})["score"]
    assert scores([{"action": "2 plus 3 is 5."}], name) == pytest.approx([expected], abs=1e-4)


def test_it_runs_on_the_device_that_is_set(made, model_folder, tmp_path, monkeypatch):
    made("Sequence", num_labels=1)
    with pytest.raises(perstep.InputError, match="cannot use 'nowhere'"):
        scores([{"action": "5"}], tmp_path / "rm", device="nowhere")
    asked = []
    monkeypatch.setattr(
        "perstep.engine.classifier.choose_device",
        lambda name: asked.append(name) or torch.device("cpu"),
    )
    given = {"judge": "classifier", "classifier_model": tmp_path / "rm", "model": model_folder}
    given |= {"max_tokens": 2}
    perstep.steer("best-of-n", **given, device="cpu")("Go.")
    small = {"updates": 1, "tasks": 1, "samples": 2, "eval_episodes": 1, "out": tmp_path / "run"}
    perstep.train(env="games:Echo", **given, **small, device="cpu:0")
    assert asked == ["cpu", "cpu:0"]
