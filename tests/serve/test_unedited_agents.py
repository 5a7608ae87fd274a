"""Agents that know nothing of perstep: commands, and functions that read the usual variables."""

import json
import os
import shlex
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

import perstep
from perstep.core.errors import InputError
from perstep.serve.agent import AgentEnv
from perstep.serve.agents import pooled
from perstep.serve.agents.variables import pointing_at

from servers import FakeServer

CLIENT = """
import json, os, sys, urllib.request

URL = os.environ["OPENAI_BASE_URL"]  # read at import, as a module's own client does


def ask(question):
    body = json.dumps({"messages": [{"role": "user", "content": question}]}).encode()
    kind = {"content-type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{URL}/chat/completions", body, kind)) as r:
        return json.load(r)["choices"][0]["message"]["content"]
"""
ROWS = [
    {"question": "Is it $(touch owned); true?", "answer": "yes"},
    {"question": "Is it 'so'?", "answer": "no"},
    {"question": "Is it {answer}?", "answer": "yes"},
]
PYTHON = f"{shlex.quote(sys.executable)} -S"


@pytest.fixture
def played(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))

    def play(agent, code="", env=None, **settings):
        Path("mine.py").write_text(CLIENT + code)
        own = {
            f"env.{key}": value for key, value in ({"data": "tasks.jsonl"} | (env or {})).items()
        }
        with FakeServer("yes") as server:
            return perstep.run(agent=agent, model=server.url, samples=1, **own, **settings)

    yield play
    pooled.dismiss()


def asked(episodes):
    return [episode.messages[0]["content"] for episode in episodes]


def test_a_command_gets_a_column_as_one_argument_and_its_output_is_checked(played):
    episodes = played(
        f"{PYTHON} mine.py {{question}}",
        "print(ask(sys.stdin.read() + sys.argv[1]))",
        {"check": "exact"},
    )

    assert asked(episodes) == [row["question"] for row in ROWS]
    assert [episode.outcome for episode in episodes] == [1, 0, 1]
    assert not Path("owned").exists()
    assert str(Path("mine.py").absolute()) in episodes[0].env["run"]


def test_a_command_reads_the_task_on_its_input_and_may_print_its_own_verdict(played):
    code = "t = json.load(sys.stdin)\nprint(json.dumps({'outcome': len(ask('?') + t['answer'])}))"

    assert [episode.outcome for episode in played(f"{PYTHON} mine.py", code)] == [6, 5, 6]


def test_a_number_that_a_command_prints_is_not_its_score(played):
    with pytest.raises(InputError, match="gave no score"):
        played(f"{PYTHON} mine.py", "ask('?'); print(1)")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-program {question}", "is no program that can be run"),
        ("mine.py", "or a function as file.py:name"),
        ("sh -c 'echo {question}'", "must be an argument of its own"),
        ("echo {query}", "task 1: query is missing"),
        ("echo 'open", "No closing quotation"),
        ("echo 'a | b' 2>/dev/null", "gets no shell, so put `2>` in a script"),
    ],
)
def test_a_bad_command_is_refused_before_any_episode(played, command, cause):
    with pytest.raises(InputError, match=cause):
        played(command)


def test_a_crash_fails_the_episode_unless_the_check_asks_for_the_error(played):
    def lenient(reply, error):
        return -1, f"{reply}, then {error}"

    code = "ask('?'); sys.exit('no such tool')"
    with pytest.raises(InputError, match="ended with status 1: no such tool"):
        played(f"{PYTHON} mine.py", code, {"check": lambda reply, **rest: 1})

    [episode] = played(f"{PYTHON} mine.py", code, {"check": lenient}, tasks=1)

    assert episode.outcome == -1
    assert episode.feedback[0].text == "yes, then the agent ended with status 1: no such tool"


def test_a_check_gets_the_columns_that_are_named_as_what_it_is_offered(played):
    Path("bugs.jsonl").write_text('{"error": "KeyError", "transcript": "It broke."}')
    env = {"data": "bugs.jsonl", "check": lambda error, transcript: (1, error + transcript)}

    [episode] = played(f"{PYTHON} mine.py", "ask('?')", env)

    assert episode.feedback[0].text == "KeyErrorIt broke."


def test_an_agent_that_shows_the_model_its_answer_is_warned_of(played, caplog):
    played("mine.py:solve", "def solve(query): ask(f'Say: {query}')", {"check": "exact"}, tasks=1)

    assert "shows the model its whole task" in caplog.text


def test_an_agent_that_never_stops_is_still_scored(played):
    def length(transcript):
        return len(transcript) / 10

    [episode] = played(
        f"{PYTHON} mine.py", "while True: ask('?')", {"check": length}, tasks=1, max_steps=3
    )

    assert (episode.status, len(episode.steps), episode.outcome) == ("truncated", 3, 0.2)


