from functools import partial

import pytest

from perstep.core.errors import InputError
from perstep.envs.answers import final_answer, same_answer
from perstep.envs.math import Math, MathTask
from perstep.rollout.data import read_rows

from helpers import shared
from sandboxes import called, needs_bubblewrap, played, started

EGGS = {"question": "How many eggs are 100 dozen?", "answer": "100 * 12 = 1200\n#### 1,200"}


def rows(path):
    return [row.data for row in read_rows(shared(f"tasks/{path}"))]


def test_the_checker_agrees_with_the_labels_of_gsm8k():
    agreed = [
        same_answer(model["solution"], row["ground_truth"]) == model["is_correct"]
        for row in rows("gsm8k/example_model_solutions.jsonl")
        for model in row.values()
        if isinstance(model, dict)
    ]
    assert (sum(agreed), len(agreed)) == (2400, 2400)


def test_the_solutions_of_math_500_give_their_own_answers():
    problems = rows("math-500/test.jsonl")
    tasks = MathTask.all(problems)
    assert (
        sum(map(same_answer, [row["solution"] for row in problems], [t.answer for t in tasks]))
        == 500
    )


def test_every_answer_of_gsm8k_is_a_whole_number():
    tasks = MathTask.all(rows("gsm8k/test.jsonl"))
    assert all(task.answer.replace(",", "").lstrip("-").isdigit() for task in tasks)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{1}, or rather \boxed{\frac{2}{3}} of 9", r"\frac{2}{3}"),
        (r"\boxed{\{1\}}", r"\{1\}"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("#### 1. Setup\nSo there are 5.", "5"),
        ("3 + 4 = 7\nA: 7", "7"),
        ("**Answer:** 1,200 eggs in 3 boxes", "1,200"),
        ("<answer>Paris</answer> 3", "Paris"),
        (r"The answer is $\$18.90$.", r"\$18.90"),
        ("She has 3 and makes $18 a day.", "$18"),
        ("The roots are 3, 5, and 9.", "3, 5, and 9"),
        ("So \\[\n x = 5 \n\\]", "x = 5"),
        (r"<think>\boxed{3}</think>It is 4", "4"),
        (r"<think>\boxed{3}", None),
        (r"3, so \boxed{4", ""),
        ("", None),
    ],
)
def test_the_final_answer(reply, answer):
    assert final_answer(reply) == answer


@pytest.mark.parametrize(
    ("reply", "gold", "same"),
    [
        ("18.00", "18", True),
        ("The answer is Paris.", r"\text{paris}", True),
        ("0.333333", "1/3", True),
        ("0.33", "1/3", False),
        ("1e-3", "0.001", True),
        ("sqrt(8)", r"2\sqrt2", True),
        ("7 or -7", r"\pm 7", True),
        ("9 * 2 = 18", "18", True),
        (r"\boxed{5 \text{ cm}}", "5", True),
        (r"\boxed{50\%}", "50", True),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
        (r"\boxed{\sqrt{2}+\sqrt{3}}", r"\sqrt{5+2\sqrt6}", True),
        ("2x+2y+2=0", "x+y+1=0", True),
        (r"\boxed{(1,2)}", "(2,1)", False),
        ("The answer is 3 or 4", "3", False),
        ("The answer is 3 or 4", "4", False),
        (r"\boxed{1/0}", "3", False),
        (r"\boxed{}", "", False),
        pytest.param("9" * 5000, "9", False, id="long"),
        pytest.param("\\[ $" * 5000, "9", False, id="unclosed"),
    ],
)
def test_answers_are_compared_by_value(reply, gold, same):
    assert same_answer(reply, gold) is same


@pytest.mark.parametrize(("reply", "outcome"), [(r"\boxed{1200}", 1), ("1300", 0), ("", 0)])
def test_one_reply_is_one_episode(reply, outcome):
    [episode] = played(Math, EGGS, reply)
    assert (episode.outcome, episode.score, episode.reference) == (outcome, outcome, "1,200")
    assert "200" not in str([episode.messages, episode.steps[0].observation])
    assert episode.steps[0].feedback[0].text


@needs_bubblewrap
def test_python_runs_until_the_model_answers():
    code = "```python\nprint(100 * 12)\n```"
    replies = ["```python\n1 / 0\n```", code, code + r" So \boxed{1200}"]
    [episode] = played(partial(Math, python=True), EGGS, *replies)
    error, result, _ = (step.observation[0]["content"] for step in episode.steps)
    assert "ZeroDivisionError" in error
    assert (result, episode.outcome) == ("1200", 1)


@needs_bubblewrap
def test_python_as_a_tool():
    env = Math(tool=True)
    _, info = env.reset(seed=0, options={"task": EGGS})
    assert info["tools"][0]["function"]["name"] == "python"
    seen, _, ended, *_ = env.fork().step(called(("python", {"code": "print(7)"}), ("other", {})))
    assert ([text[:6] for text in seen], ended) == (["7", "Error:"], False)


def test_without_python_no_code_runs_and_no_sandbox_is_needed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    Math().preflight([EGGS])
    assert started(Math(), EGGS).step("```python\nprint(100 * 12)\n```")[2]
    with pytest.raises(InputError, match="needs a sandbox"):
        Math(python=True).preflight([EGGS])


@pytest.mark.parametrize("answer", ["", "We add them up and so on. " * 10])
def test_a_task_without_a_final_answer_is_refused(answer):
    with pytest.raises(InputError, match="task 1: answer: found no final answer"):
        Math().preflight([{"problem": "p", "answer": answer}])


def test_a_row_of_verl_is_a_task():
    row = {"prompt": [{"role": "user", "content": "2+2?"}], "reward_model": {"ground_truth": 4}}
    task = MathTask.of(row)
    assert (task.question, task.answer) == ("2+2?", "4")
