import json
from functools import cache, partial

import pytest

import perstep
from perstep.core.protocols import ModelError
from perstep.core.steps import signal
from perstep.envs.frozen_lake import FrozenLake
from perstep.judges.feedback import add_feedback
from perstep.judges.measured.completions import completions
from perstep.judges.measured.consensus import consensus
from perstep.judges.measured.monte_carlo import monte_carlo, prover
from perstep.judges.rollouts import value
from perstep.rollout.branches import Branch

from games import Coins, ForkedCoins
from helpers import Repeater
from players import rollouts_in, roots


def valued(episodes, rollouts, count):
    judge = partial(value, rollouts=rollouts, value_rollouts=count)
    return add_feedback(episodes, judge, "value")[0]


def estimates(episode):
    return [on.feedback[-1] for on in (episode, *episode.steps)]


def test_values_are_the_exact_ones_of_a_random_player():
    rollouts = rollouts_in(ForkedCoins)
    with rollouts.snapshots():
        episodes = valued(roots(rollouts, 1, 2), rollouts, 200)
    for episode in episodes:
        exact = [0.15 + 0.25, 0.1 + 0.25, 0.05 + 0.5 * (episode.steps[1].reward > 0), 0]
        for estimate, truth in zip(estimates(episode), exact, strict=True):
            error = estimate.meta.get("standard_error", 0)
            assert error < 0.05
            assert (estimate.kind, estimate.score) == ("value", pytest.approx(truth, abs=3 * error))


def test_values_on_a_slippery_lake_average_over_its_slips():
    """The policy never varies, so only fresh chance can give values between 0 and 1."""
    make = partial(FrozenLake, size=3, holes=0, slippery=True)
    rollouts = rollouts_in(make, Repeater("down"), max_steps=5)
    lake = make()

    @cache
    def exact(tile, left):
        moves = lake.lake.P[tile][1] if left else ()
        return sum(p * (r if ended else exact(to, left - 1)) for p, to, r, ended in moves)

    def start_value(episode):
        lake.reset(seed=episode.seed, options={})
        exact.cache_clear()
        return exact(int(episode.steps[0].state), 5)

    with rollouts.snapshots():
        best = max(roots(rollouts, 12), key=start_value)
        [episode] = valued([best], rollouts, 150)
    assert 0.15 < start_value(episode) < 0.85
    truth = [exact(int(step.state), 5 - taken) for taken, step in enumerate(episode.steps)]
    assert [e.score for e in estimates(episode)] == pytest.approx([*truth, 0], abs=0.11)


def test_a_state_that_branches_share_is_valued_once_and_an_open_end_is_valued():
    rollouts = rollouts_in(Coins)
    [root] = roots(rollouts)
    branches = rollouts.branch([Branch(root, 2), Branch(root, 1, steps=1)], "b")
    root, late, paused = valued([root, *branches], rollouts, 2)
    assert rollouts.spent["episodes"] == 3 + 2 * (3 + 1)
    assert estimates(late) == estimates(root)
    assert [e.meta["rollouts"] for e in estimates(paused)] == [2, 2, 2]


def test_a_state_whose_rollouts_all_fail_gets_no_value():
    [root] = roots(rollouts_in(Coins))
    broken = rollouts_in(lambda: 1 / 0)
    [episode] = valued([root], broken, 2)
    assert [len(on.feedback) for on in (episode, *episode.steps)] == [0, 0, 0, 1]
    assert broken.spent["failed"] == 6


def labelled(judge, episodes, **given):
    found = add_feedback(episodes, partial(judge, **given), "label")[0]
    return [[signal(step, "label") for step in episode.steps] for episode in found]