def test_a_hung_command_is_ended_with_what_it_started(played):
    code = "import subprocess\nc = subprocess.Popen(['sleep', '600'])\n"
    code += "open('pid', 'w').write(str(c.pid)); ask('?'); c.wait()"
    with pytest.raises(InputError, match="hung"):
        played(f"{PYTHON} mine.py", code, tasks=1, step_timeout=2)

    assert ends(int(Path("pid").read_text()))


@pytest.mark.slow
def test_a_command_ends_when_perstep_is_killed(tmp_path):
    (tmp_path / "mine.sh").write_text("echo $$ > pid; kill -KILL $PPID; exec sleep 60")
    with FakeServer("yes") as server:
        run = f"perstep.run(agent='sh mine.sh', model={server.url!r}, tasks=1, samples=1)"
        subprocess.run([sys.executable, "-c", f"import perstep; {run}"], cwd=tmp_path, check=False)

    assert ends(int((tmp_path / "pid").read_text()))


def ends(pid):
    deadline = time.monotonic() + 30
    while is_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_alive(pid)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_processes_are_used_again_and_each_request_reaches_its_own_episode(played):
    code = "def solve(question, turns=3):\n    return [ask(question), question, os.getpid()]\n"

    def noted(reply, question):
        said, seen, pid = json.loads(reply)
        return (said, seen) == ("yes", question), str(pid)

    episodes = played("mine.py:solve", code, {"check": noted}, concurrency=2)

    assert asked(episodes) == [row["question"] for row in ROWS]
    assert [episode.outcome for episode in episodes] == [1, 1, 1]
    processes = {episode.feedback[0].text for episode in episodes}
    assert len(processes) == 2
    assert str(os.getpid()) not in processes


def test_a_function_runs_in_the_python_that_is_named(played, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    code = "async def run(task):\n    ask('?')\n    return sys.prefix.endswith('other')\n"

    [episode] = played("mine.py:run", code, {"python": "other"}, tasks=1)

    assert episode.outcome == 1


def test_an_error_in_a_process_names_its_line(played):
    with pytest.raises(InputError, match=r"the agent raised StopIteration: .*mine.py, line 13"):
        played("mine.py:run", "def run(task):\n    return next(iter([]))\n", tasks=1)


def test_a_process_whose_agent_raised_is_not_used_again(played):
    code = "def run(question):\n    ask(question)\n    raise ValueError(os.getpid())\n"

    def noted(error):
        return 0, error

    episodes = played("mine.py:run", code, {"check": noted}, tasks=2, concurrency=1)

    assert len({episode.feedback[0].text for episode in episodes}) == 2


@pytest.mark.parametrize(
    ("agent", "imports"),
    [
        ("app/agent.py:run", "from .client import ask"),
        ("app.agent:run", "from .client import ask"),
        ("script/agent.py:run", "from httpx import ask"),  # its own, as under `python agent.py`
    ],
)
def test_a_decorated_function_imports_what_it_does_at_home(played, monkeypatch, agent, imports):
    code = f"import functools, os\nos.environ['OPENAI_BASE_URL']\n{imports}\n@functools.cache\n"
    code += "def run(question):\n    return ask(question) and 'PYTHONPATH' not in os.environ\n"
    for name in ("app/__init__.py", "app/client.py", "script/httpx.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("" if "init" in name else CLIENT)
    for folder in ("app", "script"):
        Path(folder, "agent.py").write_text(code)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path, *([str(Path.cwd())] if "/" not in agent else [])])

    [episode] = played(agent, tasks=1)

    sys.modules.pop("app", None)
    assert episode.outcome == 1


@pytest.mark.parametrize("second", ["url=None", "api_base=None", "endpoint=None", "anything"])
def test_a_second_parameter_is_for_the_base_url(tmp_path, second):
    (tmp_path / "mine.py").write_text(f"def run(task, {second}): ...")

    assert AgentEnv.defaults_with(f"{tmp_path}/mine.py:run") == {}


def test_the_stored_name_of_a_closure_is_no_command(played):
    with pytest.raises(InputError, match="was made in Python"):
        played("mine.py:main.<locals>.run")


def test_a_file_that_starts_a_run_when_it_is_imported_does_not_start_more(played):
    code = "import perstep\ndef run(task): ...\nperstep.run(agent='mine.py:run', model=URL)\n"
    with pytest.raises(InputError, match="starts a run when it is imported"):
        played("mine.py:run", code, tasks=1)


def test_an_agent_gets_no_real_key(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "real")

    variables = pointing_at("http://127.0.0.1:1/episodes/e/v1")

    assert "real" not in variables.values()
    assert variables["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:1/episodes/e"
