"""A Dockerfile as a bash script, for a machine whose programs stand in for its base image."""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from perstep.envs.harbor.task import ROOT_USERS, UnplayableError

CONTEXT = "/.context"

_WITHOUT_EFFECT = ("CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+""")
_VARIABLE = r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?::?(?P<sign>[-+])(?P<other>[^}]*))?\}"
_UNQUOTED = re.compile(
    rf"""{_VARIABLE}|\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)\""""
)
_QUOTED = re.compile(rf"""{_VARIABLE}|\\(?P<escaped>["$\\])""")
_HEREDOC = re.compile(r"""\d*<<-?(["']?)([A-Za-z_]\w*)\1""")
_PACKED = re.compile(r"://|^git@|\.(tar(\.\w+)?|tgz|tbz2?|txz)$")
# The sandbox has `python` already, and its `pip` is a command but no module.
_PYTHON_LINK = re.compile(r"\bln -[sf]+ \S*python3[\d.]* /usr/(local/)?bin/python3?(?=[\s;&]|$)")
_PIP_MODULE = re.compile(r"(?<![\w/])python[\d.]* -m pip\b")
_COPY = """\
copy() {  # the mode, the target, and patterns in the context
    local mode=$1 target=$2 pattern source IFS=; shift 2
    for pattern; do
        for source in $pattern; do
            [[ ! -e $source && $pattern = *[*?]* ]] && continue
            if [[ -n $mode ]]; then chmod -R "$mode" "$source" || return; fi
            if [[ -d $source ]]; then mkdir -p "$target" && cp -a "$source/." "$target"
            else mkdir -p "${target%/*}/" && cp -pL "$source" "$target"; fi || return
        done
    done
}"""


@dataclass
class Build:
    """What a Dockerfile does, and the variables and directory that it leaves."""

    variables: dict[str, str]
    base: str | None = None
    workdir: str = "/"
    _arguments: dict[str, str] = field(default_factory=dict)
    _shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    _lines: list[str] = field(default_factory=list)

    @property
    def script(self) -> str:
        """It ends at the first instruction that fails, and names it on its last line of output."""
        return "\n".join([_COPY, *self._lines])

    def read(self, dockerfile: str) -> None:
        for name, rest in instructions(dockerfile):
            try:
                command = self._command(name, rest)
            except UnplayableError:
                raise
            except (ValueError, IndexError) as error:
                line = f"{name} {rest}"
                raise UnplayableError(f"cannot read its Dockerfile's `{line:.60}`") from error
            if command:
                label = shlex.quote(" ".join(f"{name} {rest}".split())[:60])
                self._lines.append(f"({command}) || {{ printf '\\n%s' {label}; exit 1; }}")

    def _command(self, name: str, rest: str) -> str | None:
        flags = {}
        while flag := re.match(r"--([\w-]+)=?(\S*)\s+", rest):
            flags[flag[1]], rest = flag[2], rest[flag.end() :]
        if name == "RUN" and "type=cache" in flags.get("mount", "type=cache"):
            return self._run(rest)
        if name in ("COPY", "ADD"):
            return self._copy(name, rest, flags)
        if name == "WORKDIR":
            self.workdir = posixpath.normpath(posixpath.join(self.workdir, self._expanded(rest)))
            return shlex.join(["mkdir", "-p", self.workdir])
        if name == "FROM":
            if self.base is not None:
                raise UnplayableError("its Dockerfile has several stages")
            self.base = self._words(rest)[0]
        elif name == "ENV" and "=" not in rest.split()[0]:
            key, value = rest.split(None, 1)
            self.variables[key] = self._expanded(value)
        elif name == "ENV":
            self.variables |= dict(word.split("=", 1) for word in self._words(rest))
        elif name == "ARG":
            self._arguments |= dict(w.split("=", 1) for w in self._words(rest) if "=" in w)
        elif name == "SHELL":
            self._shell = json.loads(rest)
        elif name not in _WITHOUT_EFFECT and not _changes_nothing(name, rest):
            line = " ".join([name, *(f"--{flag}" for flag in flags), *rest.split()])
            raise UnplayableError(f"its Dockerfile needs `{line:.60}`")
        return None

    def _run(self, rest: str) -> str:
        first, _, body = rest.partition("\n")
        if _HEREDOC.fullmatch(first):
            rest = body.rpartition("\n")[0]
            if rest.startswith("#!"):
                raise UnplayableError("its Dockerfile runs a here-document with a #! line")
        if not body:
            rest = _PIP_MODULE.sub("pip", _PYTHON_LINK.sub("true", rest))
        command = _listed(rest) or [*self._shell, rest]
        words = with_variables(self._arguments | self.variables, *command)
        return f"cd {shlex.quote(self.workdir)} && {shlex.join(words)}"

    def _copy(self, name: str, rest: str, flags: Mapping[str, str]) -> str | None:
        if flags.get("from", "").startswith("ghcr.io/astral-sh/uv"):
            return None  # uv has a stand-in
        if unknown := flags.keys() - {"chmod", "chown", "link"}:
            raise UnplayableError(f"its Dockerfile needs `{name} --{min(unknown)}`")
        *sources, target = _listed(rest) or self._words(rest)
        if "\n" in rest or (name == "ADD" and any(map(_PACKED.search, sources))):
            raise UnplayableError(f"its Dockerfile needs `{name} {sources[0]}`")
        patterns = [f"{CONTEXT}{posixpath.normpath('/./' + source)}" for source in sources]
        target = posixpath.join(self.workdir, target)
        return shlex.join(["copy", flags.get("chmod", ""), target, *patterns])

    def _words(self, text: str) -> list[str]:
        return [self._expanded(word) for word in _WORD.findall(text)]

    def _expanded(self, text: str, pattern: re.Pattern[str] = _UNQUOTED) -> str:
        """Put in the variables, and take out the quotes."""

        def replacement(match: re.Match[str]) -> str:
            if match.lastgroup == "double":
                return self._expanded(match["double"], _QUOTED)
            if match.lastgroup in ("single", "escaped"):
                return match[match.lastgroup]
            value = (self._arguments | self.variables).get(match["bare"] or match["name"], "")
            other = self._expanded(match["other"] or "")
            return value and other if match["sign"] == "+" else value or other

        return pattern.sub(replacement, text)


