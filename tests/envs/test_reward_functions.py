import asyncio
import json
import random
import signal
import threading
from functools import partial, wraps

import cloudpickle
import pyarrow
import pyarrow.parquet
import pytest

import perstep
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.errors import InputError
from perstep.core.loading import load
from perstep.core.settings import RunSettings
from perstep.core.steps import tool_errors
from perstep.envs.prompts.env import Prompts
from perstep.evaluate.success import evaluate, parts_of, results
from perstep.rollout.branches import Branch
from perstep.rollout.remote import RemoteRollouts, RolloutWorker
from perstep.rollout.tasks import Row, split

from acting import Script, call, one, played, prepared, seen
from servers import FakeServer

ROW = {"prompt": "Say a word.", "answer": "tea"}
ROWS = [{"prompt": f"Say word {number}.", "answer": "tea"} for number in range(4)]


def prompts(*rewards, **settings):
    return {"name": "prompts", "rewards": list(rewards) or None} | settings


def counting():
    """A policy whose nth reply has n letters."""
    lengths = iter(range(1, 100))
    return Script(lambda _: "a" * next(lengths))


def length(completions, per=1, **_):
    return [len(completion) / per for completion in completions]


def is_right(completions, answer, **_):
    return [2.0 * (said == right) for said, right in zip(completions, answer, strict=True)]


def group_size(completions, **_):
    return [len(completions)] * len(completions)


def never(completions, **_):
    return [None] * len(completions)


def test_the_return_is_the_weighted_sum_and_each_reward_is_kept(tmp_path):
    async def polite(reply):
        return 0.5, "It never says please."

    env = prompts(is_right, length, polite, never, length, reward_weights=[1, -0.5, 2, 9, 0])
    episode = one(env, ROW, "tea")
    assert (episode.score, episode.reference) == (2 - 1.5 + 1, "tea")
    assert parts_of(episode) == {"is_right": 2, "length": 3, "polite": 0.5, "length_2": 3}
    assert episode.feedback[2].text == "It never says please."
    perstep.write([episode], tmp_path / "log.jsonl")
    assert perstep.read(tmp_path / "log.jsonl")[0].success is None  # though the sum is over 1


@pytest.mark.parametrize(
    ("env", "successes"),
    [
        (prompts("exact"), [True, False]),
        (prompts("exact", length, reward_weights=[1, 0]), [True, False]),
        (prompts("exact", "exact", reward_weights=[0.5, 0.5]), [None, None]),
        (prompts(length), [None, None]),
        (prompts(is_right, length, success="is_right"), [True, False]),
        (prompts(never, length, success="never"), [None, None]),
        (prompts(never), [None, None]),
    ],
)
def test_success_is_a_lone_verdict_or_the_named_reward(env, successes):
    assert [one(env, ROW, reply).success for reply in ("tea", "cake")] == successes


def test_an_episode_to_which_no_reward_applies_is_not_scored():
    episode = one(prompts(never), ROW, "tea")
    assert (episode.status, episode.score) == ("done", None)


def test_a_function_of_trls_gets_its_columns_and_hooks_on_the_main_thread():
    got = {}

    def spy(completions, level, log_metric, log_extra, **others):
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
        got.update(others, completions=completions, level=level)
        log_metric("calls", 3)
        log_extra("guess", ["x"])
        return [0]

    chat = [{"role": "user", "content": "Hi."}]
    rows = [{"prompt": "Hi.", "level": 1}, {"prompt": chat}]
    _, last = played(prompts(spy), rows, Script("<think>hm</think> tea"), concurrency=1)
    assert got["completions"] == [[{"role": "assistant", "content": "<think>hm</think> tea"}]]
    assert (got["prompts"], got["level"], "environments" in got) == ([chat], [None], False)
    assert (parts_of(last), last.meta["extra"]) == ({"spy": 0, "calls": 3}, {"guess": "x"})


