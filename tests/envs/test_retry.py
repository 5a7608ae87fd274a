import json
import re

import pytest

import perstep
from perstep.envs import checks, leaks
from perstep.methods.murphy import after_failures
from perstep.rollout.branches import Branch
from perstep.rollout.play import OMITTED
from perstep.trainer.run_folder import RunFolder

from acting import Helper, Script, one, played, prepared, seen
from helpers import ROOT, advantages, near, shared

SUM = {"question": "What is six times seven?", "answer": 42}
UNARY = "That is not right. Try again."


def retry(**settings):
    return {"name": "retry"} | settings


def graded(reply):
    return float(reply)


@pytest.fixture
def writer(monkeypatch):
    helper = Helper(lambda *_: "Look again.")
    monkeypatch.setattr("perstep.envs.retry.open_model", lambda _: helper)
    return helper


@pytest.mark.parametrize(
    ("lines", "shown", "outcome"),
    [(["42"], [""], 1), (["41", "It is 42.0"], [UNARY, ""], 1), (["1"], [UNARY, UNARY, ""], 0)],
)
def test_it_ends_at_the_right_answer_or_the_last_attempt(lines, shown, outcome):
    episode = one(retry(), SUM, *lines)
    assert (seen(episode), episode.score, episode.status) == (shown, outcome, "done")
    assert episode.reference == "42"


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("paris.", "Paris", True),
        ("Lyon, I thought.\n**Answer:** Paris", "Paris", True),
        ("The answer is (B).", "B", True),
        ("<think>Lyon?</think> \\boxed{New York}", "new york", True),
        ("So she has $1,200.", "Twelve hundreds.\n#### 1200", True),
        ("The answer is Room 12", "Room 12", True),
        ("Paris or Lyon", "Paris", False),
        ("41 or 42", "42", False),
        ("-42", "42", False),
        ("420", "42", False),
        ("", "?", False),
    ],
)
def test_exact(reply, answer, right):
    assert checks.exact(reply, answer)["score"] is right


@pytest.mark.parametrize(
    ("feedback", "shown"),
    [
        ("unary", [UNARY, UNARY]),
        ("checker", ["Too low.\n\nTry again."] * 2),
        ("hint", ["Add sevens.\n\nTry again.", UNARY]),
        ("checker,hint", ["Too low.\n\nAdd sevens.\n\nTry again.", "Too low.\n\nTry again."]),
    ],
)
def test_kinds_of_feedback(feedback, shown):
    env = retry(check=lambda: (0, "Too low."), feedback=feedback)
    assert seen(one(env, SUM | {"hints": ["Add sevens."]}, "1")) == [*shown, ""]


@pytest.mark.parametrize("informed", [True, False])
def test_a_model_writes_feedback_with_or_without_the_answer(writer, informed):
    episode = one(retry(feedback_model="m", informed=informed, attempts=2), SUM, "It is 35.")
    [prompt] = writer.prompts
    assert seen(episode) == ["Look again.\n\nTry again.", ""]
    assert (SUM["question"] in prompt, "It is 35." in prompt, "42" in prompt) == (1, 1, informed)


@pytest.mark.parametrize(
    ("text", "secret", "shown"),
    [
        ("It is 42, not 420 or 4.2 or 142.", "42", "It is [hidden], not 420 or 4.2 or 142."),
        ("$1,200.00 in all", "1200", "$[hidden] in all"),
        ("x = -7", "-7", "x = -[hidden]"),
        (r"\frac{1}{2}, 2/4 or .5", "0.5", "[hidden], [hidden] or [hidden]"),
        ("NEW  york, not New Yorkshire", "New York", "[hidden], not New Yorkshire"),
        ("a better one is A", "A", "a better one is [hidden]"),
        ("try x^2 + 1", "$x^2+1$", "try [hidden]"),
        ("首都是北京。", "北京", "首都是[hidden]。"),
        ("So: b c d e f g h i j, see?", "a b c d e f g h i j k", "So: [hidden], see?"),
        ("only b c d e", "a b c d e f g h i j k", "only b c d e"),
        ("9" * 5000 + " 1/0", "9", "9" * 5000 + " 1/0"),
    ],
    ids=lambda value: value[:20],
)
def test_masking(text, secret, shown):
    assert leaks.masked(text, [secret]) == shown


