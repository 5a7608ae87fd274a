"""Exact values, for an environment that lists its `transitions`."""

import asyncio
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perstep.core import threads
from perstep.core.arrays import Floats
from perstep.core.episode import Episode, Message, canonical
from perstep.core.errors import InputError
from perstep.core.loading import describe
from perstep.core.protocols import Action
from perstep.credit.batch import Pool
from perstep.rollout.environment import Answer, EnvError, checked
from perstep.rollout.play import opening
from perstep.rollout.tasks import Task

MAX_STATES = 20_000
PATIENCE = 600.0  # seconds, for one async call
ROUNDING = 1e-5  # by which `step` and `transitions` may differ in what they pay

ADVICE = "Make them agree, or set exact=false."


class Prompt(NamedTuple):
    """What a policy with no history is shown in a state."""

    messages: list[Message]
    choices: Sequence[str]


class Result(NamedTuple):
    """One way in which a move can go."""

    paid: float
    state: int | None  # None where the episode ends


@dataclass(frozen=True)
class Rules:
    """Every state of one task, the start first, and every move: a state with one of its choices."""

    states: dict[str, int]
    prompts: list[Prompt]
    moves: dict[tuple[int, str], int]
    origin: Pool  # of each move
    reward: Floats  # expected, of each move
    chances: Any  # a sparse matrix, from moves to the states where play goes on
    results: list[list[tuple[float, Result]]]  # of each move, with their chances

    def solve(self, policy: Floats | None, horizon: int) -> tuple[Floats, Floats]:
        """Return Q[t, move] = r + Σ p V[t + 1, next] and V[t, state] = Σ policy Q, or max Q.

        `policy` has each move's probability in its state. With None, it is the best there is.
        """
        q, v = np.zeros((horizon, len(self.moves))), np.zeros((horizon + 1, len(self.states)))
        firsts = np.flatnonzero(np.diff(self.origin, prepend=-1))
        for t in reversed(range(horizon)):
            q[t] = self.reward + self.chances @ v[t + 1]
            best = policy is None
            v[t] = (np.maximum if best else np.add).reduceat(q[t] * (1 if best else policy), firsts)
        return q, v

    def advantages(self, episodes: Iterable[Episode], policy: Floats, horizon: int) -> Floats:
        """Return Q - V for each step."""
        q, v = self.solve(policy, horizon)
        played = self.played(episodes, horizon)
        return np.array([q[t, move] - v[t, self.origin[move]] for t, move, _ in played])

    def played(
        self, episodes: Iterable[Episode], horizon: int
    ) -> Iterator[tuple[int, int, Result]]:
        """Yield each step's index, move and result, which must be among those listed."""
        for episode in episodes:
            states = [self.states.get(step.state or "", -1) for step in episode.steps]
            for t, step in enumerate(episode.steps):
                if (move := self.moves.get((states[t], step.text))) is None:
                    raise InputError(
                        f"step took {step.text!r:.40} in the state {step.state!r:.60}, "
                        f"which transitions never leads to. {ADVICE}"
                    )
                ends = t + 1 == len(states)
                paid = step.reward + ends * (episode.outcome or 0.0)
                result = Result(paid, None if ends else states[t + 1])
                if not any(_same(result, r, t + 1 == horizon) for _, r in self.results[move]):
                    led = "ended" if ends else f"led to {episode.steps[t + 1].state!r:.60}"
                    raise InputError(
                        f"in the state {step.state!r:.60}, step({step.text!r:.40}) paid {paid:g} "
                        f"and {led}, which transitions does not list. {ADVICE}"
                    )
                yield t, move, result


def _same(played: Result, listed: Result, at_limit: bool) -> bool:
    same_pay = math.isclose(played.paid, listed.paid, rel_tol=ROUNDING)
    return same_pay and (at_limit or played.state == listed.state)


def rules_of(env: Any, task: Task) -> Rules:
    """Follow `env.transitions(state, action)`, a list of chances and `step` results, from reset."""
    try:
        return _explore(env, task)
    except EnvError as error:
        raise InputError(str(error)) from error
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"listing the transitions raised {describe(error)}") from error


def _explore(env: Any, task: Task) -> Rules:
    from scipy.sparse import coo_array

    result = _awaited(env.reset(seed=task.seed, options={"task": deepcopy(task.data), "sample": 0}))
    start = checked("reset", result, Action(""))
    if start.info.state is None or not start.info.choices:
        raise InputError("transitions needs a 'state' and 'choices' in the info of reset")
    system = [message for message in opening(start) if message["role"] == "system"]
    states, queue = {canonical(start.info.state): 0}, [result[-1]["state"]]
    prompts = [Prompt(opening(start), start.info.choices)]
    moves: dict[tuple[int, str], int] = {}
    rewards, edges, results = [], [], list[list[tuple[float, Result]]]()
    for number, state in enumerate(queue):
        for choice in dict.fromkeys(prompts[number].choices):
            move = moves[number, choice] = len(moves)
            outcomes = _outcomes(env, state, choice)
            rewards.append(sum(chance * _paid(answer) for chance, answer, _ in outcomes))
            results.append([])
            for chance, answer, after in outcomes:
                if answer.terminated or answer.truncated:
                    results[move].append((chance, Result(_paid(answer), None)))
                    continue
                if (key := canonical(answer.info.state)) not in states:
                    states[key] = len(queue)
                    queue.append(after)
                    choices = answer.info.choices or prompts[number].choices
                    prompts.append(Prompt([*system, *answer.observation], choices))
                edges.append((chance, move, states[key]))
                results[move].append((chance, Result(_paid(answer), states[key])))
        if len(queue) > MAX_STATES:
            raise InputError(f"transitions leads to over {MAX_STATES:,} states: set exact=false")
    weights, *places = np.array(edges).reshape(-1, 3).T
    chances = coo_array(
        (weights, np.array(places, np.intp)), shape=(len(moves), len(states))
    ).tocsr()
    origin = np.array([state for state, _ in moves], dtype=np.intp)
    return Rules(states, prompts, moves, origin, np.array(rewards), chances, results)


def _outcomes(env: Any, state: Any, choice: str) -> list[tuple[float, Answer, Any]]:
    """Return each result that a move can have: its chance, the answer, and its own `state`."""
    listed = list(_awaited(env.transitions(state, Action(choice))))
    if abs((whole := sum(chance for chance, _ in listed)) - 1) > 1e-6:
        raise InputError(f"the chances of transitions({state!r:.40}, {choice!r}) sum to {whole:g}")
    return [
        (chance, checked("transitions", result, Action(choice)), result[-1].get("state"))
        for chance, result in listed
        if chance > 0
    ]


def _awaited(result: Any) -> Any:
    async def wait() -> Any:
        return await asyncio.wait_for(result, PATIENCE)

    return threads.run(wait(), PATIENCE) if inspect.isawaitable(result) else result


def _paid(answer: Answer) -> float:
    ended = answer.terminated or answer.truncated
    return (answer.reward or 0.0) + ended * (answer.info.outcome or 0.0)