def test_a_function_sees_its_whole_group_in_order_however_few_play_at_once():
    def place(completions, **_):
        return list(range(len(completions)))

    episodes = played(prompts(place), ROWS[:2], counting(), samples=11, concurrency=3)
    assert [episode.score for episode in episodes] == [*range(11)] * 2


def test_branches_are_scored_beside_the_group_that_they_left():
    rollouts, tasks = prepared(prompts(group_size), [ROW], counting())
    with rollouts.snapshots():
        group = rollouts.collect(tasks, 3, "test")
        branches = rollouts.branch([Branch(group[0], 0), Branch(group[1], 0)], "again")
    assert [episode.score for episode in group + branches] == [3, 3, 3, 5, 5]


def test_a_worker_scores_groups_on_the_thread_that_called_it():
    def threads(completions, **_):
        is_main = threading.current_thread() is threading.main_thread()
        return [is_main * len(completions)] * len(completions)

    here, tasks = prepared(prompts(threads), ROWS[:2], counting())
    worker = RolloutWorker(lambda _: here, lambda: 0)
    sent = {"weights": lambda: None, "send": lambda jobs, _, order: worker(jobs, order)}
    remote = RemoteRollouts(here.policy, here.make_env, "", here.settings, own=here.policy, **sent)
    assert [episode.score for episode in remote.collect(tasks, 3, "test")] == [3] * 6


class Together:
    """It finds only while it plays that it scores groups, as a verifiers environment does."""

    def __init__(self, verdict=None):
        self.verdict = verdict

    def reset(self, *, seed, options):
        self.score_group = lambda group: [self._info(group) for _ in group.ended]
        return "Hi.", {}

    def step(self, action):
        return None, 0, True, False, {"outcome": 0.5}

    def _info(self, group):
        return self.verdict or {"outcome": len(group.ended)}


@pytest.mark.parametrize(
    ("verdict", "outcome", "success"),
    [
        ({"outcome": 0.25, "feedback": "Thin."}, 0.25, False),
        ({"remarks": [{"outcome": 2}]}, 2, True),
        ({"success": True}, 0.5, True),
    ],
)
def test_a_groups_verdict_is_read_as_any_info_is(verdict, outcome, success):
    episode = one({"name": Together, "verdict": verdict}, None, "tea")
    assert (episode.outcome, episode.success) == (outcome, success)
    assert len(episode.feedback) == ("feedback" in verdict)


@pytest.mark.parametrize("env", [prompts(group_size), {"name": Together}])
def test_a_resumed_run_plays_an_unfinished_group_again_whole(env, tmp_path):
    log = tmp_path / "log.jsonl"
    with FakeServer("tea") as server:
        given = {"env": env | {"data": ROWS[:2]}, "model": server.url, "samples": 3}
        perstep.write(perstep.run(out=log, **given)[:4], log)
        assert [e.score for e in perstep.run(out=log, resume=True, **given)] == [3] * 6
        assert len(server.requests) == 6 + 3


@pytest.mark.parametrize("reveal", ["nothing", "outcome"])
def test_all_that_searches_try_is_scored_as_one_group(reveal):
    def indifferent(episodes):
        return [(step, 0.0) for episode in episodes for step in episode.steps]

    with FakeServer("tea") as server:
        search = {"search": "best-of-n", "judge": indifferent, "level": "episode", "branches": 3}
        env = prompts(group_size, data=[ROW])
        tried = perstep.run(env=env, model=server.url, samples=2, reveal=reveal, **search)
    assert [episode.score for episode in tried] == [6] * 6
    assert [len(episode.feedback) for episode in results(tried)] == [1, 1]


def test_a_server_gives_thinking_back_as_text_and_no_ids():
    def thought(completions, **_):
        return [text == "<think>\nHm.\n</think>\n\ntea" for text in completions]

    with FakeServer({"role": "assistant", "content": "tea", "reasoning_content": "Hm."}) as server:
        [episode] = perstep.run(env=prompts(thought, data=[ROW]), model=server.url)
        assert episode.score == 1
        with pytest.raises(InputError, match="only a local model"):
            perstep.run(env=prompts(lambda completion_ids: [0], data=[ROW]), model=server.url)