def test_soft_labels_are_the_exact_chances_on_a_slippery_lake():
    make = partial(FrozenLake, size=3, holes=0, slippery=True)
    rollouts, lake = rollouts_in(make, Repeater("down"), max_steps=5), make()

    def exact(tile, left):
        moves = lake.lake.P[tile][1] if left else ()
        return sum(p * (r if ended else exact(to, left - 1)) for p, to, r, ended in moves)

    def chances(episode):
        lake.reset(seed=episode.seed, options={})
        later = enumerate(episode.steps[1:], 1)
        return [*(exact(int(step.state), 5 - taken) for taken, step in later), episode.outcome]

    with rollouts.snapshots():
        episode = max(roots(rollouts, 12), key=lambda e: sum(p * (1 - p) for p in chances(e)))
        given = {"rollouts": rollouts, "labelling": "soft", "value_rollouts": 150}
        [soft] = labelled(monte_carlo, [episode], **given)
    assert any(0.2 < chance < 0.8 for chance in chances(episode))
    assert [(label + 1) / 2 for label in soft] == pytest.approx(chances(episode), abs=0.11)


class Bridge:
    """Sixteen steps, and one wrong word is fatal, though it shows only at the end."""

    def reset(self, *, seed, options):
        self.word, self.said = (options["task"] or {"word": "go"})["word"], []
        return f"Say {self.word}.", {"choices": [self.word]}

    def step(self, action):
        self.said.append(action)
        ended = len(self.said) == 16
        return "On.", float(ended and {*self.said} == {self.word}), ended, False, {}


def fallen(at, **changes):
    [episode] = roots(rollouts_in(Bridge))
    episode.steps[at].action = "slip"
    return episode.model_copy(update={"outcome": 0.0, "success": False} | changes)


@pytest.mark.parametrize("at", [0, 6, 15])
def test_bisection_finds_what_every_step_would_in_a_few_probes(at):
    rollouts = rollouts_in(Bridge)
    given = {"rollouts": rollouts, "value_rollouts": 1}
    [found] = labelled(monte_carlo, [fallen(at)], labelling="first_error", **given)
    assert found == [1] * at + [-1] + [None] * (15 - at)
    assert rollouts.spent["episodes"] == 1 + 4
    assert labelled(monte_carlo, [fallen(at)], **given) == [[1] * at + [-1] * (16 - at)]


def test_bisection_of_a_success_an_open_episode_and_a_hopeless_task(caplog):
    rollouts = rollouts_in(Bridge)
    given = {"labelling": "first_error", "value_rollouts": 1}
    assert labelled(monte_carlo, roots(rollouts), rollouts=rollouts, **given) == [[1] * 16]
    assert rollouts.spent["episodes"] == 1
    paused = fallen(1, status="open", outcome=None, success=None)
    del paused.steps[3:]
    assert labelled(monte_carlo, [paused], rollouts=rollouts, **given) == [[1, -1, None]]
    clumsy = rollouts_in(Bridge, Repeater("slip"))
    assert labelled(monte_carlo, [fallen(3)], rollouts=clumsy, **given) == [[None] * 16]
    assert "no rollout from the start succeeded" in caplog.text


def test_an_environment_cannot_go_on_from_a_piece_of_an_action():
    episode = fallen(0)
    episode.steps[1].continues = True
    with pytest.raises(perstep.InputError, match="before it is split"):
        labelled(monte_carlo, [episode], rollouts=rollouts_in(Bridge))


class Scripted(perstep.Model):
    """A model whose reply is a function of the messages."""

    def __init__(self, say):
        self.say, self.asked = say, []

    async def generate(self, request):
        self.asked.append(request.messages)
        return perstep.Step(action=self.say(request.messages))


def test_progress_is_measured_under_the_prover_and_not_the_policy():
    """This prover calls each coin right, so a step can only lose what it would have earned."""
    rollouts, chat = rollouts_in(Coins), Scripted(lambda messages: messages[-1]["content"])
    episodes = roots(rollouts, 2, 4)
    found = labelled(prover, episodes, rollouts=rollouts, chat=chat, value_rollouts=1)
    for episode, progress in zip(episodes, found, strict=True):
        a, b, c = (step.reward == 0 for step in episode.steps)
        assert progress == pytest.approx([-0.1 * a, -1.1 * b, -(0.1 + (not b)) * c])
    assert len({tuple(row) for row in found}) > 2


