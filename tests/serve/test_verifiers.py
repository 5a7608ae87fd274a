"""Environments of the real `verifiers` package, in both of its APIs. No model is hosted."""

import os
import time
import venv
from pathlib import Path

import psutil
import pytest
from moved_verifiers import compare

import perstep
from perstep.core.errors import InputError
from perstep.serve import interpreter
from perstep.serve.harnesses.verifiers import Verifiers

from helpers import ROOT
from servers import FakeServer

V1 = Path(os.environ.get("PERSTEP_TEST_VERIFIERS", ROOT / ".venv" / "verifiers"))
V0 = Path(os.environ.get("PERSTEP_TEST_VERIFIERS_V0", ROOT / ".venv" / "verifiers-v0"))
PYTHONS = {"capitals": V1, "capitals_v0": V0}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (V1.exists() and V0.exists()),
        reason="run `make .venv/verifiers/.installed .venv/verifiers-v0/.installed`",
    ),
]


@pytest.fixture(autouse=True, scope="module")
def atlas_pid(tmp_path_factory):
    """Make our environments importable. Return the file in which a tool server names itself."""
    path = tmp_path_factory.mktemp("verifiers") / "pid"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("for_verifiers")), os.pathsep)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("ATLAS_PID", str(path))
        yield path


def make(id, args=None, **settings):
    return Verifiers(id, args, interpreter.executable(PYTHONS[id]), **settings)


def check(id, args=None, **settings):
    """Check an environment as a run does before it plays."""
    env = make(id, args, **settings)
    env.preflight(env.task_splits()[0])


def play(id, args, replies, **settings):
    """Play the task whose answer is Lima."""
    env = {"name": "verifiers", "id": id, "args": args, "python": PYTHONS[id], "limit": 1}
    with FakeServer(replies) as server:
        [episode] = perstep.run(env=env, model=server.url, tasks=1, **settings)
    return episode


def parts(episode):
    return {part.source: (part.score, part.meta["weight"]) for part in episode.reward_parts}


@pytest.mark.parametrize(
    ("id", "args", "has_tools"),
    [
        ("capitals", {}, False),
        ("capitals", {"taskset": {"has_atlas": True}}, True),
        ("capitals_v0", {"kind": "tools"}, True),
    ],
)
def test_scores_are_those_of_vf_eval(id, args, has_tools):
    result = compare(id, PYTHONS[id], args, 2 if id == "capitals" else 4)
    assert result["same_transcripts"]
    assert result["largest_difference"] == 0
    assert result["distinct_scores"] > 1
    assert (result["steps"] > result["transcripts"]) == has_tools


@pytest.mark.parametrize(
    ("id", "args", "reply", "cause"),
    [
        ("capitals", {"taskset": {"task": {"fault": "raise"}}}, "Lima", "the marker is away"),
        (
            "capitals",
            {"taskset": {"task": {"fault": "hang"}}, "agent": {"timeout": {"scoring": 0.1}}},
            "Lima",
            "gave no score: scoring_timeout",
        ),
        ("capitals_v0", {"extra": "broken"}, "Lima", "broken raised: the marker is away"),
        ("capitals_v0", {"kind": "quiz"}, "crash", "InfraError: the quiz is down"),
    ],
)
def test_an_error_is_no_score(id, args, reply, cause):
    with pytest.raises(Exception, match=f"none of 1 episodes.*{cause}"):
        play(id, args, [reply])


def test_a_metric_that_raises_is_unknown_and_the_reward_stands():
    episode = play("capitals_v0", {"extra": "broken", "weight": 0}, ["Lima"])
    assert (episode.outcome, parts(episode)["broken"]) == (1, (None, 0))


def test_a_group_reward_sees_the_whole_group_of_its_task():
    env = {"name": "verifiers", "id": "capitals_v0", "python": V0, "split": "eval", "limit": 2}
    env |= {"args": {"extra": "shortest", "weight": 2}, "success": "shortest"}
    lengths = {"Chad": [2, 1, 3], "Laos": [5, 6, 4]}

    def reply(request):
        return "x" * lengths[request["messages"][-1]["content"].split('"')[1]].pop()

    with FakeServer(reply) as server:
        episodes = perstep.run(env=env, model=server.url, tasks=2, samples=3)
    by_length = sorted(episodes, key=lambda episode: len(episode.steps[0].text))
    assert [episode.outcome for episode in by_length] == [2, 0, 0, 2, 0, 0]
    assert [episode.success for episode in by_length] == [True, False, False] * 2
    assert parts(by_length[0])["shortest"] == (1, 2)


def test_a_sum_of_rewards_says_nothing_of_success():
    episode = play("capitals_v0", {"extra": "alike", "weight": 3}, ["Lim"])
    assert episode.outcome > 1
    assert episode.success is None