def test_rows_that_are_all_alike_are_held_out_by_seed():
    rows = [Row("a", ROW)] * 3
    assert split(rows, [], 200) == (rows, rows[:1])
    with pytest.raises(InputError, match="two different tasks"):
        split([Row("a", row) for row in ROWS], [], 200)


@pytest.mark.parametrize(
    ("returned", "cause"),
    [(1.0, "a list of 2 scores"), ([1], "a list of 2"), (["1", 1], "finite number"), (0, "Zero")],
)
def test_a_broken_reward_fails_its_group_and_is_named(returned, cause):
    def broken(completions, **_):
        return returned or 1 / returned

    episodes = played(prompts(length, broken), [ROW], counting(), samples=2)
    assert [(episode.status, episode.score) for episode in episodes] == [("failed", None)] * 2
    assert "the reward broken" in episodes[0].reason
    assert cause in episodes[0].reason


def test_verls_scorers_of_code_are_not_run_unasked():
    row = {"data_source": "taco", "prompt": "Sort it.", "reward_model": {"ground_truth": "{}"}}
    with pytest.raises(InputError, match="with no sandbox"):
        Prompts().preflight([row])


def test_verls_parquet_and_function_need_no_mapping(tmp_path):
    async def compute_score(data_source, solution_str, ground_truth, extra_info, bonus=0):
        await asyncio.sleep(0)
        acc = solution_str == ground_truth
        return {"score": acc + bonus + extra_info["index"], "acc": acc, "pred": data_source}

    row = {"data_source": "words", "prompt": [{"role": "user", "content": "Say it."}]}
    row |= {"reward_model": {"ground_truth": "tea"}, "extra_info": {"index": 3}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file := tmp_path / "a.parquet")
    env = prompts(partial(compute_score, bonus=0.5), data=file, success="acc")
    episode = one(env, None, "tea")
    assert (episode.score, episode.success, episode.reference) == (4.5, True, "tea")
    assert episode.meta["extra"] == {"pred": "words"}


class Dice:
    made = 0

    def __init__(self):
        type(self).made += 1

    def reset(self, **row):
        self.total = random.randrange(10**6)
        return f"It shows {self.total}."

    def roll(self, sides: int) -> int:
        """Roll a die.

        Args:
            sides: How many it has.
        """
        self.total = random.randrange(sides)
        return self.total

    def get_reward(self):
        return self.total


@pytest.mark.slow  # TRL's schemas come from transformers
def test_an_environment_of_trls_starts_a_group_alike_and_is_used_again(monkeypatch):
    monkeypatch.setattr(Dice, "made", 0)
    policy = Script(call("roll", sides=10**6), "Done.")
    rollouts, tasks = prepared(prompts(environment_factory=Dice), [], policy)
    for label in "abc":
        first, second = rollouts.collect(tasks, 2, label)
    assert first.messages == second.messages
    assert [[str(int(e.score)), ""] for e in (first, second)] == [seen(first), seen(second)]
    assert first.score != second.score
    assert Dice.made <= 4
    [branch] = rollouts.branch([Branch(first, 1)], "replayed")
    assert branch.score == first.score


