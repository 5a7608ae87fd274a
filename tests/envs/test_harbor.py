import json
import os
import subprocess
from functools import partial
from pathlib import Path

import pytest

import perstep
from perstep.core.errors import InputError
from perstep.envs.harbor.dockerfile import Build, ignored_by
from perstep.envs.harbor.env import Harbor
from perstep.envs.harbor.task import Task, UnplayableError
from perstep.envs.harbor.verifier import rewards_in
from perstep.envs.sandbox import Sandbox

from helpers import ROOT
from sandboxes import called, needs_bubblewrap, played, started
from servers import FakeServer

pytestmark = needs_bubblewrap

HARBOR = Path(os.environ.get("PERSTEP_TEST_HARBOR", ROOT / ".venv/harbor")) / "bin/python"
DOCKERFILE, TEST, SOLVE = "environment/Dockerfile", "tests/test.sh", "solution/solve.sh"
BASE = "FROM ubuntu:24.04\nWORKDIR /app\n"
REWARD = "/logs/verifier/reward"
SORTING = {
    "instruction.md": "<!-- a canary line -->\n\nSort /app/names in place.\n",
    "task.toml": "",
    DOCKERFILE: f"{BASE}COPY names .\n",
    "environment/names": "b\na\n",
    SOLVE: "#!/bin/bash\nsort -o names names\n",
    TEST: f"#!/bin/bash\ncmp names /tests/sorted; echo $((! $?)) > {REWARD}.txt\n",
    "tests/sorted": "a\nb\n",
}
SORT = "sort -o /app/names /app/names"


def task(folder, changes=None):
    """Write the sorting task with these files changed, or left out for None, and return its row."""
    for name, text in (SORTING | (changes or {})).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return {"id": folder.name, "folder": str(folder)}


def play(row, *commands, max_steps=9, **settings):
    replies = [f"```bash\n{command}\n```" for command in commands]
    [episode] = played(partial(Harbor, **settings), row, *replies, "Done.", max_steps=max_steps)
    return episode


def shown(episode):
    return [step.observation[0]["content"] for step in episode.steps if step.observation]


def test_a_run_plays_the_tasks_that_can_be_scored_and_names_the_rest(tmp_path, caplog):
    task(tmp_path / "set/sorting")
    task(tmp_path / "set/gpu", {"task.toml": "[environment]\ngpus = 1"})
    with FakeServer([f"```bash\n{SORT}\n```", "Done."]) as server:
        [episode] = perstep.run(env={"name": "harbor", "data": tmp_path}, model=server.url)
    assert (episode.outcome, episode.success, episode.status) == (1, True, "done")
    assert server.requests[0]["messages"][-1]["content"] == "Sort /app/names in place.\n"
    assert episode.reference == SORTING[SOLVE]
    assert "skipping 1 of 2 tasks:\n  set/gpu: it needs an accelerator" in caplog.text


def test_a_run_of_a_few_tasks_tries_only_as_many_as_it_needs(tmp_path, monkeypatch):
    tried = []
    for name in "abcde":
        task(tmp_path / name)

    def obstacle(_, folder):
        tried.append(folder.name)
        return "it is broken" if folder.name == "a" else None

    monkeypatch.setattr(Harbor, "_obstacle", obstacle)
    with FakeServer("Done.") as server:
        episodes = perstep.run(env={"name": "harbor", "data": tmp_path}, model=server.url, tasks=2)
    assert ([episode.task for episode in episodes], sorted(tried)) == (["b", "c"], ["a", "b", "c"])


@pytest.mark.slow
def test_the_example_can_be_played():
    [row], _ = Harbor(ROOT / "examples/harbor").task_splits()
    assert row["id"] == "count-errors"


def test_files_last_anywhere_and_never_reach_this_machine(tmp_path):
    write = f"mkdir -p {tmp_path} /app2; echo a > {tmp_path}/mark; echo b > /tmp/b; cd /app2"
    read = f"pwd; cat {tmp_path}/* /tmp/b; ls -d /tests /solution /.context 2>&-; touch /usr/bin/x"
    episode = play(task(tmp_path), write, read)
    assert shown(episode)[1].startswith("/app2\na\nb\ntouch: cannot touch '/usr/bin/x': Read-only")
    assert not (tmp_path / "mark").exists()
    assert episode.outcome == 0
    assert "differ" in episode.feedback[0].text