def with_variables(variables: Mapping[str, str], *command: str) -> list[str]:
    return ["env", "--", *(f"{name}={value}" for name, value in variables.items()), *command]


def instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's name, and the rest of it with its here-documents."""
    lines = iter(dockerfile.removeprefix("\ufeff").split("\n"))
    whole = ""
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if line.rstrip().endswith("\\"):
            whole += line.rstrip()[:-1]
            continue
        name, *rest = (whole + line).strip().split(None, 1)
        whole = ""
        for heredoc in filter(None, map(_HEREDOC.fullmatch, _WORD.findall("".join(rest)))):
            for inner in lines:
                rest.append(inner)
                if inner.lstrip("\t") == heredoc[2]:
                    break
        yield name.upper(), "\n".join(rest)


def ignored_by(dockerignore: str) -> Callable[[str], bool]:
    """Return a test of whether a path in the context is left out. The last rule to match wins."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    rules = []
    for line in map(str.strip, dockerignore.splitlines()):
        if line and not line.startswith("#"):
            glob = str(PurePosixPath(line.removeprefix("!").lstrip("/")))
            parts = re.findall(r"\*\*/?|\[\^?\w[\w-]*\]|.", glob)
            pattern = "".join(wildcards.get(p, p if p[1:] else re.escape(p)) for p in parts)
            rules.append((re.compile(f"{pattern}(/.*)?"), not line.startswith("!")))
    return lambda path: next((out for rule, out in rules[::-1] if rule.fullmatch(path)), False)


def _changes_nothing(name: str, rest: str) -> bool:
    return (name == "USER" and rest in ROOT_USERS) or (name, rest) == ("ENTRYPOINT", "[]")


def _listed(rest: str) -> list[str] | None:
    """Read the form `["word", "word"]`."""
    with suppress(ValueError):
        if isinstance(words := json.loads(rest), list):
            return [str(word) for word in words]
    return None
