"""The shape of a shell command as a list of tokens, and the distance between two such lists."""

import re
import shlex
from collections.abc import Sequence

from perstep.core.episode import Step, canonical
from perstep.core.steps import calls

LONGEST_WORD = 96
_FENCED = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)
_QUOTED_SEMICOLON = re.compile(r"""(?<=\s)(\\;|';'|";")(?=\s|$)""")  # as ends `find -exec`
_BLOCKS = {"if", "for", "while", "until", "case", "function"}
_RESERVED = {"then", "elif", "else", "fi", "do", "done", "esac", "{", "}", "!"}


def signature(step: Step) -> tuple[str, ...]:
    """Return `meta["signature"]`, or derive one from the step's command.

    That is `meta["command"]`, or each call's `command` or `cmd`, or the last fenced block, or the
    text. A call to any other tool reads as its name followed by its arguments.
    """
    if isinstance(given := step.meta.get("signature"), str | list):
        return tuple(given.split() if isinstance(given, str) else map(canonical, given))
    if isinstance(command := step.meta.get("command"), str):
        return parse(command)
    if made := calls(step):
        return tuple(token for call in made for token in _of_call(call.name, call.arguments))
    return parse([step.text, *_FENCED.findall(step.text)][-1])


def _of_call(name: str, arguments: object) -> tuple[str, ...]:
    named = arguments if isinstance(arguments, dict) else {"": arguments}
    command = named.get("command", named.get("cmd"))
    if isinstance(command, str) and not named.keys() & {"path", "file"}:  # not an editor's verb
        return parse(command)
    return f"V:{name}", *(_word(canonical(named[key])) for key in sorted(named))


def parse(command: str) -> tuple[str, ...]:
    """Return `K:` and the kind of each construct, `V:` and each program, `W:` and each argument.

    A list or a pipeline comes before its parts. Words are split as the shell splits them, but
    there is no grammar: nesting is flattened.
    """
    pipelines: list[list[list[str]]] = [[[]]]
    for word in _words(command):
        simple = pipelines[-1][-1]
        if word in ("|", "|&"):
            pipelines[-1].append([])
        elif word in ("<(", ">(") or (word and not word.strip(";&|()\n")):
            pipelines.append([[]])
        elif word and not word.strip("<>&"):
            simple.append("K:redirect")
        elif simple and simple[-1] not in ("K:if", "K:while", "K:until"):
            simple.append(_word(word))
        elif word in _BLOCKS:
            simple.append(f"K:{word}")
        elif word not in _RESERVED:
            simple.append(f"V:{word.lower()[:LONGEST_WORD]}")
    parts = [
        ["K:pipeline"] * (len(pipeline) > 1) + [token for simple in pipeline for token in simple]
        for pipeline in pipelines
        if any(pipeline)
    ]
    return (*["K:list"] * (len(parts) > 1), *(token for part in parts for token in part))


def _words(command: str) -> list[str]:
    text = _QUOTED_SEMICOLON.sub(r"'\\;'", command.replace("\\\n", " "))
    lexer = shlex.shlex(text, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.commenters, lexer.whitespace_split = " \t\r", "", True
    try:
        return list(lexer)
    except ValueError:  # an open quote
        return command.split()


def _word(text: str) -> str:
    return f"W:{text.lower()[:LONGEST_WORD]}"


def distance(a: Sequence[str], b: Sequence[str]) -> float:
    """Return the edit distance over the longer length."""
    from rapidfuzz.distance import Levenshtein  # slow to import

    return Levenshtein.normalized_distance(a, b)