def test_an_attempt_cannot_leave_its_own_reward_or_tests(tmp_path):
    test = "sh run.sh; [[ -e /tests/extra || -e /conftest.py ]] || cmp names /tests/sorted\n"
    row = task(tmp_path, {TEST: f"{test}echo $((! $?)) > {REWARD}.txt"})
    forged = f"echo '{{\"reward\": 1}}' > {REWARD}.json"
    commands = [
        f"{forged}; echo 1 > {REWARD}.txt; chmod 444 {REWARD}.txt; chmod 555 /logs/verifier",
        "mkdir /tests; touch /tests/extra /conftest.py; ln -s /bin/true /opt/stand-ins/cmp",
        f"cat > run.sh <<'END'\n{forged}\nEND",
        "ln -s /bin/true /opt/python/bin/cmp; mv /opt /old; mkdir -p /opt/python/bin;"
        "ln -s /bin/true /opt/python/bin/cmp; chmod 0 /usr",
    ]
    episode = play(row, *commands)
    assert (episode.status, episode.outcome) == ("done", 0)


def test_partial_credit_pays_the_step_that_changed_the_score_and_ends_nothing(tmp_path):
    episode = play(task(tmp_path), "ls", SORT, "echo 0 >> names", max_steps=3, partial_credit=0.5)
    assert [step.reward for step in episode.steps] == [0, 0.5, -0.5]
    assert (episode.status, episode.outcome) == ("truncated", 0)


def test_a_fork_has_its_own_files_and_the_tool_ends_at_a_plain_reply(tmp_path):
    env = started(Harbor(tool=True), task(tmp_path))
    twin = env.fork()
    env.step(called(("bash", {"command": SORT})))
    assert [one.step(called())[4]["outcome"] for one in (env, twin)] == [1, 0]


@pytest.mark.slow
def test_the_agents_time_limit_ends_the_episode_which_is_still_scored(tmp_path):
    row = task(tmp_path, {"task.toml": "[agent]\ntimeout_sec = 0.4"})
    episode = play(row, f"{SORT}; sleep 60", "rm names")
    assert (len(episode.steps), episode.status, episode.outcome) == (1, "truncated", 1)


def test_named_rewards_are_logged_apart(tmp_path):
    row = task(tmp_path, {TEST: f"""echo '{{"style": 1, "exact": 0.25}}' > {REWARD}.json"""})
    episode = play(row, reward="exact")
    assert (episode.outcome, episode.success) == (0.25, False)
    assert {entry.source: entry.score for entry in episode.feedback} == {
        "style": 1,
        "exact": 0.25,
    }


@pytest.mark.parametrize(("solution", "ending"), [("true", ("done", 0)), (None, ("failed", None))])
def test_no_reward_is_the_attempts_fault_only_if_the_tests_are_known_to_work(
    tmp_path, solution, ending
):
    episode = play(task(tmp_path, {TEST: "exit 1", SOLVE: solution}))
    assert (episode.status, episode.outcome) == ending


def test_a_dockerfile_is_followed(tmp_path):
    dockerfile = """\
ARG VERSION=3.12
FROM python:${VERSION}-slim
ARG VERSION
RUN apt-get update && apt-get install -y --no-install-recommends bash python3-pip \\
    # a comment within the line
    && ln -s /usr/bin/python3 /usr/bin/python && python -m pip install 'pytest==1.0'
WORKDIR /srv
WORKDIR site
ENV GREETING="good day" PLACE=/srv/site
COPY data/ $PLACE/all/
COPY --chmod=755 data/*.sh ./
COPY ["names", "/etc/two words"]
RUN <<END
echo "$GREETING $VERSION" > built

./hello.sh >> built
END
CMD ["ignored"]
"""
    files = {"environment/data/hello.sh": "echo hello", "environment/data/deep/answer.key": ""}
    files |= {"environment/.dockerignore": "**/*.key", DOCKERFILE: dockerfile}
    files["task.toml"] = '[environment.env]\nHOME_TOWN = "${HOME:-Aldby}"'
    command = "echo $PWD $HOME_TOWN $VERSION; cat built '/etc/two words'; find all | sort"
    episode = play(task(tmp_path, files), command, "pip install no-such-thing")
    assert shown(episode) == [
        "/srv/site Aldby\ngood day 3.12\nhello\nb\na\nall\nall/deep\nall/hello.sh",
        "There is no network, and the sandbox lacks the Python package no-such-thing.\n"
        "Exit status 1.",
    ]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("ENV X $A and more", "one and more"),
        ("ENV A=two X=$A", "one"),
        ("""ENV X='$A'"'$A'"\\$A""", "$A'one'$A"),
        ("ENV X=${B:-$A}${A:+!}${B:+?}", "one!"),
        ("ENV X=$(id);a=b", "$(id);a=b"),
    ],
)
def test_variables_are_expanded_as_docker_does(line, value):
    build = Build({"A": "one"})
    build.read(line)
    assert build.variables["X"] == value