@pytest.mark.parametrize(
    ("text", "reply", "shown", "leaked"),
    [
        ("Expected 42.", "35", "Expected [hidden].\n\nTry again.", 1),
        ("Too low.", "35", "Too low.\n\nTry again.", 0),
        ("You said 41, 42, 43.", "41, 42, 43", UNARY, 1),  # a mask would point at it
    ],
)
def test_a_leak_is_hidden_and_counted(text, reply, shown, leaked, caplog):
    row = SUM | {"answer": "Six sevens.\n#### 42"}
    step = one(retry(check=lambda: (0, text)), row, reply).steps[0]
    assert (step.observation[0]["content"], step.meta["leaked"]) == (shown, leaked)
    assert (step.feedback[0].text, "gave the answer away" in caplog.text) == (text, bool(leaked))


def test_feedback_that_would_pass_as_an_attempt_is_replaced(writer):
    writer.answer = lambda *_: "Think of forty-two."
    env = retry(check=lambda reply: "forty-two" in reply, feedback_model="m")
    episode = one(env, SUM, "35")
    assert (seen(episode)[0], episode.steps[0].meta["leaked"]) == (UNARY, 1)


def test_no_gsm8k_solution_given_as_feedback_shows_its_answer():
    lines = shared("tasks/gsm8k/test.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[:60]]
    env = retry(check=lambda answer: (0, answer.replace(" ", " um ")), attempts=2)
    shown = [seen(episode)[0] for episode in played(env, rows, Script("No idea."))]
    for row, text in zip(rows, shown, strict=True):
        final = float(row["answer"].rpartition(" ")[2].replace(",", ""))
        assert final not in map(float, re.findall(r"\d*\.?\d+", text.replace(",", "")))
    assert sum(leaks.MASK in text for text in shown) > 40  # the rest were kept back whole


@pytest.mark.parametrize("check", [lambda: 1 / 0, lambda: None, lambda: float("nan"), lambda: "no"])
def test_a_broken_check_fails_the_episode(check):
    episode = one(retry(check=check), SUM, "42")
    assert (episode.status, episode.outcome) == ("failed", None)


def test_a_silent_feedback_model_fails_the_episode(writer):
    writer.answer = lambda *_: "<think>hm"
    assert one(retry(feedback_model="m"), SUM, "1").status == "failed"


def test_feedback_is_drawn_anew_for_each_sample_and_branch(writer):
    writer.answer = lambda _, options: f"Draw x{options['seed']}x"
    rollouts, tasks = prepared(retry(feedback_model="m"), [SUM], Script("1"))
    with rollouts.snapshots():
        roots = rollouts.collect(tasks, 2, "a")
        [branch] = rollouts.branch([Branch(roots[0], 1)], "b")
    assert len({seen(episode)[1] for episode in (*roots, branch)}) == 3
    assert (len(branch.steps), seen(rollouts.collect(tasks, 1, "c")[0])) == (3, seen(roots[0]))


class Guess:
    open = 0

    def __init__(self, top: int = 5, ends: bool = True):
        self.top, self.ends = top, ends

    def reset(self, *, seed, options):
        Guess.open += 1
        return f"Guess, up to {self.top}.", {"system": "Be brief.", "reference": self.top}

    async def step(self, action):
        return "Higher.", float(action == str(self.top)), self.ends, False, {}

    def close(self):
        Guess.open -= 1


def test_any_single_turn_environment_can_be_retried():
    episode = one(retry(inner={"name": Guess, "top": "7"}), None, "1", "7")
    assert [m["content"] for m in episode.messages] == ["Be brief.", "Guess, up to 7."]
    assert (seen(episode), episode.score, Guess.open) == (["Higher.\n\nTry again.", ""], 1, 0)
    assert "after one step" in one(retry(inner={"name": Guess, "ends": False}), None, "1").reason


@pytest.mark.parametrize("how", ["inner", "check"])
def test_math(how):
    row = {"problem": "Halve 1.", "answer": "\\frac{1}{2}"}
    episode = one(retry(**{how: "math"}), row, "\\boxed{2}", "\\boxed{0.5}")
    assert ([step.meta["answer"] for step in episode.steps], episode.outcome) == (["2", "0.5"], 1)


def test_code_shows_the_public_test_and_not_the_hidden_one():
    row = {"prompt": "Write double.", "tests": ["assert double(0) == 0", "assert double(31) == 62"]}
    lines = (f"```python\ndef double(n):\n    return {body}\n```" for body in ("1", "n", "2 * n"))
    episode = one(retry(inner={"name": "code", "sandbox": "none"}), row, *lines)
    assert ([step.meta["turn_score"] for step in episode.steps], episode.score) == ([0, 0.5, 1], 1)
    assert "double(0)" in seen(episode)[0]
    assert "31" not in "".join(seen(episode))


@pytest.mark.slow
def test_reasoning_gym():
    pytest.importorskip("reasoning_gym")
    env = retry(inner={"name": "reasoning-gym", "id": "chain_sum"})
    right = one(env, None, "no").reference["answer"]
    episode = one(env, None, "no", f"<answer>{right}</answer>")
    assert (seen(episode), episode.outcome) == ([UNARY, ""], 1)


def test_ufo_reads_the_attempts_and_the_answers_however_they_are_worded():
    scripts = ["42"], ["1", "42"], ["1", "It is 1.", "42"], ["1", "2", "3"]
    log = [one(retry(), SUM, *lines) for lines in scripts]
    for step in (step for episode in log for step in episode.steps):
        step.meta["value"] = 0
    worth = [1, 0.5, 0.25 - 0.5 / 3, 0]
    expected = [[w] * len(s) for w, s in zip(worth, scripts, strict=True)]
    assert advantages(log, "ufo", whiten=False) == near(expected)


def test_near_misses_earn_less_than_a_success_and_best_turn_reads_the_best():
    log = [one(retry(check=graded), SUM, *s) for s in (["1"], ["0.9", "0.9", "0.2"])]
    assert [episode.score for episode in log] == [1, 0.2]
    assert advantages(log, "best-turn", use_std=False) == near([[0.05], [-0.05] * 3])


def test_murphy_retries_the_best_failure_and_credits_the_best_below():
    firsts = iter(["0.1", "0.6", "0.3"])
    policy = Script(lambda _: next(firsts), "0.2")
    rollouts, tasks = prepared(retry(check=graded, attempts=2), [SUM], policy, concurrency=1)
    with rollouts.snapshots():
        tree = after_failures(rollouts.collect(tasks, 3, "a"), rollouts, width=1, branches=2)
    assert [episode.steps[0].text for episode in tree[3:]] == ["0.6", "0.6"]
    spread = (0.26 / 3 / 2) ** 0.5  # of the best at or below each: 0.2, 0.6 and 0.3
    expected = [(best - 1.1 / 3) / spread for best in (0.2, 0.6, 0.3)]
    assert [row[0] for row in advantages(tree, "murphy")[:3]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("env", "row", "cause"),
    [
        (retry(), None, "needs tasks with prompt and answer"),
        (retry(), {"question": "?"}, "task 1: answer"),
        (retry(check="maths"), SUM, "Did you mean 'math'"),
        (retry(check=lambda guess: 1), SUM, "takes 'guess'"),
        (retry(check="exact", inner="math"), SUM, "not both"),
        (retry(inner={"name": "math", "pyton": True}), SUM, "Did you mean 'env.inner.python'"),
        (retry(inner="math"), {"question": "?"}, "task 1: answer"),
        (retry(feedback="model"), SUM, "go together"),
        (retry(feedback="hint"), SUM, "needs tasks with hints"),
        (retry(feedback="hint"), SUM | {"hints": [1]}, "hints must be text"),
        (retry(feedback="hints"), SUM, "'unary', 'checker', 'hint' or 'model'"),
    ],
)
def test_bad_input_is_named_before_any_episode(env, row, cause):
    with pytest.raises(perstep.InputError, match=cause):
        prepared(env, [row] if row else [], None)


def test_it_trains_with_a_local_feedback_model(model_folder, tmp_path):
    env = retry(check=f"{ROOT}/examples/sentences.py:check", attempts=2)
    env |= {"data": f"{ROOT}/examples/sentences.jsonl", "feedback_model": model_folder}
    small = {"tasks": 1, "samples": 2, "max_tokens": 4, "eval_episodes": 1, "branches": 1}
    perstep.train(
        env=env, model=model_folder, method="murphy", out=tmp_path / "a", updates=1, **small
    )
    [row] = RunFolder(tmp_path / "a").rows()
    assert (row["branches"], row["failed"]) == (2, 0)


def test_a_tables_cell_may_spell_the_hints():
    row = {"prompt": "p", "answer": "7", "hints": '["Odd.", "Prime."]'}
    episode = one({"name": "retry", "feedback": "hint"}, row, "2")
    assert [text.split()[0] for text in seen(episode)[:2]] == ["Odd.", "Prime."]


def test_a_line_of_text_is_a_prompt_and_a_check_gets_no_thinking():
    env = {"name": "retry", "check": lambda prompt, reply: reply == prompt}
    assert one(env, "Say this.", "<think>Easy.</think> Say this.").outcome == 1


def test_a_missing_column_is_named_with_the_way_to_map_it():
    with pytest.raises(perstep.InputError, match=r'columns Q, answer\..*\{prompt="NAME"\}'):
        one({"name": "retry"}, {"Q": "q", "answer": "a"}, "a")


def test_a_check_may_give_criteria_and_the_unmet_ones_are_told():
    def check(reply):
        return {"criteria": {"short": len(reply) < 4, "lower case": reply.islower(), "any": True}}

    episode = one(retry(check=check), SUM, "LONG", "long", "ok")
    told = ["Not met: short; lower case\n\nTry again.", "Not met: short\n\nTry again.", ""]
    assert (seen(episode), episode.success) == (told, True)
    assert [step.meta["turn_score"] for step in episode.steps] == near([1 / 3, 2 / 3, 1])
    assert episode.steps[1].meta["criteria"] == {"short": False, "lower case": True, "any": True}


@pytest.mark.parametrize(
    ("feedback", "shown"),
    [("checker", UNARY), ("hint", "It is not 42.\n\nTry again.")],
)
@pytest.mark.parametrize(("last", "outcome"), [("42", 1), ("41", 0)])
def test_a_right_answer_that_is_disputed_must_be_kept(feedback, shown, last, outcome):
    env = retry(check=lambda reply: (reply == "42", "Checked."), feedback=feedback, dispute=True)
    episode = one(env | {"attempts": 2}, SUM | {"hints": ["It is not 42."]}, "42", last)
    assert (seen(episode), episode.outcome) == ([shown, ""], outcome)


def test_the_model_argues_only_against_a_right_answer(writer):
    one(retry(feedback_model="m", dispute=True), SUM, "42", "41", "42")
    assert ["plausible other answer" in prompt for prompt in writer.prompts] == [True, False]


def test_a_policy_may_be_shown_the_feedback_without_its_own_attempts():
    policy = Script("40", "41", "42")
    [episode] = played(retry(), [SUM], policy, history="user")
    shown = [message["content"] for message in json.loads(policy.shown[-1])[0]]
    assert shown == [SUM["question"], OMITTED, UNARY, OMITTED, UNARY]
    assert [message["content"] for message in episode.steps[-1].context] == shown
    assert [step.text for step in episode.steps] == ["40", "41", "42"]
