"""Known pitfalls of rewards and checkers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from perstep.envs import answers
from perstep.envs.answers import same_answer
from perstep.envs.math import Math
from perstep.envs.workers import CheckerError, CheckerTimeoutError, Workers
from perstep.rollout.statistics import counts

from helpers import advantages, play
from sandboxes import played

CHECKER = """
import os, pathlib, time

def check(kind, folder=""):
    print("noise")
    if kind == "hang":
        sum(range(10**11))  # in C, where no alarm or exception reaches
    if kind == "raise":
        raise KeyError("k")
    if kind == "die":
        os._exit(7)
    if kind == "meet":  # returns only if two workers run at once
        pathlib.Path(folder, str(os.getpid())).touch()
        while len(os.listdir(folder)) < 2:
            time.sleep(0.05)
    return 1
"""


@pytest.fixture
def workers(tmp_path, monkeypatch):
    (tmp_path / "my_checker.py").write_text(CHECKER)
    monkeypatch.syspath_prepend(tmp_path)
    pool = Workers("my_checker:check", seconds=1, size=2)
    yield pool
    pool.close()


def fourth_ends_with(ending):
    class Env:
        def reset(self, *, seed, options):
            self.sample, self.turn = options["sample"], 0
            return "go", {}

        def step(self, action):
            self.turn += 1
            if self.turn == 1:
                return "again", 0, False, False, {}
            return ending() if self.sample == 3 else ("done", 1, True, False, {})

    return play(Env, samples=4)


def test_a_broken_environment_is_no_wrong_answer():
    """Pitfall: scored as 0, the failure gives each of the others +0.25."""

    def disconnect():
        raise ConnectionError("reset by peer")

    episodes = fourth_ends_with(disconnect)
    assert [episode.status for episode in episodes] == ["done", "done", "done", "failed"]
    assert advantages(episodes, "grpo") == [[0, 0], [0, 0], [0, 0], [None, None]]
    assert counts(episodes)["failed"] == 1


def test_a_bad_action_is_a_wrong_answer():
    episodes = fourth_ends_with(lambda: ("Error: no such move", 0, True, False, {}))
    assert [row[0] for row in advantages(episodes, "dr-grpo")] == [0.25, 0.25, 0.25, -0.75]


@pytest.mark.parametrize("reply", [r"\boxed{4}", r"\boxed{\frac{8}{2}}"])
def test_the_checker_works_from_a_thread(reply):
    """Pitfall: an alarm cannot be set there, and the swallowed error scores 0."""
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(same_answer, reply, "4").result() is True


def test_a_hung_checker_is_stopped_and_replaced(workers, tmp_path):
    """Pitfall: the time limit returns, but the worker stays stuck."""
    (folder := tmp_path / "met").mkdir()
    with ThreadPoolExecutor(8) as pool:
        hung, *others = (pool.submit(workers, kind) for kind in ["hang", *["fine"] * 7])
        assert [call.result() for call in others] == [1] * 7
        assert isinstance(hung.exception(), CheckerTimeoutError)
        assert list(pool.map(workers, ["meet"] * 2, [str(folder)] * 2)) == [1, 1]


@pytest.mark.parametrize(("kind", "cause"), [("raise", "KeyError"), ("die", "status 7")])
def test_a_broken_checker_gives_no_verdict(workers, kind, cause):
    with pytest.raises(CheckerError, match=cause):
        workers(kind)
    assert workers("fine") == 1


def test_an_answer_that_hangs_the_checker_is_marked_and_not_scored(monkeypatch):
    quick = Workers("perstep.envs.equivalence:equivalent", seconds=0.5, size=1)
    monkeypatch.setattr(answers, "checker", lambda: quick)
    [episode] = played(Math, {"question": "q", "answer": "3"}, r"\boxed{9^{9^{9}}}")
    quick.close()
    assert (episode.status, episode.outcome) == ("failed", None)
    assert "timed out" in episode.reason


@pytest.mark.parametrize("dress", ["{}", "The answer is {}.", r"\boxed{{{}}}"])
@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("1/2^{80}", "1/2^{81}", False),
        (r"\frac{x}{2^{80}}", r"\frac{x}{2^{81}}", False),
        ("0.0000001", "1/10^8", False),
        (r"\pm 7", "7", False),
        ("3, 5, and 9", "2, 4, and 9", False),
        ("3, 5, and 9", "9", False),
        ("x+y+1=0", "2x-y+5=0", False),
        ("0.5", r"\frac{1}{2}", True),
        ("3, 5, and 9", "9, 3, 5", True),
    ],
)
def test_the_checker_accepts_no_wrong_answer(a, b, same, dress):
    """Pitfall: an absolute tolerance, or a shared last number, decides."""
    assert (same_answer(dress.format(a), b), same_answer(dress.format(b), a)) == (same, same)


def test_the_workers_are_let_go_before_python_ends():
    code = "from perstep.envs.workers import Workers; kept = Workers('math:sqrt', 1)"
    ended = subprocess.run([sys.executable, "-Wd", "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
