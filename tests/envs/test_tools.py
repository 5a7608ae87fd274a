import ast
import asyncio
import datetime
import json
import sqlite3
import threading
import time
from dataclasses import dataclass, field
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field
from shop import SPECS

import perstep
from perstep.envs.apis import Apis
from perstep.envs.functions import signature
from perstep.envs.tools import Tools
from perstep.rollout.branches import Branch
from perstep.trainer.run_folder import RunFolder

from acting import Helper, Script, call, one, played, prepared, seen
from calling import causes, gold
from helpers import ROOT, advantages, shared

LIBRARY = {"name": "tools", "tools": f"{ROOT}/examples/library.py:Library"}
ROWS = [json.loads(line) for line in (ROOT / "examples/library.jsonl").read_text().splitlines()]
SWAP = ROWS[1]
BACK, LEND = call("take_back", title="Dracula"), call("lend", title="Dracula", reader="Cleo")
SUM = {"prompt": "What is 2 + 3?", "answer": 5}


def add(a: int, b: int = 0) -> int:
    return a + b


async def shout(text: str) -> str:
    return text.upper()


def is_odd(reply):
    return len(reply) % 2


def tools(*given, **settings):
    return {"name": "tools", "tools": list(given)} | settings


def raising(error):
    def risky():
        raise error

    return risky


class Seat(BaseModel):
    row: int


def book(
    day: datetime.date,
    /,
    seat: Seat,
    json: Annotated[int, Field(ge=1, description="How many.")] = 1,
    _class: Literal["first", "second"] = "second",
    note: str = None,  # noqa: RUF013
):
    """Book a seat.

    Args:
        day: When to travel.
        json: Not this one.

    Returns:
        What was booked.
    """
    return {"weekday": day.weekday(), "row": seat.row, "n": json, "tags": {_class, "a"}}


def test_a_schema_comes_from_the_annotations_and_the_docstring():
    function = signature(book, "book").schema["function"]
    parameters = function["parameters"]
    assert (function["description"], parameters["required"]) == ("Book a seat.", ["day", "seat"])
    assert parameters["properties"]["day"] == {
        "type": "string",
        "format": "date",
        "description": "When to travel.",
    }
    assert parameters["properties"]["json"]["description"] == "How many."
    validator = jsonschema.Draft202012Validator(parameters)
    right = {"day": "2024-01-02", "seat": {"row": 1}}
    assert validator.is_valid(right)
    assert not any(
        validator.is_valid(right | bad) for bad in ({"json": 0}, {"_class": 3}, {"x": 1})
    )


def test_arguments_reach_the_function_as_their_types():
    episode = one(tools(book), SUM, call("book", day="2024-01-02", seat={"row": "7"}), "5")
    assert json.loads(seen(episode)[0]) == {"weekday": 1, "row": 7, "n": 1, "tags": ["a", "second"]}


def test_each_call_of_a_step_gets_its_own_result():
    episode = one(
        tools(add, shout), SUM, call("add", a=2, b=3) + call("shout", text="a"), "It is 5."
    )
    results = [(m["tool_call_id"], m["content"]) for m in episode.steps[0].observation]
    assert (results, episode.outcome) == ([("c00", "5"), ("c01", "A")], 1)


def test_calls_that_only_read_run_side_by_side_and_others_in_order():
    together, order = threading.Barrier(2, timeout=20), []

    def look():
        together.wait()

    async def put(n: int):
        await asyncio.sleep(0.02 * n)
        order.append(n)

    lines = call("look") * 2, call("put", n=2) + call("put", n=0), "5"
    assert one(tools(look, put, read_only="look"), SUM, *lines).status == "done"
    assert order == [2, 0]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (call("ad", a=1), "unknown tool 'ad'. Did you mean 'add'?"),
        (call("add"), "a: Field required"),
        (call("add", a="x"), "a: input should be a valid integer"),
        (call("add", a=1, c=2), "c: extra inputs"),
        ('<tool_call>{"name": "add", "argu', "could not be read"),
        (call("risky"), "not found: 'A7'"),
    ],
)
def test_the_models_errors_are_shown_to_it_and_it_plays_on(line, shown):
    episode = one(tools(add, raising(KeyError("A7"))), SUM, line, "5")
    assert seen(episode)[0].startswith("Error: ")
    assert shown in seen(episode)[0]
    assert (episode.steps[0].meta["valid"], episode.status, episode.outcome) == (False, "done", 1)