@pytest.mark.slow
def test_our_reward_may_score_each_step_even_where_a_limit_ends_play():
    def errors(transcript):
        said = [message["content"] for message in transcript if message["role"] == "tool"]
        return [(-1, text) if "error" in text else None for text in said]

    env = prompts(errors, environment_factory=Dice, reward_weights=[0.5])
    episode = one(env, ROW, call("roll", sides=0), call("roll", sides=1), max_steps=2)
    assert [step.reward for step in episode.steps] == [-0.5, 0]
    assert (episode.status, episode.score) == ("truncated", -0.5)
    assert episode.steps[0].feedback[0].source == "errors"
    assert [len(tool_errors(step)) for step in episode.steps] == [1, 0]


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        (prompts(), ROW, "give env.rewards"),
        (prompts(is_right), {"prompt": "Hi.", "gold": 1}, "is_right: answer is missing.*gold"),
        (prompts(length), {"text": "Hi."}, "prompt is missing"),
        (prompts(length), ROW | {"image": "a.png"}, "images in a column"),
        (prompts(length, reward_weights=[1, 2]), ROW, "2 reward_weights for 1"),
        (prompts(length, success="size"), ROW, "env.success: unknown reward 'size'"),
        (prompts("rewards.py"), ROW, "name a function in it"),
        (prompts(lambda environments: []), ROW, "give env.environment_factory"),
        (prompts("exat"), ROW, "Did you mean"),
        (prompts(lambda solution_str, ground_truth: 1), ROW, "ground_truth is missing"),
        (prompts(environment_factory={"dice": Dice}), ROW, "The column environment"),
        ({"name": "retry", "inner": "prompts"}, ROW, "cannot be env.inner"),
    ],
)
def test_what_cannot_work_is_refused_before_any_play(env, row, message):
    with pytest.raises(InputError, match=message):
        prepared(env, [row], None)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": ROWS}, "one of the data's splits"),
        (iter(ROWS), "stream"),
        ([{1j}, object()], "JSON"),
    ],
)
def test_data_in_python_must_be_rows(data, message):
    with pytest.raises(InputError, match=message):
        prepared(prompts(length, data=data), [], None)


SCRIPT = """\
import os
model = "tea"
WORD = model
model = load_on_a_gpu()
model.warm_up()
tokenizer = str("abc")
def rows():
    return [{"prompt": "Hi.", "answer": WORD}]
def scaled(by):
    return lambda completions, **_: [by * len(tokenizer)] * len(completions)
args = GRPOConfig(removed_long_ago=1)
START
def late(completions, answer, **_):
    return [said == right for said, right in zip(completions, answer)]
os.abort()
"""
TRAINER = "GRPOTrainer(model, args=args, processing_class=tokenizer)"


@pytest.mark.parametrize(
    "start",
    [
        f"trainer = {TRAINER}\ntrainer.train()",
        f"if True:\n    trl.{TRAINER}.train()",
        "perstep.train(model=model, args=args)",
    ],
)
def test_naming_a_script_does_not_start_its_training(start, tmp_path):
    (file := tmp_path / "train.py").write_text(SCRIPT.replace("START", start))
    env = prompts(f"{file}:late", {"name": f"{file}:scaled", "by": 2}, data=f"{file}:rows")
    assert parts_of(one(env, None, "tea")) == {"late": 1, "lambda": 6}


@pytest.mark.parametrize(
    ("call", "score"), [("main()", 1), ("if __name__ == '__main__': main()", 2)]
)
def test_only_an_unguarded_main_cuts_a_script_short(call, score, tmp_path):
    lines = ["N = 1", "def main(): GRPOTrainer().train()", call, "N = 2", "def n(reply): return N"]
    (file := tmp_path / "train.py").write_text("\n".join(lines))
    assert one(prompts(f"{file}:n"), ROW, "tea").score == score
    for env in (prompts(f"{file}:main"), prompts("exact", data=f"{file}:main")):
        with pytest.raises(InputError, match="would start a training"):
            one(env, None if "data" in env else ROW, "tea")


@pytest.mark.parametrize(
    "change", ["ROWS.append({'prompt': tokenizer})", "ROWS[:] = [{'prompt': tokenizer}]"]
)
def test_rows_that_a_script_adds_with_its_tokenizer_are_kept(change, tmp_path):
    lines = ["ROWS = []", "tokenizer = 'Hi.'", change, "GRPOTrainer(processing_class=tokenizer)"]
    (file := tmp_path / "train.py").write_text("\n".join(lines))
    assert one(prompts(length, data=f"{file}:ROWS"), None, "tea").messages[0]["content"] == "Hi."


def test_the_file_of_a_judge_or_an_environment_is_run_whole(tmp_path):
    lines = ["Trainer = dict", "N = 1", "ash = Trainer()", "N = 2", "def n(reply): return N"]
    (file := tmp_path / "battle.py").write_text("\n".join(lines))
    assert one(prompts(f"{file}:n"), ROW, "tea").score == 1
    assert load(f"{file}:n", "judge")("tea") == 2


