"""Recipes that pay single tokens, against stock `transformers`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import perstep
from perstep.judges.measured.gradients import _carried

from games import Coins
from helpers import advantages, near
from learning import said


class Notes:
    """Two notes are taken, and the answer is written from the second alone."""

    def reset(self, *, seed, options):
        self.notes = []
        return f"note {seed % 5}", {
            "choices": ["go left now", "go right then"],
            "reference": "left",
        }

    def step(self, action):
        self.notes.append(str(action))
        asked = [{"role": "user", "content": f"Notes:\n{self.notes[-1]}\nWhich way?"}]
        info = {"context": asked, "choices": ["left", "right"]} if len(self.notes) == 2 else {}
        return "more", float(action == "left"), len(self.notes) == 3, False, info


def by_token(step, source):
    return next(entry.meta["by_token"] for entry in step.feedback if entry.source == source)


def test_attrimem_pays_the_noted_tokens_their_part_in_the_answer(once, model_folder):
    run = once("attrimem", env=Notes, samples=6)
    stock = AutoModelForCausalLM.from_pretrained(model_folder)
    answer = next(e.steps[2].tokens for e in run.data.episodes if e.success).action
    for lost, kept, last in (episode.steps for episode in run.data.episodes):
        ids = torch.tensor(last.tokens.context + answer)
        embedded = stock.get_input_embeddings()(ids).detach().requires_grad_()
        logprobs = stock(inputs_embeds=embedded[None]).logits[0, :-1].log_softmax(-1)
        logprobs.gather(1, ids[1:, None])[-len(answer) :].sum().backward()
        parts, note = (embedded * embedded.grad).sum(1).tolist(), kept.tokens.action
        at = next(n for n in range(len(ids)) if ids[n : n + len(note)].tolist() == note)
        paid = [by_token(step, "memory_attribution") for step in (lost, kept)]
        assert max(paid, key=any) == pytest.approx(parts[at : at + len(note)], abs=1e-4)
        assert not all(map(any, paid))
        assert len(set(last.tokens.advantages)) == 1
    assert any(len(set(e.steps[1].tokens.advantages)) > 1 for e in run.data.episodes)


def test_a_note_is_found_once_and_a_chance_likeness_never():
    found = _carried([[7, 8, 0], [1, 9, 9, 0], [7, 8, 0]], [1, 7, 8, 1, 7, 8], [1, 2, 3, 4, 5, 6])
    assert list(found) == [[2, 3, 0], [0, 0, 0, 0], [5, 6, 0]]


def test_the_teacher_forcing_return_is_the_bellman_one_less_a_baseline(once, model_folder):
    game = {"name": Coins, "free": True, "pay": 0, "prize": 0}
    run = once("teacher-forcing", env=game, max_tokens=4)
    stock = AutoModelForCausalLM.from_pretrained(model_folder)
    for step in run.data.episodes[0].steps:
        context, action = step.tokens.context, step.tokens.action
        q = stock(torch.tensor([context + action])).logits[0, len(context) - 1 : -1].detach()
        best = torch.cat([q.max(1).values, torch.zeros(1)])
        bellman = q[range(len(action)), action] - best[1:]
        ours = torch.tensor(by_token(step, "teacher_forcing"))
        to_go = [x.flip(0).cumsum(0).flip(0) for x in (bellman, ours)]
        torch.testing.assert_close(to_go[0] - best[:-1], to_go[1], atol=1e-4, rtol=0)
    assert run.row["grad_norm"] > 0


def tokened(*scores, **meta):
    feedback = [{"source": "judge", "score": sum(scores), "meta": {"by_token": list(scores)}}]
    step = {"tokens": {"context": [1], "action": [2] * len(scores)}, "feedback": feedback}
    return {"task": "t", "outcome": 0, "steps": [step | meta]}


def test_token_returns_are_compared_place_by_place():
    log = perstep.assign_credit(
        [tokened(-1, -2), tokened(-3, 0)], "teacher-forcing", signal="judge"
    )
    assert [e.steps[0].tokens.advantages for e in log] == near([[0, -1], [0, 1]])


def test_gae_over_tokens_pays_a_signal_where_it_was_earned():
    log = [tokened(1, -3, values=[0, 0])]
    [episode] = perstep.assign_credit(log, "gae-token", signal="judge", whiten=False)
    assert episode.steps[0].tokens.advantages == [-2, -3]
    assert advantages(log, "gae-token", whiten=False) == [[0]]


def test_token_ppo_learns_from_the_tokens_that_editors_changed(once):
    log = [said(f"{n} left", "right", edit="left") for n in range(8)]
    edits = once("token-edits", log=log, tasks=6, epochs=20)
    game = {"name": Coins, "pay": 0, "prize": 0}
    run = once("token-ppo", env=game, reward_model=edits.out, samples=6)
    steps = [step for episode in run.data.episodes for step in episode.steps]
    paid = {
        word: [by_token(s, "token_rewards")[0] for s in steps if s.text == word]
        for word in ("left", "right")
    }
    assert max(paid["right"]) < min(paid["left"])
    assert all(len(by_token(s, "token_rewards")) == len(s.tokens.advantages) for s in steps)
    assert min(run.row["grad_norm"], run.row["value_loss"]) > 0