@pytest.mark.parametrize("error", [ValueError("no"), ZeroDivisionError(), StopIteration()])
def test_a_refusal_is_scored(error):
    episode = one(tools(raising(error)), SUM, call("risky"), "6")
    assert (episode.status, episode.outcome) == ("done", 0)


def wrapped():
    raise ValueError("no price") from ConnectionError()


@pytest.mark.parametrize(
    "risky",
    [
        *map(raising, [ConnectionError(), TimeoutError(), TypeError(), SystemExit(1)]),
        raising(json.JSONDecodeError("a gateway's page", "<", 0)),
        wrapped,
    ],
)
def test_a_broken_tool_fails_the_episode(risky):
    episode = one(tools(risky), SUM, call(risky.__name__), "5")
    assert (episode.status, episode.outcome) == ("failed", None)


def test_an_outage_in_one_episode_gives_the_others_no_advantage():
    left = iter([1, 1, 1])

    def fetch():
        if not next(left, None):
            raise ConnectionError

    episodes = played(tools(fetch), [SUM], Script(call("fetch"), "5"), samples=4)
    assert sorted(advantages(episodes, "dr-grpo"), key=len) == [[None], [0, 0], [0, 0], [0, 0]]


def test_a_hung_tool_is_stopped():
    stopped = threading.Event()

    def spin():
        try:
            while True:
                time.sleep(0.01)
        finally:
            stopped.set()

    assert "hung" in one(tools(spin), SUM, call("spin"), step_timeout=2).reason
    assert stopped.wait(20)


def test_each_episode_has_its_own_instance_on_one_thread_and_it_is_closed():
    closed = []

    class Notes:
        def __init__(self, first):
            self.db = sqlite3.connect(":memory:")  # it refuses any other thread
            self.db.execute(f"create table t as select {first} as n")

        def note(self, n: int):
            self.db.execute("insert into t values (?)", [n])

        def close(self):
            closed.append(self.db.close())

    def check(tools, calls, first):
        rows = tools.db.execute("select n from t").fetchall()
        return rows == [(first,), (2,)] and calls[0]["ok"], "as it should be"

    row, policy = {"prompt": "Note 2.", "first": 1}, Script(call("note", n=2), "Done.")
    episodes = played(tools(Notes, check=check), [row], policy, samples=3)
    assert ([e.outcome for e in episodes], len(closed)) == ([1, 1, 1], 3)
    assert [tool["function"]["name"] for tool in episodes[0].tools] == ["note"]
    assert episodes[0].steps[-1].feedback[0].text == "as it should be"


def test_a_file_gives_its_own_public_functions_but_not_the_check(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from functools import cache\nfrom os.path import join\n"
        "@cache\ndef a(n: int): return n\ndef _b(): ...\ndef check(reply): return 0.5\n"
    )
    episode = one(tools(file, check=f"{file}:check"), SUM, call("a", n=3), "5")
    assert [tool["function"]["name"] for tool in episode.tools] == ["a"]
    assert (seen(episode)[0], episode.outcome) == ("3", 0.5)


@pytest.mark.parametrize(
    ("lines", "rewards", "outcome"),
    [
        ([BACK, LEND], [0.5, 0.5], 1),
        ([BACK + LEND], [1], 1),
        ([LEND, BACK], [0, 0.5], 0),  # refused, and never made good
        ([call("find", word="drac"), BACK, LEND, BACK, LEND], [0, 0.5, 0.5, 0, 0], 1),
        ([BACK, LEND, call("lend", title="Emma", reader="Cleo")], [0.5, 0.5, 0], 0),
        ([], [], 0),
    ],
)
def test_reference_calls_pay_once_and_the_final_state_decides(lines, rewards, outcome):
    episode = one(LIBRARY, SWAP, *lines, "Done.")
    assert ([step.reward for step in episode.steps], episode.outcome) == ([*rewards, 0], outcome)


def test_equal_states_are_equal_in_whatever_order_they_were_built():
    @dataclass
    class Bag:
        held: set = field(default_factory=set)

        def put(self, n: int, label: str = None):  # noqa: RUF013
            self.held.add(n)

        def state(self):
            return self

    row = {"prompt": "Pack.", "actions": [gold("put", n=0), gold("put", n=8)]}  # they share a slot
    assert one(tools(Bag), row, call("put", n=8) + call("put", n=0), "Done.").outcome == 1


