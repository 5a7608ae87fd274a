"""An environment for `verifiers.load_environment`, which knows nothing of perstep."""

from difflib import SequenceMatcher

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI

ATLAS = {"Peru": "Lima", "Chad": "N'Djamena", "Laos": "Vientiane", "Fiji": "Suva", "Mali": "Bamako"}


def capital(country: str) -> str:
    """Return a country's capital."""
    return ATLAS.get(country, "unknown")


def said(completion):
    return completion[-1].content or "" if completion else ""


def exact(completion, answer):
    return float(said(completion) == answer)


def alike(completion, answer):
    return SequenceMatcher(None, said(completion), answer).ratio()


def broken(completion):
    raise OSError("the marker is away")


def shortest(completions):
    return [float(len(said(one)) == min(map(len, map(said, completions)))) for one in completions]


class Quiz(vf.MultiTurnEnv):
    """Asks three times, and rewards each step that is right."""

    async def env_response(self, messages, state):
        if messages[-1].content == "crash":
            raise vf.InfraError("the quiz is down")
        return [vf.UserMessage(content="Are you sure?")]

    async def add_trajectory_step(self, state, step):
        step["reward"] = exact(step["completion"], state["answer"]) or None
        await super().add_trajectory_step(state, step)


def load_environment(kind="single", extra=None, weight=1.0, judge=None):
    rows = [{"question": f'Name the capital of "{a}".', "answer": b} for a, b in ATLAS.items()]
    rubric = vf.Rubric(funcs=[exact, alike], weights=[0.75, 0.25])
    if extra:
        rubric.add_reward_func(globals()[extra], weight)
    if judge:
        rubric.add_class_object("judge", AsyncOpenAI(base_url=f"https://{judge}/v1", api_key="-"))
    common = {"dataset": Dataset.from_list(rows[:1]), "eval_dataset": Dataset.from_list(rows[1:])}
    if kind == "tools":
        return vf.ToolEnv(tools=[capital], rubric=rubric, **common)
    if kind == "quiz":
        return Quiz(max_turns=3, rubric=rubric, **common)
    return vf.SingleTurnEnv(rubric=rubric, **common)
