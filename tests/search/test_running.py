"""Searches from the command line and from Python, with a tiny model and with servers."""

import json

import pytest

import perstep
from perstep.core.errors import InputError
from perstep.engine.packing import ScoreRequest
from perstep.engine.tree import Tree
from perstep.evaluate.success import results
from perstep.models.base import Request
from perstep.models.concurrent import wait_for
from perstep.models.local import LocalModel

from games import ForkedCoins
from manual import shown
from servers import FakeServer, quick  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick")

JUDGE = (
    "def lefts(log):\n    return [(s, float(s.text == 'left')) for e in log for s in e.own_steps]"
)


def lefts(episodes):
    return [(step, float(step.text == "left")) for e in episodes for step in e.own_steps]


def lengths(episodes):
    return [(step, len(step.text)) for episode in episodes for step in episode.own_steps]


def likely(episodes, engine):
    steps = [step for episode in episodes for step in episode.own_steps]
    asked = [ScoreRequest((5, *step.tokens.context), (*step.tokens.action, 5)) for step in steps]
    return [(episodes[0].steps[-1], float(engine.scorer.logprobs(asked).sum()))]


def replays(episodes, rollouts):
    return []


async def goes_back(search):
    [draft] = await search.propose(search.root, steps=None)
    return (await search.propose(draft, keep=1, steps=None))[0]


@pytest.fixture
def engines(monkeypatch):
    found, start = [], LocalModel.__init__

    def noting(self, engine, *args, **keys):
        found.append(engine)
        start(self, engine, *args, **keys)

    monkeypatch.setattr(LocalModel, "__init__", noting)
    return found


def either(body):
    return ["left", "right"][body["seed"] % 2]


def test_all_searches_share_the_cache_and_each_prefix_is_computed_once(model_folder, engines):
    env = {"name": ForkedCoins, "free": True}
    given = {"tasks": 3, "max_tokens": 4, "branches": 3}
    log = perstep.run(env=env, model=model_folder, search="step-best-of-n", judge=lengths, **given)
    drawn = [step.tokens for episode in log for step in episode.own_steps]
    tree = Tree()
    for ids in sorted((*tokens.context, *tokens.action[:-1]) for tokens in drawn):
        tree.insert(ids)
    assert len(drawn) == 3 * 3 * 3
    assert engines[0].computed == len(tree) < sum(len(tokens.context) for tokens in drawn) / 3


@pytest.mark.parametrize(("judge", "tokens"), [("stepwise", 700), (likely, 150)])
def test_a_local_judge_is_paid_from_the_same_budget(model_folder, engines, judge, tokens):
    given = {"env": ForkedCoins, "model": model_folder, "tasks": 1, "budget_tokens": tokens}
    spent = perstep.run(search="best-of-n", judge=judge, **given)[-1].meta["search"]
    assert 0 < spent["judge_tokens"] <= engines[0].scorer.computed + spent["calls"]
    assert spent["judge_tokens"] < spent["tokens"] <= tokens
    assert len(set(engines)) == spent["ran_out"] == 1


def test_a_local_reply_pauses_at_each_paragraph_and_keeps_its_ids(model_folder, monkeypatch):
    from perstep.engine import sampling

    import tiny

    ids = [*tiny.tokenizer().encode("a b\n\nc\n\nd"), tiny.END]
    left = list(ids)
    monkeypatch.setattr(sampling, "_draw_free", lambda *_: [left.pop(0)])
    step = perstep.steer("step-best-of-n", judge=lengths, model=model_folder, branches=1)("Go.")
    assert (step.text, step.tokens.action) == ("a b\n\nc\n\nd", ids)
    assert [entry.score for entry in step.feedback] == [5, 3, 1]
    assert step.meta["search"]["tokens"] == len(step.tokens.context) + len(ids)


def test_only_a_server_that_can_prefill_goes_on_from_the_middle_of_a_reply():
    with FakeServer(["one\n\ntwo", "three"], owned_by="vllm") as server:
        assert perstep.steer(goes_back, model=server.url)("Go.").text == "one\n\nthree"
    assert server.requests[1]["messages"][-1] == {"role": "assistant", "content": "one\n\n"}
    assert server.requests[1]["continue_final_message"] is True
    with FakeServer("one\n\ntwo") as server, pytest.raises(InputError, match="middle of a reply"):
        perstep.steer(goes_back, model=server.url)("Go.")


def test_a_conversations_earlier_turns_are_the_roots_steps():
    seen = []

    def answer(body):
        seen.append(body["messages"])
        return "x" * len(seen)

    said = [("user", "a"), ("assistant", "b"), ("user", "c")]
    messages = [{"role": role, "content": text} for role, text in said]
    with FakeServer(answer) as server:
        step = perstep.steer("best-of-n", judge=lengths, model=server.url, branches=3)(messages)
    assert (step.text, seen) == ("xxx", [messages] * 3)


KEY = "ghp_" + "a1B2" * 9


async def awaits(episodes, chat):
    return [(e, len((await chat.reply(e.messages))["content"])) for e in episodes]


def blocks(episodes, chat):
    return wait_for(awaits(episodes, chat))


async def prefills(episodes, chat):
    await chat.with_sampling(max_tokens=9).generate(Request(episodes[0].messages, start=KEY))
    return [(episode, 1) for episode in episodes]