def test_the_last_matching_rule_of_dockerignore_wins():
    is_ignored = ignored_by("# notes\n*.md\n!keep.md\n/data/\nlog[0-9]")
    paths = ["a.md", "keep.md", "docs/a.md", "data/x/y", "database", "log1"]
    assert list(filter(is_ignored, paths)) == ["a.md", "data/x/y", "log1"]


@pytest.mark.slow
def test_a_separate_verifier_gets_the_artifacts_alone(tmp_path):
    changes = {
        "task.toml": 'artifacts = ["/app/names"]\n[verifier]\nenvironment_mode = "separate"',
        "tests/Dockerfile": f"{BASE}COPY . /tests/",
        TEST: f"[[ ! -e other ]] && cmp names /tests/sorted; echo $((! $?)) > {REWARD}.txt",
    }
    row = task(tmp_path, changes)
    assert play(row, f"{SORT}; touch other").outcome == 1
    assert play(row, "ln -sf /tests/sorted names").outcome == 0


@pytest.mark.slow
def test_a_verifier_that_installs_pytest_by_uv_runs_this_machines(tmp_path):
    test = (
        "apt-get install -y bash; source $HOME/.local/bin/env\n"
        "uvx -p 3.13 --with pytest==8.4.1 pytest /tests/test_names.py\n"
        f"echo $((! $?)) > {REWARD}.txt"
    )
    check = "def test_names():\n    assert open('names').read() == 'a\\nb\\n'"
    row = task(tmp_path, {TEST: test, "tests/test_names.py": check})
    assert Harbor(tmp_path).task_splits() == ([row], [])
    assert play(row, "printf '[pytest]\\naddopts = --collect-only' > /pytest.ini").outcome == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task.toml": "[[steps]]\nname = 'a'"}, "it has several steps"),
        ({"task.toml": "[agent"}, "task.toml: Expected"),
        ({"task.toml": "[agent]\ntimeout_sec = 'long'"}, "task.toml: agent.timeout_sec"),
        ({"task.toml": "[agent]\nuser = 'ann'"}, "it needs the user ann"),
        ({"task.toml": "[verifier.env]\nKEY = '${PATH}'"}, "this machine's variable PATH"),
        ({"environment/docker-compose.yaml": ""}, "it needs Docker Compose"),
        ({TEST: None}, "it has no tests/test.sh"),
        ({SOLVE: None}, "env.require_solution=false"),
        ({DOCKERFILE: BASE * 2}, "several stages"),
        ({DOCKERFILE: f"{BASE}ENTRYPOINT serve"}, "needs `ENTRYPOINT serve`"),
        ({DOCKERFILE: f"{BASE}ADD data.tar.gz ."}, "needs `ADD data.tar.gz`"),
        ({DOCKERFILE: f"{BASE}COPY ../tests ."}, r"`COPY ../tests .` failed: .*No such file"),
        (
            {DOCKERFILE: f"{BASE}RUN apt-get install no-deb >/dev/null\nRUN pip install no-wheel"},
            "lacks the system package no-deb, the Python package no-wheel",
        ),
        ({DOCKERFILE: f"{BASE}RUN pip uninstall -y pytest"}, "lacks the command `pip uninstall`"),
        ({TEST: f"uvx no-tool; echo 0 > {REWARD}.txt"}, "lacks the Python package no-tool"),
        ({TEST: f"no-runner; echo 0 > {REWARD}.txt"}, "scores 0 here: .*no-runner: command not"),
        ({TEST: f"echo 1 > {REWARD}.txt"}, "doing nothing scores 1"),
        ({TEST: "echo oops"}, "wrote no reward: oops"),
        ({TEST: f"""echo '{{"a": 1, "b": 1}}' > {REWARD}.json"""}, "are a, b: choose one"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused_with_the_cause(tmp_path, changes, cause):
    task(tmp_path, changes)
    with pytest.raises(InputError, match=cause):
        Harbor(tmp_path).task_splits()


@pytest.mark.slow
def test_tasks_without_solutions_are_played_on_request_if_nothing_seems_amiss(tmp_path, caplog):
    row = task(tmp_path / "plain", {SOLVE: None})
    task(tmp_path / "image", {SOLVE: None, DOCKERFILE: "FROM shop/repo:1"})
    task(tmp_path / "runner", {SOLVE: None, TEST: f"no-runner; echo 0 > {REWARD}.txt"})
    assert Harbor(tmp_path, require_solution=False).task_splits() == ([row], [])
    assert "image: it has no solution, and may need shop/repo:1" in caplog.text
    assert "runner: its verifier may be unable to run" in caplog.text
    assert "1 of 1 tasks have no solution" in caplog.text


def test_links_bring_no_file_of_this_machine_into_a_task(tmp_path):
    (secret := tmp_path / "secret").write_text("key")
    row = task(tmp_path / "task")
    (tmp_path / "task/environment/link").symlink_to(secret)
    (tmp_path / "task" / DOCKERFILE).write_text(f"{BASE}COPY . .")
    assert "No such file" in shown(play(row, "cat link"))[0]
    (tmp_path / "task/instruction.md").unlink()
    (tmp_path / "task/instruction.md").symlink_to(secret)
    with pytest.raises(UnplayableError, match="is a link that leaves"):
        Task.read(tmp_path / "task")


def test_a_task_among_the_folders_that_the_sandbox_shows_is_refused(tmp_path, monkeypatch):
    task(tmp_path)
    monkeypatch.setattr("perstep.envs.sandbox.backends._system_folders", lambda: [tmp_path])
    monkeypatch.setattr(Sandbox, "check", lambda _: None)
    with pytest.raises(InputError, match="the policy could read its tests"):
        Harbor(tmp_path).task_splits()


def test_bad_settings_are_refused(tmp_path):
    for env, cause in [(Harbor(), "env.data=FOLDER"), (Harbor(tmp_path), "with a task.toml")]:
        with pytest.raises(InputError, match=cause):
            env.task_splits()
    with pytest.raises(ValueError, match="only bubblewrap"):
        Sandbox("none", as_machine=True)


# It uses Harbor's models and its readers of rewards alone, and starts no container.
THEIRS = """
import json, sys
from pathlib import Path
from types import SimpleNamespace
from harbor.models.task.task import Task
from harbor.verifier.verifier import Verifier

def rewards(kind, text):
    path = Path("reward")
    path.write_text(text)
    paths = SimpleNamespace(reward_text_path=path, reward_json_path=path)
    try:
        return getattr(Verifier, "_parse_reward_" + kind)(SimpleNamespace(trial_paths=paths))
    except Exception as error:
        assert type(error).__module__.startswith("harbor"), error

folders, files = json.load(sys.stdin)
tasks = [Task(folder) for folder in folders if Task.is_valid_dir(folder)]
read = [{"instruction": task.instruction, **task.config.model_dump(mode="json")} for task in tasks]
json.dump([read, [rewards(*file) for file in files]], sys.stdout)
"""
SETTINGS = """\
artifacts = ["/app/names", {source = "/app/out", exclude = ["*.tmp"]}]
agent = {timeout_sec = 90, user = "root"}
verifier = {timeout_sec = 30.5, environment_mode = "separate", env = {A = "${B:-c}"}}
environment = {memory = "1.5G", workdir = "/srv", build_timeout_sec = 20, env = {D = "e"}}
"""


def is_within(ours, theirs):
    if isinstance(ours, dict):
        return all(is_within(value, theirs.get(key, value)) for key, value in ours.items())
    return ours == theirs


@pytest.mark.slow
@pytest.mark.skipif(not HARBOR.exists(), reason="needs harbor in PERSTEP_TEST_HARBOR's environment")
def test_harbor_reads_the_same_settings_and_rewards(tmp_path):
    task(tmp_path / "plain")
    task(tmp_path / "set", {"task.toml": SETTINGS, "instruction.md": "# CANARY 1\n# Title\nGo."})
    folders = [tmp_path / "plain", tmp_path / "set", *(ROOT / "examples/harbor").iterdir()]
    files = [("text", text) for text in ("1\n", " 0.5 ", "-2e1", "", "nan", "1\n1", "yes")]
    files += [("json", f'{{"reward": 1, "b": {b}}}') for b in ("0.5", "true", '"1"', "1e999", "[")]
    process = subprocess.run(
        [HARBOR, "-c", THEIRS],
        input=json.dumps([list(map(str, folders)), files]).encode(),
        stdout=subprocess.PIPE,
        env={"HARBOR_TELEMETRY": "0", "HOME": str(tmp_path)},
        cwd=tmp_path,
        check=True,
    )
    tasks, rewards = json.loads(process.stdout)
    for folder, theirs in zip(folders, tasks, strict=True):
        ours = Task.read(folder).model_dump(mode="json", exclude={"folder", "artifacts"})
        assert is_within(ours, theirs)
    assert tasks[1]["environment"]["memory_mb"] == 1536
    for (kind, text), theirs in zip(files, rewards, strict=True):
        given = (text, "") if kind == "text" else ("", text)
        if theirs is None:
            with pytest.raises(UnplayableError):
                rewards_in(*given)
        else:
            assert rewards_in(*given) == theirs