def test_a_file_in_a_package_may_import_its_neighbours(tmp_path):
    (folder := tmp_path / "moved_project").mkdir()
    (folder / "__init__.py").write_text("BONUS = 3")
    (folder / "pay.py").write_text("from . import BONUS\nALL = [lambda reply: BONUS] * 2")
    assert one(prompts(f"{folder}/pay.py:ALL"), ROW, "tea").score == 6


def test_a_worker_gets_rewards_that_have_no_name():
    env = prompts(lambda completions, **_: [7], partial(length, per=float), data=ROWS)
    config = cloudpickle.loads(cloudpickle.dumps(resolve(RunSettings, gather(None, {"env": env}))))
    assert config.make_env.keywords["rewards"][0](["a"]) == [7]


def test_eval_shows_each_reward(cli):
    episodes = played(prompts(length, is_right), ROWS[:2], counting(), samples=2)
    assert evaluate(episodes).rewards == {"length": 2.5, "is_right": 0}
    perstep.write(episodes, "scored.jsonl")
    assert json.loads(cli("eval scored.jsonl --json")[1])["rewards"]["length"]["mean"] == 2.5
    assert all(word in cli("eval scored.jsonl")[1] for word in ("is_right", "not defined"))


def progress(completions, trainer_state, **_):
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)


@pytest.mark.slow
def test_a_run_on_a_data_set_in_memory_is_resumed_from_its_folder(model_folder, tmp_path):
    data = pytest.importorskip("datasets").Dataset.from_list(ROWS * 2)
    sizes = {"tasks": 2, "eval_episodes": 2, "max_tokens": 6, "model": model_folder}
    env, out = prompts(partial(length, per=10), progress, data=data), tmp_path / "run"
    assert not perstep.train(env=env, out=out, updates=1, **sizes).failure
    [saved] = out.glob("tasks-*.jsonl")
    assert list(map(json.loads, saved.read_text().splitlines())) == ROWS * 2
    perstep.rollout.data._held.clear()
    summary = perstep.train(out=out, resume=True, updates=2)
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert [row["rewards/progress"] for row in rows] == [0, 0.5]
    assert summary.after.rewards["progress"] == 1
    assert summary.after.score == pytest.approx(1 + summary.after.rewards["length"])


class Scaled:
    def __call__(self, completions, **_):
        return [1]


@pytest.mark.parametrize("reward", [Scaled(), wraps(length)(lambda completions, **_: [1])])
def test_a_reward_is_never_made_again_from_its_class_or_from_what_it_wraps(reward):
    assert one(prompts(reward), ROW, "tea").score == 1
    saved = resolve(RunSettings, gather(None, {"env": prompts(reward)})).env
    with pytest.raises(InputError, match="with resume=True"):
        prepared(saved, [ROW], None)


def lookup() -> int:
    return 1


@pytest.mark.parametrize(
    ("env", "row", "roles"),
    [
        ({"name": "retry", "attempts": 2}, {}, "uaua"),
        ({"name": "tools", "tools": [lookup]}, {"follow_ups": ["More."]}, "uaua"),
        ({"name": "dialogue", "user": lambda: "More."}, {"goal": "secret"}, "uaua"),
        ({"name": "next-turn"}, {"completion": [{"role": "assistant", "content": "b"}]}, "ua"),
    ],
)
def test_every_check_can_see_the_transcript_and_the_columns(env, row, roles):
    got = []

    def check(transcript, level):
        got[:] = ["".join(message["role"][0] for message in transcript), transcript[-1], level]
        return 0

    env = env | {"check": check}
    prompt = [{"role": "user", "content": "Hi."}] if "completion" in row else "Hi."
    one(env, row | {"prompt": prompt, "level": 3}, "a", max_steps=2)
    assert got == [roles, {"role": "assistant", "content": "a"}, 3]
