"""The judge of Python code that may still be being written. The code is compiled, never run."""

import io
import re
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from perstep.core.decision import decisions
from perstep.core.episode import Episode, content_of
from perstep.envs.replies import PYTHON, blocks
from perstep.judges.finding import FAULT, Found, finding, quote
from perstep.judges.gaps import unscored

LONGEST = 2**18  # characters of one block

_FILLER = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT)
_INDENTED = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*[ \t]+[^\s#]")


class _Statement(NamedTuple):
    indent: str
    first: str
    last: str


def syntax(episodes: list[Episode]) -> Iterator[Found]:
    """Fault the first step of a turn after which a ```python block can no longer compile.

    A block that the turn has yet to close is sealed first, as in generative compilation.
    """
    too_long = []
    for episode in episodes:
        is_faulted = False
        for decision in decisions(episode):
            is_faulted &= decision.opening is not None
            text, step = content_of(decision.reply()), decision.step
            is_last = step is episode.steps[-1]
            goes_on = not decision.ends_turn or (
                is_last and episode.status == "open" and not step.observation
            )
            for code, start in [] if is_faulted or decision.is_copy else blocks(text, PYTHON):
                if len(code) > LONGEST:
                    too_long.append(step)
                elif error := dead_end(code, partial=goes_on and start + len(code) == len(text)):
                    is_faulted = True
                    why = f"Line {error.lineno or 1} of the code does not compile: {error.msg}."
                    yield step, finding(FAULT, "syntax error", why, quote(error.text or ""))
                    break
    yield from unscored(too_long, "syntax", f"their code is over {LONGEST:,} characters")


def dead_end(code: str, partial: bool) -> SyntaxError | None:
    """Return why code does not compile, or if it is `partial`, why no ending could make it.

    Code that begins indented may be the body of a function, or a program in an indented fence.
    """
    if not _INDENTED.match(code):
        return _error(code, partial)
    as_body, as_program = (_error(f"{head}:\n{code}", partial) for head in ("def _()", "if 1"))
    if as_body and as_body.lineno:
        as_body.lineno -= 1
    return as_program and as_body


def sealed(code: str) -> tuple[str, str]:
    """Return a prefix's whole statements, and the placeholders that make a program of them."""
    lines = io.StringIO(code, newline=None).readlines()
    whole = [line for line in lines if line.endswith("\n")]
    enclosing: list[_Statement] = []
    words: list[tokenize.TokenInfo] = []
    end = 0
    with suppress(tokenize.TokenError):  # the last statement is not over
        for token in tokenize.generate_tokens(iter(whole).__next__):
            if token.type == tokenize.NEWLINE and words:
                (row, column), end = words[0].start, token.end[0]
                indent = whole[row - 1][:column].rpartition("\f")[2]
                enclosing = [outer for outer in enclosing if len(outer.indent) < len(indent)]
                enclosing.append(_Statement(indent, words[0].string, words[-1].string))
                words = []
            elif token.type not in _FILLER:
                words.append(token)
    return "".join(whole[:end]), "".join(_placeholders(enclosing))


def _placeholders(enclosing: list[_Statement]) -> Iterator[str]:
    for indent, first, last in enclosing[-1:]:
        if last == ":":
            yield f"{indent} case _: pass\n" if first == "match" else f"{indent} pass\n"
        elif first == "@":
            yield f"{indent}def _(): pass\n"
    yield from (f"{s.indent}finally: pass\n" for s in reversed(enclosing) if s.first == "try")


def _error(code: str, partial: bool) -> SyntaxError | None:
    """Later lines may bind a `nonlocal` name, and a placeholder's error is not the author's."""
    seal = ""
    try:
        with warnings.catch_warnings(action="ignore"):
            code, seal = sealed(code) if partial else (code, "")
            compile(code + seal, "<reply>", "exec", dont_inherit=True)
    except SyntaxError as error:
        is_ours = seal and (error.lineno or 0) > code.count("\n")
        may_mend = partial and error.msg.startswith("no binding for nonlocal")
        return None if is_ours or may_mend else error
    except (ValueError, RecursionError, MemoryError) as error:  # null bytes, or deep nesting
        return SyntaxError(str(error) or "it is nested too deeply")
    return None
