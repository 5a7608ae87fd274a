"""tau2-bench as an environment. PERSTEP_TEST_TAU2 names a virtual environment that has it."""

import json
import os
from contextlib import ExitStack

import httpx
import pytest

import perstep
from perstep.api.running import estimate
from perstep.core.errors import InputError
from perstep.core.threads import on_caller
from perstep.judges.blame import blame
from perstep.models.base import Model
from perstep.models.usage import OverBudgetError, StopError
from perstep.rollout.environment import EnvError
from perstep.serve import interpreter
from perstep.serve.harnesses import tau2, tau2_runner
from perstep.serve.harnesses.tau2 import Tau2

from servers import FakeServer, error

PYTHON = os.environ.get("PERSTEP_TEST_TAU2")
STOP = "###STOP###"
FINISH = {
    "name": "update_task_status",
    "arguments": {"task_id": "task_1", "status": "completed"},
}
TASK = {
    "id": "finish",
    "user_scenario": {"instructions": "Have task_1 marked as completed."},
    "evaluation_criteria": {"actions": [{"action_id": "a"} | FINISH]},
}


def calling(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": text}}
    return {"content": None, "tool_calls": [call]}


def task(**criteria):
    return TASK | {"evaluation_criteria": TASK["evaluation_criteria"] | criteria}


def scores(of):
    return {entry.source: entry.score for entry in of.feedback}


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *replies, **options: stack.enter_context(FakeServer(list(replies), **options))


@pytest.fixture
def play(serve, tmp_path):
    def play(agent, user, row=TASK, env=None, **settings):
        (data := tmp_path / "tasks.json").write_text(json.dumps([row]))
        url = user if isinstance(user, str) else serve(*user).url
        given = {"name": "tau2", "domain": "mock", "user": url, "data": data, "python": PYTHON}
        model = agent if isinstance(agent, str) else serve(*agent).url
        [episode] = perstep.run(env=given | (env or {}), model=model, **settings)
        return episode

    return play


class TestWithoutThePackage:
    @pytest.fixture(autouse=True)
    def _one_exchange(self, monkeypatch):
        """Stand in for the runner: the user speaks, the agent answers, and `self.run` results."""
        self.run = {"ending": "user_stop", "score": {"reward": 1.0}, "news": []}

        async def simulate(python, function, settings, row, base_url):
            async def ask(role, text):
                body = {"messages": [{"role": "user", "content": text}], "metadata": {"news": []}}
                answer = (await http.post(f"{base_url}{role}/chat/completions", json=body)).json()
                if "error" in answer:
                    raise EnvError(answer["error"]["message"])
                return answer["id"], answer["choices"][0]["message"]["content"]

            async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as http:
                _, opening = await ask("/roles/user", "Hi!")
                reply, _ = await ask("", opening)
                await ask("/roles/judge", "Was it polite?")
            made = [("assistant", "a"), ("assistant", "b"), ("user", "c")]
            return self.run | {"matches": [[reply, *call] for call in made]}

        monkeypatch.setattr(interpreter, "call", simulate)
        monkeypatch.setattr(interpreter, "call_now", lambda *_: None)

    def test_only_the_agents_replies_are_steps(self, play, serve):
        user, judge = serve("Finish it."), serve("{}")
        episode = play(["Done."], user.url, env={"judge": judge.url})
        assert episode.messages == [{"role": "user", "content": "Finish it."}]
        assert [step.text for step in episode.steps] == ["Done."]
        assert [body["temperature"] for body in user.requests + judge.requests] == [0, 0]
        assert (episode.outcome, episode.status) == (1, "done")
        assert episode.reference == {"actions": [FINISH], "outputs": []}

    def test_expected_calls_are_feedback_and_no_reward(self, play):
        [step] = play(["Done."], ["Finish it."]).steps
        assert [(f.target, f.score) for f in step.feedback] == [("action", 2), ("observation", 1)]
        assert step.reward == 0

    def test_each_factor_of_the_reward_is_a_source(self, play):
        checks = [
            {"met": True, "justification": "Said 7."},
            {"met": False, "justification": "Never said 8."},
        ]
        factors = {"DB": 1.0, "COMMUNICATE": 0.0}
        self.run["score"] = {"reward": 0, "reward_breakdown": factors, "communicate_checks": checks}
        episode = play(["Done."], ["Finish it."])
        assert episode.success is False
        said = [(part.source, part.score, part.text) for part in episode.reward_parts]
        assert said == [("database", 1, None), ("communication", 0, "Never said 8.")]

    @pytest.mark.parametrize(
        ("ending", "status"), [("max_steps", "truncated"), ("agent_error", "done")]
    )
    def test_the_agents_own_faults_are_scored(self, play, ending, status):
        self.run |= {"ending": ending, "score": {"reward": 0.0}}
        episode = play(["Done."], ["Finish it."])
        assert (episode.status, episode.outcome) == (status, 0)

    def test_the_users_fault_is_not_scored(self, play):
        self.run |= {"ending": "user_error", "score": {"reward": 0.0}}
        with pytest.raises(InputError, match="could be played: the simulated user wrote"):
            play(["Done."], ["Finish it."])

    def test_the_users_key_goes_to_its_server_alone(self, play, serve, monkeypatch):
        monkeypatch.setenv("USERS_KEY", "a-key-of-the-user")
        user = serve("Finish it.", key="a-key-of-the-user")
        episode = play(["Done."], f"{user.url}#fake,key_env=USERS_KEY")
        assert episode.success
        assert "a-key-of-the-user" not in episode.model_dump_json()

    def test_max_cost_bounds_the_user(self, play, serve):
        free, user = f"{serve('Done.').url}#fake,input_price=0,output_price=0", serve("Finish it.")
        with pytest.raises(OverBudgetError):
            play(free, f"{user.url}#fake,input_price=1e6,output_price=1e6", max_cost=1)
        assert not user.requests

    def test_a_user_whose_key_is_refused_stops_the_run(self, play):
        with pytest.raises(StopError):
            play(["Done."], [error(401)])

    def test_a_local_user_plays_in_one_run_after_another(self, play, monkeypatch):
        class Local(Model):
            async def generate(self, request):
                return await on_caller(lambda: perstep.Step(action="Finish it."))

        monkeypatch.setattr(tau2, "open_model", lambda _: Local())
        assert [play(["Done."], "local", step_timeout=30).outcome for _ in range(2)] == [1, 1]

    def test_no_model_is_a_default(self, serve):
        with pytest.raises(InputError, match=r"env\.user"):
            perstep.run(env={"name": "tau2", "domain": "retail"}, model=serve("Done.").url)
        with pytest.raises(InputError, match="embeddings"):
            Tau2("banking_knowledge", serve("Hello.").url)

    def test_another_package_of_that_name_is_refused_unimported(self, tmp_path, monkeypatch):
        (tmp_path / "tau2").mkdir()
        (tmp_path / "tau2" / "__init__.py").write_text("raise SystemExit")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(ImportError, match="PyPI is another project"):
            tau2_runner.tasks({"domain": "retail"}, None)


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="PERSTEP_TEST_TAU2 names no environment with tau2-bench")
class TestWithThePackage:
    def test_a_success(self, play):
        agent = [calling(**FINISH), calling(**FINISH), "Done."]
        episode = play(agent, ["Finish task_1.", f"Thanks. {STOP}"])
        assert episode.outcome == 1
        assert scores(episode) == {"database": 1, "communication": 1}
        assert list(map(scores, episode.steps)) == [{"expected_calls": 1}, {}, {}]
        assert episode.steps[-1].observation == [{"role": "user", "content": f"Thanks. {STOP}"}]
        assert all(step.context is None for step in episode.steps)

    def test_blame_finds_the_wrong_call(self, play):
        wrong = calling("update_task_status", {"task_id": "task_1", "status": "pending"})
        episode = play(["Which one?", wrong, "Done."], ["Finish it.", "task_1.", STOP])
        [found] = blame([episode])
        assert (episode.outcome, found.step, found.cause) == (0, 1, "wrong argument")

    def test_a_call_that_failed_is_not_an_expected_one(self, play):
        episode = play([calling("update_task_status", {}), "Done."], ["Finish it.", STOP])
        assert list(map(scores, episode.steps)) == [{}, {}]

    @pytest.mark.parametrize("reply", [" ", calling("get_users", "{"), calling("get_users", "[]")])
    def test_a_reply_that_tau2_cannot_read_scores_0(self, play, reply):
        episode = play(["Which one?", reply], ["Finish it."])
        assert (episode.status, episode.outcome, blame([episode])[0].step) == ("done", 0, 1)

    @pytest.mark.parametrize(
        ("reply", "options", "ending"),
        [
            (calling("fly", {}), {"max_errors": 2}, "too_many_errors"),
            ("Which one?", {"max_steps": 4}, "max_steps"),
        ],
    )
    def test_tau2s_limits_score_0(self, play, reply, options, ending):
        episode = play([reply], ["Finish it."], env={"options": options})
        assert (episode.status, episode.outcome, len(episode.steps)) == ("truncated", 0, 2)
        assert episode.steps[-1].meta["termination"] == ending

    def test_the_runs_limit_scores_0_and_faults_no_reply(self, play):
        episode = play([calling(**FINISH)], ["Finish it."], max_steps=1)
        assert (episode.status, episode.outcome) == ("truncated", 0)
        assert list(map(scores, episode.steps)) == [{"expected_calls": 1}]

    @pytest.mark.parametrize(
        ("user", "reason"),
        [
            (["Finish it.", " "], "empty or malformed"),
            (["Finish it.", error(400, "no such thing")], "no such thing"),
            ([STOP], "before the agent's turn"),
        ],
    )
    def test_a_user_that_breaks_fails_the_episode(self, play, user, reason):
        with pytest.raises(InputError, match=f"could be played: .*{reason}"):
            play(["Which one?"], user)

    def test_the_users_calls_are_recorded_but_not_shown(self, play, serve):
        agent = serve("Look at your notifications.", "Good.")
        look = {"action_id": "a", "name": "check_notifications", "arguments": {}}
        user = ["Help.", calling("check_notifications", {}), "There are none.", STOP]
        first, second = play(agent.url, user, task(actions=[look | {"requestor": "user"}])).steps
        assert [message["role"] for message in first.observation] == ["user", "tool", "user"]
        assert [entry.target for entry in first.feedback] == ["observation"]
        assert "check_notifications" not in json.dumps([agent.requests, second.context])

    def test_the_judge_decides_assertions(self, play, serve):
        row = task(nl_assertions=["It is polite."], reward_basis=["DB", "NL_ASSERTION"])
        verdict = {"expectedOutcome": "It is polite.", "metExpectation": False, "reasoning": "No."}
        judge = serve(f"```json\n{json.dumps({'results': [verdict]})}\n```", "I would say so.")
        agent, user = [calling(**FINISH), "Done."], ["Finish it.", STOP]
        episode = play(agent, user, row, env={"judge": judge.url})
        assert (episode.outcome, scores(episode)) == (0, {"database": 1, "nl_assertions": 0})
        with pytest.raises(InputError, match="did not answer in JSON"):
            play(agent, user, row, env={"judge": judge.url})

    @pytest.mark.parametrize(
        ("domain", "split", "sizes"),
        [("retail", None, [74, 40]), ("retail", "base", [114, 0]), ("mock", None, [10, 0])],
    )
    def test_its_own_splits(self, serve, domain, split, sizes):
        env = Tau2(domain, serve("Hello.").url, split=split, python=PYTHON)
        assert list(map(len, env.task_splits())) == sizes

    def test_a_dry_run_asks_no_model(self, serve):
        server = serve("Hello.")
        env = {"name": "tau2", "domain": "mock", "user": server.url, "python": PYTHON}
        assert estimate(env=env, model=server.url, tasks=1).episodes == 1
        assert not server.requests

    def test_bad_input_is_refused_before_any_call(self, play):
        with pytest.raises(InputError, match="must be one of mock, airline, retail"):
            play(["Done."], ["Hello."], env={"domain": "shop"})
        with pytest.raises(InputError, match="task 1 is not a task of tau2-bench: user_scenario"):
            play(["Done."], ["Hello."], {"id": "x"})
