"""The task generators of reasoning-gym."""

import ast
from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any, Self

from perstep.core.errors import needs_extras
from perstep.envs.adapters import games
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.base import Result, Start, require_no_tasks
from perstep.envs.replies import words

SYSTEM = "Solve the problem. End with the answer alone, written as <answer>...</answer>."
MAX_BITS = 100_000

_FUNCTIONS = frozenset(
    "Abs abs acos asin atan cos cosh cot csc exp ln log sec sin sinh sqrt tan tanh".split()
)


class ReasoningGym:
    """One generated question, scored by the package."""

    def __init__(self, id: str, kwargs: dict[str, Any] | None = None) -> None:
        self._id, self._kwargs = id, kwargs or {}

    def preflight(self, tasks: Sequence[Any]) -> None:
        require_no_tasks(tasks, "reasoning-gym")
        self.reset(seed=0, options={})

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        with needs_extras():
            from reasoning_gym import factory
        games.require_known(self._id, factory.DATASETS, "reasoning-gym")
        self._seed, dice = seed, EpisodeRNG(seed)
        with games.making(self._id):
            settings = deepcopy(self._kwargs)
            self._tasks = dice.call(factory.create_dataset, self._id, size=1, seed=seed, **settings)
        self._item = dice.call(self._tasks.__getitem__, 0)
        reference = None if self._item["answer"] is None else {"answer": self._item["answer"]}
        return self._item["question"], {"system": SYSTEM, "reference": reference}

    def step(self, action: str) -> Result:
        from reasoning_gym.utils import extract_answer

        reply = words(action)
        tagged = extract_answer(reply)
        score, is_read = self._judged(answer := reply if tagged is None else tagged)
        verdict = "That is right." if score >= 1 else "That is not right."
        info = {"outcome": score, "answer": answer, "valid": is_read, "feedback": verdict}
        return None, 0.0, True, False, info

    def fork(self) -> Self:
        return copy(self)

    def _judged(self, answer: str) -> tuple[float, bool]:
        """Return an answer's score, and whether the scorer could read it."""
        is_safe = can_score(self._tasks.score_answer, answer)
        try:
            return self._score(answer if is_safe else "?"), is_safe
        except Exception:  # some scorers raise at an answer of the wrong form
            self._score(self._item["answer"])  # one that is broken raises again
            return 0.0, False

    def _score(self, answer: str | None) -> float:
        return float(
            EpisodeRNG(self._seed).call(self._tasks.score_answer, answer, deepcopy(self._item))
        )


def can_score(scorer: Any, answer: str) -> bool:
    """Say whether an answer is mere data to a scorer. Several of them run it as Python."""
    uses = set(scorer.__code__.co_names)
    reads_formulas = bool(uses & {"parse_expr", "sympify"})
    if not reads_formulas and "eval" not in uses:
        return True
    try:
        tree = ast.parse(answer, mode="eval").body
        return _bits(tree) < MAX_BITS if reads_formulas else all(map(_is_data, ast.walk(tree)))
    except SyntaxError:
        return not reads_formulas  # `eval` will refuse it too, but SymPy may not
    except (ValueError, MemoryError, RecursionError):
        return False


def _is_data(node: ast.AST) -> bool:
    kinds = ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.UnaryOp, ast.USub
    return isinstance(node, kinds)


def _bits(node: ast.expr) -> int:
    """Bound the size of a formula's value, so that 9**9**9 is never worked out.

    What is not arithmetic on numbers, short names and the usual functions has `MAX_BITS`.
    """
    match node:
        case ast.Constant(value=int() | float() as number) if number < 1e100:
            return max(int(number).bit_length(), 1)
        case ast.Name(id=name) if len(name) <= 2:
            return 1
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return _bits(node.operand)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.FloorDiv()):
            return _bits(node.left) + _bits(node.right)
        case ast.BinOp(op=ast.Pow()):
            return _bits(node.left) << min(_bits(node.right), 20)
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            return sum(_bits(argument) for argument in node.args)
    return MAX_BITS