def test_doing_nothing_does_not_pass_for_a_reference_that_only_reads():
    row = SWAP | {"actions": [gold("find", word="Emma")]}
    assert one(LIBRARY, row, "Done.").outcome == 0
    assert one(LIBRARY, row, call("find", word="Emma"), "Done.").outcome == 1


@pytest.mark.parametrize(
    ("wanted", "line", "settings", "outcome"),
    [
        (gold("add", a=1), call("add", a="1", b=0), {}, 1),
        (gold("add", a=1), call("add", a=1, b=2), {}, 0),
        (gold("add", a=1), call("add", a=1) * 2, {}, 0),
        (gold("add", a=1), call("add", a=1) + call("shout", text="a"), {}, 0),
        (gold("add", a=1), call("add", a=1) + call("shout", text="a"), {"read_only": "sh*"}, 1),
        (gold("add", b=2) | {"compare_args": ["b"]}, call("add", a=9, b=2), {}, 1),
        ({"function": {"name": "add", "arguments": '{"a": 1}'}}, call("add", a=1), {}, 1),
    ],
)
def test_with_no_state_the_calls_decide(wanted, line, settings, outcome):
    row = {"prompt": "Go.", "actions": [wanted]}
    assert one(tools(add, shout, **settings), row, line, "Done.").outcome == outcome


def test_a_reference_that_cannot_be_carried_out_fails_the_episode():
    row = SWAP | {"actions": [gold("take_back", title="Emma")]}
    assert "the reference's call take_back" in one(LIBRARY, row, "Done.").reason


@pytest.mark.parametrize(("reply", "outcome"), [("ben has it.", 1), ("Benedict has it.", 0)])
def test_outputs_must_be_said(reply, outcome):
    assert one(LIBRARY, ROWS[2], reply).outcome == outcome


def test_the_judge_and_matchtir_read_the_reference_and_the_policy_never_sees_it():
    policy = Script(BACK, lambda seed: call("lend", title="Dracula", reader="Ada"), "Done.")
    [wrong], right = (
        played(LIBRARY, [SWAP | {"outputs": ["Zed"]}], policy),
        one(LIBRARY, SWAP, BACK, LEND, "Done."),
    )
    wrong.steps[-1].feedback = []
    assert causes("reference", wrong) == [(1, "wrong argument", -1), (None, "omitted output", -1)]
    assert "Zed" not in "".join(policy.shown)
    better, worse = advantages([right, wrong], "matchtir")
    assert better[1] > 0 > worse[1]


def test_an_episode_that_never_ends_scores_0_and_one_with_no_check_is_unknown(caplog):
    episode = one(LIBRARY, SWAP, BACK, LEND, max_steps=2)
    assert (episode.status, episode.outcome, episode.score) == ("truncated", 0, 1)
    assert one(tools(add), {"prompt": "Hello."}, "Hello.").outcome is None
    assert "outcomes will be unknown" in caplog.text


def test_a_lookup_changes_the_state_and_a_refusal_or_a_repeat_does_not():
    find = call("find", word="a")
    states = [s.state for s in one(LIBRARY, SWAP, LEND, find, f"Hm. {find}", BACK, "Done.").steps]
    assert [states.index(state) for state in states] == [0, 0, 2, 2, 4]


class Counter:
    def __init__(self):
        self.n = 0

    def count(self):
        self.n += 1
        return self.n


class KnownCounter(Counter):
    def state(self):
        return self.n


@pytest.mark.parametrize(("cls", "snapshots"), [(KnownCounter, 4), (Counter, 0)])
def test_branches_go_on_from_a_copy_if_the_class_has_a_state_and_else_replay(cls, snapshots):
    rollouts, tasks = prepared(tools(cls), [SUM], Script(*[call("count")] * 3, "5"))
    with rollouts.snapshots():
        [root] = rollouts.collect(tasks, 1, "a")
        assert len(rollouts._snapshots) == snapshots
        branches = rollouts.branch([Branch(root, 1)] * 2, "b")
    assert [seen(episode) for episode in (root, *branches)] == [["1", "2", "3", ""]] * 3


