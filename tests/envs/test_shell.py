from functools import partial

import pytest

from perstep.core.errors import InputError
from perstep.envs.shell import Shell, ShellTask, command_in
from perstep.rollout.data import read_rows

from helpers import ROOT
from sandboxes import called, needs_bubblewrap, played, started

pytestmark = needs_bubblewrap

TIDY = {
    "prompt": "Move the log into old/, and delete the junk.",
    "files": {"app/a.log": "line\n"},
    "setup": "touch app/junk",
    "check": ["grep -qx line app/old/a.log", "! test -e app/junk"],
    "solution": "cd app; mkdir old; mv a.log old; rm junk",
}
COUNT = {"prompt": "How many lines has f?", "files": {"f": "a\nb\n"}, "check": "grep -qx 2"}


def test_files_and_the_directory_last_and_each_check_pays():
    commands = ["cd app && mkdir old", "mv a.log old; pwd; exit 2", "rm junk"]
    [episode] = played(Shell, TIDY, *(f"```bash\n{command}\n```" for command in commands))
    assert [step.meta["command"] for step in episode.steps] == commands
    assert [step.reward for step in episode.steps] == [0, 0.25, 0.25]
    assert episode.steps[1].observation[0]["content"] == "/work/app\nExit status 2."
    assert (episode.outcome, episode.status, episode.reference) == (1, "done", TIDY["solution"])
    assert "grep" not in episode.model_dump_json()


def test_an_episode_that_runs_out_of_steps_scores_zero():
    [episode] = played(Shell, TIDY, "rm app/junk", max_steps=1)
    assert (episode.status, episode.outcome, episode.score) == ("truncated", 0, 0.25)


def test_a_fork_has_its_own_files_and_directory():
    env = started(Shell(sandbox="none"), COUNT)
    env.step("mkdir d; cd d; touch before")
    twin = env.fork()
    env.step("rm before; cd ..")
    assert twin.step("ls")[0] == ["before"]
    assert env.step("ls . d")[0] == [".:\nd\nf\n\nd:"]


def test_a_check_changes_nothing():
    env = started(Shell(), {"prompt": "p", "check": "touch mark; false"})
    assert env.step("ls")[0] == ["(no output)"]


def test_the_tool_runs_calls_in_order_and_answers_bad_ones():
    env = Shell(tool=True)
    _, info = env.reset(seed=0, options={"task": COUNT})
    assert info["tools"][0]["function"]["name"] == "bash"
    action = called(
        ("bash", {"command": "echo c > g"}), ("bash", {}), ("bash", {"command": "cat g"})
    )
    seen, _, ended, *_ = env.step(action)
    assert [text[:6] for text in seen] == ["(no ou", "Error:", "c"]
    assert not ended


@pytest.mark.parametrize(("reply", "outcome"), [("2", 1), ("3", 0)])
def test_with_the_tool_a_plain_reply_is_the_final_answer(reply, outcome):
    [episode] = played(partial(Shell, tool=True), COUNT, reply)
    assert (episode.outcome, episode.status) == (outcome, "done")


def test_the_models_own_faults_are_observations():
    env = started(Shell(time_limit=0.3, disk_mb=1), COUNT)
    assert env.step("touch kept; sleep 60")[0] == ["Stopped at the time limit of 0.3 s."]
    assert "undone" in env.step("truncate -s 900K x y")[0][0]
    assert "unexpected EOF" in env.step("echo '\0")[0][0]
    assert env.step("mkdir d; cd d; rmdir ../d")[0] == ["(no output)"]
    assert env.step("ls")[0] == ["f\nkept"]
    assert env.step("wc -l < f")[2]


def test_a_failed_setup_fails_the_episode():
    [episode] = played(Shell, COUNT | {"setup": "cat missing\ntrue"}, "ls")
    assert (episode.status, episode.outcome) == ("failed", None)
    assert "missing: No such file" in episode.reason


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("ls -l\n", "ls -l"),
        ("`ls`", "ls"),
        ("First:\n```sh\nls\n```\nThen:\n```bash\npwd\n```", "ls"),
        ("<think>```bash\nrm x\n```</think>\n```\nls\n```", "ls"),
        ("<think>Perhaps\n```bash\nrm x\n```", ""),
        ("```text\nplan\n```\n```bash\nls", "ls"),
    ],
)
def test_the_command_of_a_reply(reply, command):
    assert command_in(reply) == command


@pytest.mark.parametrize(
    "change", [{"files": {"../f": ""}}, {"files": {"/f": ""}}, {"check": []}, {"check": " "}]
)
def test_bad_tasks_are_refused_before_the_run(change):
    with pytest.raises(InputError, match=f"task 1: {next(iter(change))}"):
        Shell().preflight([COUNT | change])


@pytest.mark.parametrize("row", read_rows(ROOT / "examples/chores.jsonl"), ids=lambda row: row.name)
def test_the_example_tasks_need_their_solutions(row):
    [episode] = played(Shell, row.data, "true", row.data["solution"])
    assert (len(episode.steps), episode.outcome) == (2, 1)


def test_a_call_that_cannot_be_read_is_an_error_and_no_final_answer():
    seen, _, ended, _, info = started(Shell(tool=True), COUNT).step("<tool_call>{bash}</tool_call>")
    assert (seen[0][:6], ended, info["valid"]) == ("Error:", False, False)


def test_a_tables_cell_may_spell_a_list_but_a_bash_test_is_none():
    task = ShellTask.of({"prompt": "p", "check": '["a", "b"]', "files": '{"f": "x"}'})
    assert (task.check, task.files) == (["a", "b"], {"f": "x"})
    assert ShellTask.of({"prompt": "p", "check": '[ "$(cat)" ]'}).check == ['[ "$(cat)" ]']


def test_the_first_tasks_checks_are_tried_before_the_run(caplog):
    with pytest.raises(InputError, match=r"task 1: .* pass before anything is done"):
        Shell().preflight([COUNT | {"check": "test -e f"}])
    Shell().preflight([TIDY])
    assert not caplog.text
    Shell().preflight([TIDY | {"check": "tset -d app/old"}])
    assert "its own solution does not pass" in caplog.text