def test_an_empty_reply_is_scored():
    assert play("capitals_v0", {}, [{"content": ""}]).outcome == 0


def test_a_steps_own_reward_is_feedback_on_that_step_alone():
    episode = play("capitals_v0", {"kind": "quiz"}, ["Cusco", "Lima", "Lim"])
    said = [[(f.source, f.score) for f in step.feedback] for step in episode.steps]
    assert said == [[], [("step_reward", 1)], []]
    assert episode.score == pytest.approx(0.25 * 6 / 7)


def test_a_rollout_at_our_limit_is_scored_as_far_as_it_got():
    episode = play("capitals_v0", {"kind": "quiz"}, ["Cusco", "Lima"], max_steps=2)
    assert (episode.status, episode.outcome) == ("truncated", 1)
    assert parts(episode)["num_turns"] == (2, 0)


def test_training_and_evaluation_sets_are_the_environments():
    def answers(env):
        return [[row["answer"][:2] for row in rows] for rows in env.task_splits()]

    other = {"eval_taskset": {"split": "test"}}
    assert answers(make("capitals")) == [["Li", "Vi", "N'"], []]
    assert answers(make("capitals", **other)) == [["Li", "Vi", "N'"], ["Su", "Ba"]]
    assert answers(make("capitals", split="eval", limit=1, **other)) == [["Su"], []]
    assert answers(make("capitals", eval_taskset={})) == [["Li", "Vi", "N'"], []]
    assert answers(make("capitals_v0", limit=2)) == [["Li"], ["N'", "Vi"]]
    with pytest.raises(InputError, match="no evaluation set"):
        make("capitals", split="eval").task_splits()


JUDGED = {"taskset": {"task": {"judges": [{"id": "reference"}]}}}


@pytest.mark.parametrize(
    ("id", "args", "cause"),
    [
        ("capitals", {"agent": {"harness": {"id": "bash"}}}, "runs programs.*agent.runtime.type"),
        ("capitals", JUDGED, "pinference.* may be billed"),
        ("capitals", {"id": "user-sim"}, "one seat of capitals, which has assistant, user"),
        ("capitals", {"agent": {"model": "other"}}, "one seat"),
        ("capitals", {"taskset": {"atlas": True}}, "taskset.atlas: Extra inputs"),
        ("capitals_v0", {"judge": "judge.invalid"}, "judge.invalid.* may be billed"),
    ],
)
def test_what_would_be_unsafe_billed_or_wrong_is_refused_before_it_plays(id, args, cause):
    with pytest.raises(Exception, match=cause):
        check(id, args)


def test_what_the_user_has_chosen_is_not_refused():
    check("capitals", JUDGED, allow_hosted=True)
    check("capitals", {"agent": {"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}})
    user = {"model": "m", "client": {"type": "eval", "base_url": "https://user.invalid/v1"}}
    check("capitals", {"id": "user-sim", "user": user})
    check("capitals_v0")  # whatever clients another environment made


@pytest.mark.parametrize(
    ("id", "cause"), [("capitals_v0", "verifiers>=0.1.11,<0.4"), ("absent", "absent.*installed")]
)
def test_an_environment_that_this_python_cannot_run_says_what_to_install(id, cause):
    env = {"name": "verifiers", "id": id, "python": V1}
    with FakeServer() as server, pytest.raises(InputError, match=cause):
        perstep.run(env=env, model=server.url)


def test_a_python_without_verifiers_says_so(tmp_path):
    venv.create(tmp_path)
    with pytest.raises(InputError, match=r"not installed\. Set env\.python"):
        Verifiers("capitals", python=tmp_path).task_splits()


def test_a_taskset_at_our_limit_is_scored_as_far_as_it_got_and_its_tools_end(atlas_pid):
    call = {"name": "atlas_capital", "arguments": '{"country": "Peru"}'}
    reply = {"content": "Lima", "tool_calls": [{"id": "a", "type": "function", "function": call}]}
    atlas_pid.unlink(missing_ok=True)
    args = {"taskset": {"has_atlas": True}, "agent": {"runtime": {"type": "subprocess"}}}
    episode = play("capitals", args, [reply], max_steps=1)
    assert (episode.status, episode.outcome) == ("truncated", 1)
    assert episode.reference == {"answer": "Lima"}
    assert parts(episode) == {"exact": (1, 0.75), "alike": (1, 0.25), "turns": (1, 0)}
    assert [tool["function"]["name"] for tool in episode.tools] == ["atlas_capital"]  # no shell

    server = psutil.Process(int(atlas_pid.read_text()))
    interpreter._shared.pop(interpreter.executable(V1))._process.stdin.close()  # as our exit does
    for _ in range(600):
        if not is_alive(server):
            break
        time.sleep(0.1)
    assert not is_alive(server)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