def test_a_simulated_user_hears_only_words(monkeypatch):
    def answer(prompt, options):
        if options.get("choices"):
            return "10" if "Done." in prompt else "2"
        return "Cleo." if "For whom?" in prompt else "Lend Dracula."

    monkeypatch.setattr("perstep.envs.user.open_model", lambda _: helper)
    helper, row = Helper(answer), {"books": SWAP["books"], "goal": "Get Dracula lent to Cleo."}
    lines = BACK, "For whom?", LEND, "Done."
    episode = one(LIBRARY | {"user": "m"}, row | {"actions": SWAP["actions"]}, *lines)
    assert episode.messages[0]["content"] == "Lend Dracula."
    assert (seen(episode), episode.outcome) == (["It is back.", "Cleo.", "Lent to Cleo.", ""], 1)
    assert "take_back" not in "".join(helper.prompts)
    assert one(LIBRARY | {"user": "m", "patience": 1}, row, "Well?").outcome == 0.2
    assert one(LIBRARY | {"user": "m"}, row, BACK, max_steps=2).outcome == 0


def unwritable(thing: threading.Thread): ...


@pytest.mark.parametrize(
    ("env", "row", "cause"),
    [
        ({"name": "tools"}, SUM, "give one of env.tools"),
        (tools(add, add), SUM, "two tools are called add"),
        (tools(lambda: 1), SUM, "a plain name"),
        (tools(unwritable), SUM, "unwritable have no JSON schema"),
        (tools("nowhere.py"), SUM, "no such file"),
        (tools(f"{ROOT}/examples/library.py"), SUM, "name a class as"),
        (tools(add, read_only="sub"), SUM, "env.read_only: unknown tool 'sub'"),
        (tools(add, check=lambda prediction: 1), SUM, "takes 'prediction'.*reply, calls"),
        (tools(add), {"query": "?"}, "task 1: prompt is missing"),
        (tools(add), None, "needs tasks"),
        (tools(add), SUM | {"actions": [gold("ad")]}, "task 1: .*Did you mean 'add'"),
        (tools(add), SUM | {"actions": [gold("add", z=1)]}, "task 1: .*bad arguments"),
        (LIBRARY, SUM, "task 1: Library takes 'books'"),
    ],
)
def test_bad_input_is_named_before_any_episode(env, row, cause):
    with pytest.raises(perstep.InputError, match=cause):
        prepared(env, [row] if row else [], None)


def test_bfcl_conversations_pass_with_their_own_calls_and_not_with_one_left_out():
    """Its tools are stood in for by functions with the published signatures."""
    folder, kinds = shared("tasks/bfcl-multi-turn"), {"integer": int, "float": float, "string": str}

    def lines(path):
        return [json.loads(line) for line in path.read_text().splitlines()]

    def stand_in(doc):
        names, needed = doc["parameters"]["properties"], doc["parameters"]["required"]
        listed = (
            f"{n}: {kinds.get(p['type'], object).__name__}{'' if n in needed else ' = None'}"
            for n, p in names.items()
        )
        exec(f"def {doc['name']}({'*, ' * bool(names)}{', '.join(listed)}): ...", made := {})
        return made[doc["name"]]

    def parsed(text):
        node = ast.parse(text, mode="eval").body
        given = [*zip(docs[node.func.id]["parameters"]["properties"], node.args, strict=False)]
        given += [(keyword.arg, keyword.value) for keyword in node.keywords]
        return node.func.id, {name: ast.literal_eval(value) for name, value in given}

    docs = {d["name"]: d for path in folder.glob("multi_turn_func_doc/*") for d in lines(path)}
    env, name = tools(*map(stand_in, docs.values())), "BFCL_v4_multi_turn_base.json"
    pairs = list(zip(lines(folder / name), lines(folder / "possible_answer" / name), strict=True))
    for task, truth in pairs[::12]:
        turns = [list(map(parsed, turn)) for turn in truth["ground_truth"]]
        row = {
            "prompt": task["question"][0],
            "follow_ups": [turn[0]["content"] for turn in task["question"][1:]],
            "actions": [gold(n, **a) for turn in turns for n, a in turn],
        }
        script = [line for turn in turns for line in [*(call(n, **a) for n, a in turn), "Done."]]
        assert one(env, row, *script, max_steps=50).score == pytest.approx(2)
        assert one(env, row, *script[1:], max_steps=50).outcome == 0


def test_it_runs_trains_and_is_evaluated(cli, model_folder, tmp_path):
    sets = f"--set env.tools={LIBRARY['tools']} --set env.data={ROOT}/examples/library.jsonl"
    assert (
        cli(f"run --env tools {sets} --model {model_folder} --set max_tokens=4 --out a.jsonl")[0]
        == 0
    )
    assert json.loads(cli("eval a.jsonl --json")[1])["episodes"] == 5
    env = tools(add, shout, check=is_odd)
    (data := tmp_path / "sums.json").write_text(json.dumps([SUM | {"id": n} for n in range(5)]))
    small = {"updates": 1, "tasks": 2, "max_tokens": 4, "eval_episodes": 1}
    perstep.train(env=env | {"data": data}, model=model_folder, out="run", **small)
    perstep.train(out="run", resume=True, updates=2)  # with the tools found again by name
    rows = RunFolder(tmp_path / "run").rows()
    assert [(row["episodes"], row["failed"]) for row in rows] == [(8, 0)] * 2