def reasoning(*texts, **fields):
    steps = [{"action": text, "continues": i > 0} for i, text in enumerate(texts)]
    question = [{"role": "user", "content": "What is 2 * 3 + 4?"}]
    return perstep.Episode(**{"messages": question, "steps": steps, "reference": 10} | fields)


@pytest.mark.parametrize(("labelling", "last"), [("hard", -1), ("first_error", None)])
def test_completions_label_plain_reasoning(labelling, last, caplog):
    chat = Scripted(lambda m: "The answer is 11." if "is 7" in str(m) else "The answer is 10.")
    log = [
        reasoning("Multiply first.", "It is 7.", "The answer is 11."),
        reasoning("Multiply first.", "It is 6.", "The answer is 10.0"),
        reasoning("Multiply first.", reference=None),
    ]
    found = labelled(completions, log, chat=chat, labelling=labelling, value_rollouts=2)
    assert found == [[1, -1, last], [1, 1, 1], [None]]
    assert {"role": "assistant", "content": "Multiply first.\n\nIt is 7."} in (
        m[-2] for m in chat.asked if len(m) > 1
    )
    assert not any("10" in str(messages) for messages in chat.asked)
    assert "1 steps: their episodes have no reference answer" in caplog.text


def test_a_completer_that_fails_gives_no_label():
    def fail(messages):
        raise ModelError("down")

    log = [reasoning("Multiply.", "The answer is 10.")]
    assert labelled(completions, log, chat=Scripted(fail)) == [[None, 1]]


def test_consensus_keeps_episodes_whose_first_error_is_agreed():
    def episode(*pairs):
        given = [zip(("a", "b"), pair, strict=False) for pair in pairs]
        return perstep.Episode(
            steps=[{"feedback": [{"source": n, "score": s} for n, s in g]} for g in given]
        )

    log = [
        episode((1, 0.2), (-1, -0.5), (None, 1)),
        episode((1,), (1, 0)),
        episode((1, -1), (-1, -1)),
        episode((None, 1), (-1, -1)),
    ]
    found = labelled(consensus, log, sources=["a", "b"])
    assert found == [[1, -1, None], [1, 1], [None, None], [None, None]]
    with pytest.raises(perstep.InputError, match="unknown source of feedback 'c'"):
        labelled(consensus, log, sources=["a", "c"])


def test_a_log_is_labelled_by_replaying_its_rows_with_another_models_ids(
    cli, model_folder, tmp_path
):
    (tmp_path / "rows.jsonl").write_text('{"word": "up"}\n{"word": "on"}\n')
    sources = f"--env {__file__}:Bridge --model {model_folder} --set env.data=rows.jsonl"
    assert cli(f"run {sources} --tasks 2 --out played.jsonl")[0] == 0
    log = perstep.read("played.jsonl")
    for episode in log:
        episode.outcome, episode.success, episode.steps[9].action = 0.0, False, "slip"
        for step in episode.steps:
            step.tokens.context = [10**6]
    perstep.write(log, "played.jsonl")
    sets = "--set labelling=first_error --set value_rollouts=1"
    status, out, errors = cli(f"blame played.jsonl --judge monte_carlo {sources} {sets} --json")
    assert status == 0, errors
    assert [failure["step"] for failure in json.loads(out)["failures"]] == [9, 9]


def test_a_log_that_was_played_with_other_settings_is_pointed_out(caplog):
    rollouts = rollouts_in(Coins)
    [episode] = roots(rollouts)
    list(monte_carlo([episode], rollouts, value_rollouts=1))
    assert "was played with" not in caplog.text
    episode.env, episode.meta["settings"] = {"name": "test", "pay": 2}, {"max_steps": 9}
    list(monte_carlo([episode], rollouts, value_rollouts=1))
    assert "was played with env.pay=2, max_steps=9" in caplog.text