@pytest.mark.parametrize("judge", [awaits, blocks, prefills])
@pytest.mark.parametrize("is_apart", [False, True])
def test_a_judges_server_is_paid_by_each_search_and_sees_no_credentials(judge, is_apart):
    with FakeServer(owned_by="vllm") as server, FakeServer(owned_by="vllm") as other:
        apart = {"judge_model": other.url} if is_apart else {}
        steered = perstep.steer("best-of-n", judge=judge, model=server.url, branches=2, **apart)
        spent = [steered(f"Use {KEY}").meta["search"]["judge_tokens"] for _ in range(2)]
    masked = [body for body in server.requests + other.requests if KEY not in json.dumps(body)]
    assert len(server.requests + other.requests) - len(masked) == 4  # the policy's own
    assert masked
    assert spent == [15 * len(masked) / 2] * 2


@pytest.mark.parametrize("level", ["episode", "reply"])
def test_a_log_of_searches_is_scored_by_what_they_chose_and_can_be_resumed(cli, tmp_path, level):
    (tmp_path / "mine.py").write_text(JUDGE)
    with FakeServer(either) as server:
        line = (
            f"run --env games:ForkedCoins --model {server.url} --tasks 3 --out a.jsonl "
            f"--search step-best-of-n --judge mine.py:lefts --set branches=3 --set level={level}"
        )
        status, out, _ = cli(line)
        log, text = perstep.read("a.jsonl"), (tmp_path / "a.jsonl").read_text()
        assert (status, "search: 135 tokens and 9 calls an episode" in out) == (0, True)
        report, chosen = json.loads(cli("eval a.jsonl --json")[1]), list(results(log))
        assert (report["episodes"], report["steps"], report["search"]["tokens"]) == (3, 9, 135)
        assert report["success"] == pytest.approx(sum(e.success for e in chosen) / 3)

        (tmp_path / "a.jsonl").write_text("".join(text.splitlines(True)[:-3]))
        assert "2 of 3 episodes are done" in cli(f"{line} --resume")[2]
        assert len(server.requests) == 4 * 9
        again = perstep.read("a.jsonl")
        assert [(e.id, e.steps[-1].text) for e in again] == [(e.id, e.steps[-1].text) for e in log]
        assert "branches = 3, not 2" in cli(f"{line} --set branches=2 --resume")[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--search best-of-m", "Did you mean 'best-of-n'?"),
        ("--search grpo", "unknown search 'grpo'"),
        ("--search games:Echo.step", "must be an `async def`"),
        ("--judge errors", "--judge steers a --search"),
        ("--search best-of-n --set budget_token=5", "Did you mean 'budget_tokens'?"),
        ("--search best-of-n --set budget_tokens=0", "setting budget_tokens"),
        ("--search best-of-n --dry-run", "cannot be foreseen"),
        ("--search best-of-n --env games:Coins", "level=reply"),
        ("--search best-of-n --judge environment", "needs reveal"),
        ("--search best-of-n --judge monte_carlo", "cannot steer a search"),
        ("--search best-of-n --set budget_tokens=9", "nothing was finished"),
    ],
)
def test_bad_input_is_named_before_anything_is_asked(cli, flags, cause):
    with FakeServer(either) as server:
        status, _, error = cli(f"run --env games:ForkedCoins --model {server.url} {flags}")
    assert (status, server.requests) == (2, [])
    assert cause in error


RECIPE = """
settings = { reveal = "outcome", branches = 3 }
stages = [
    { search = "perstep.search.sampling:best_of_n" },
    { credit = "perstep.credit.relative:grpo" },
    { learn = "policy" },
]
"""


def test_training_learns_from_whole_trees_and_is_measured_by_plain_play(model_folder, tmp_path):
    (tmp_path / "searched.toml").write_text(RECIPE)
    sizes = {"updates": 1, "tasks": 4, "samples": 1, "eval_episodes": 2}
    given = {"env": ForkedCoins, "model": model_folder, "out": tmp_path / "run"}
    perstep.train(method=str(tmp_path / "searched.toml"), **given, **sizes)
    batch = perstep.read(next((tmp_path / "run" / "episodes").glob("*1.jsonl")))
    row = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    chosen = list(results(batch))
    assert (len(batch), row["episodes"], row["search_calls"]) == (12, 12, 36)
    assert row["success"] == sum(episode.success for episode in chosen) / 4
    assert all(c.score == max(e.score for e in batch if e.group == c.group) for c in chosen)
    assert any(step.advantage for episode in batch for step in episode.steps)
    held_out = perstep.read(next((tmp_path / "run").glob("held*/*.jsonl")))
    assert not any("search" in episode.meta for episode in held_out)
    with pytest.raises(InputError, match="best-of-n trains nothing"):
        perstep.train(method="best-of-n", **given | {"out": tmp_path / "other"})


def test_the_strategy_in_the_manual_runs(tmp_path):
    (tmp_path / "mine.py").write_text(shown("extending", "python", "def second_opinion"))
    with FakeServer(["a", "bbb", "cc"]) as server:
        search = f"{tmp_path}/mine.py:second_opinion"
        steered = perstep.steer(search, judge=lengths, model=server.url, enough=2)
        assert [steered("Go.").text, steered("Go.").text] == ["bbb", "cc"]
