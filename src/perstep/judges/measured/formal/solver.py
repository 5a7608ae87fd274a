"""What an episode has stated so far, kept in Z3."""

import re
from fractions import Fraction
from typing import Any

from perstep.core.errors import needs_extras
from perstep.judges.measured.formal.arithmetic import RELATIONS
from perstep.judges.measured.formal.claims import Claim
from perstep.judges.measured.formal.terms import OPERATORS, Operation, Term, variables

with needs_extras():
    import z3

EFFORT = 100_000  # Z3's own count of its work, which is the same on every machine
TIMEOUT_MS = 2000
MAX_FACTS = 40
MAX_SCRIPT = 20_000

_WORD = re.compile(r"[()]|[^\s()]+")
_PLAIN = re.compile(r"[()]|[a-zA-Z0-9+*/=<>.?-][\w+*/=<>.?-]*", re.ASCII)
_STATING = {"assert", "declare-const", "declare-fun", "declare-sort"}
_IDLE = {"check-sat", "exit", "get-model", "get-value", "set-logic"}


class Facts:
    """Relations between real variables. Each method says True, False, or None for undecided."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._facts: list[tuple[set[str], Any]] = []
        self._script: list[str] = []

    def check(self, claim: Claim) -> bool | None:
        """Say whether a claim follows from the facts or contradicts them. If neither, adopt it."""
        names = variables(claim.left.term) | variables(claim.right.term)
        stated = RELATIONS[claim.relation](*map(self._real, (claim.left.term, claim.right.term)))
        known = [fact for _, fact in self._facts]
        if self._satisfiable([*known, z3.Not(stated)]) is False:
            return True
        if (possible := self._satisfiable([*known, stated])) is False:
            self.forget(names)  # so that one slip is blamed once
            return False
        if possible:
            self._facts = [*self._facts, (names, stated)][-MAX_FACTS:]
        return None

    def forget(self, names: set[str] | None = None) -> None:
        """Drop the facts about these variables, or all."""
        self._facts = [fact for fact in self._facts if names and not names & fact[0]]

    def check_script(self, script: str) -> bool | None:
        """Say whether an SMT-LIB script's assertions can hold, with those of earlier scripts."""
        commands = _commands(script)
        if not commands or not any(command.startswith("( assert") for command in commands):
            self._script += commands or []
            return None
        whole = list(dict.fromkeys([*self._script, *commands]))
        try:
            stated = z3.parse_smt2_string("\n".join(whole), ctx=self._context)
        except z3.Z3Exception:
            return None
        possible = self._satisfiable(list(stated))
        self._script = [c for c in whole if possible or c in self._script or "( assert" not in c]
        return possible

    def follows(self, script: str) -> bool:
        """Say whether a script's last assertion follows from the others, or raise `ValueError`."""
        if (commands := _commands(script)) is None:
            raise ValueError("it may only declare and assert, in balanced brackets")
        try:
            stated = list(z3.parse_smt2_string("\n".join(commands), ctx=self._context))
        except z3.Z3Exception as error:
            raise ValueError(str(error)) from error
        if not stated:
            raise ValueError("it asserts nothing")
        *given, conclusion = stated
        if self._satisfiable(given) is False:
            raise ValueError("what is given contradicts itself")
        if (can_fail := self._satisfiable([*given, z3.Not(conclusion)])) is None:
            raise ValueError("it is too hard to decide")
        return not can_fail

    def _satisfiable(self, formulas: list[Any]) -> bool | None:
        solver = z3.SimpleSolver(ctx=self._context)
        solver.set(rlimit=EFFORT, timeout=TIMEOUT_MS)
        solver.add(*formulas)
        result = solver.check()
        return None if result == z3.unknown else bool(result == z3.sat)

    def _real(self, term: Term) -> Any:
        if isinstance(term, Operation):
            return OPERATORS[term.operator](self._real(term.left), self._real(term.right))
        if isinstance(term, str):
            return z3.Real(term, self._context)
        return z3.RealVal(str(Fraction(term)), self._context)


def new_context() -> Any:
    """Return a context, which the `Facts` of one thread may share."""
    return z3.Context()


def _commands(script: str) -> list[str] | None:
    """Return a script's declarations and assertions, or None if it does anything more.

    Z3's parser would run any command, and some read or write files. So it is given only these,
    spelt again from plain words.
    """
    words = _WORD.findall(re.sub(r";.*", "", script))
    if len(script) > MAX_SCRIPT or not all(map(_PLAIN.fullmatch, words)):
        return None
    commands, start, depth = [], 0, 0
    for end, word in enumerate(words, 1):
        depth += (word == "(") - (word == ")")
        if depth <= 0:
            command, start = words[start:end], end
            if depth or len(command) < 3 or command[1] not in _STATING | _IDLE:
                return None
            commands += [" ".join(command)] * (command[1] in _STATING)
    return None if depth else commands