def cost(item: str) -> float:
    return {"tea": 2.5}[item]


def test_a_tables_cells_may_spell_lists():
    row = {
        "prompt": "Tea?",
        "follow_ups": '["Sure?", "Thanks."]',
        "outputs": '["2.5"]',
        "actions": '[{"name": "cost", "arguments": {"item": "tea"}}]',
    }
    episode = one({"name": "tools", "tools": cost}, row, call("cost", item="tea"), "2.5")
    assert (seen(episode), episode.outcome) == (["2.5", "Sure?", "Thanks.", ""], 1)


def test_what_is_only_thought_is_not_said():
    row = {"prompt": "Tea?", "outputs": "2.5"}
    assert one({"name": "tools", "tools": cost}, row, "<think>2.5?</think>No idea.").outcome == 0


def test_a_parameter_without_an_annotation_is_warned_of(caplog):
    def add(a: int, b):
        return a + b

    signature(add, "add")
    assert "add has no annotation for b," in caplog.text


def test_what_would_be_ignored_is_refused():
    with pytest.raises(perstep.InputError, match=r"env\.mcp_variables has no use"):
        Tools(tools=[cost], mcp_variables=["PATH"])
    with pytest.raises(perstep.InputError, match=r"cannot use env\.data"):
        Apis(SPECS, "simulator").preflight([{"prompt": "Hello."}])


def fined(reply, calls):
    return (reply == "5") - 0.5 * sum(not made["ok"] for made in calls)


def fined_by_keywords(**given):
    return fined(given["reply"], given["calls"])


@pytest.mark.parametrize("check", [fined, fined_by_keywords])
def test_a_call_that_the_check_charges_for_gets_the_blame(check):
    env, right = tools(add, check=check), call("add", a=2, b=3)
    group = [one(env, SUM, *lines, right, "5") for lines in ([], [], [call("add")], [call("add")])]
    assert [episode.outcome for episode in group] == [1, 1, 0.5, 0.5]
    for episode in group:
        episode.group = "g"
    clean, _, (refused, *rest), _ = advantages(group, "graph")
    assert refused < min(rest) <= 0 < clean[0]
    assert refused == pytest.approx(-0.25)


def test_a_repeat_changes_the_state_if_the_reference_or_the_check_counts_it():
    def distinct_states(row, **settings):
        episode = one(tools(add, read_only="add", **settings), row, *[call("add", a=1)] * 2, "5")
        return len({step.state for step in episode.steps})

    assert distinct_states(SUM, check=is_odd) == 2
    assert distinct_states(SUM, check=lambda calls: -len(calls)) == 3
    assert distinct_states(SUM, check=lambda tools: 1) == 3
    assert distinct_states(SUM | {"actions": [gold("add", a=1)] * 2}) == 3


def test_the_check_scores_an_episode_that_a_limit_ends():
    def check(reply):
        return (1, "Right.") if reply == "5" else (-1, f"Not {reply!r}.")

    env = tools(add, check=check)
    stalled = one(env, SUM, f"5 {call('add', a=1)}", max_steps=2)
    assert (stalled.status, stalled.outcome, stalled.success) == ("truncated", -1, False)
    assert stalled.steps[-1].feedback[0].text == "Not ''."
    asked_again = SUM | {"follow_ups": ["Sure?"]}
    assert one(env, asked_again, "5", max_steps=1).outcome == 1
    assert one(env, asked_again, "5", call("add", a=1), max_steps=2).outcome == -1


def test_keywords_bring_a_check_everything_and_a_constructor_nothing():
    class Forwarding(Counter):
        def __init__(self, answer, **kwargs):
            super().__init__(**kwargs)

    def check(reply, **kwargs):
        given.update(kwargs)
        return reply == str(kwargs["answer"])

    given, row = {}, SUM | {"calls": "a column"}
    assert one(tools(Forwarding, check=check), row, "5").outcome == 1
    assert given.keys() == {"prompt", "answer", "task", "calls", "tools"}
    assert (given["task"], given["calls"]) == (row, [])
