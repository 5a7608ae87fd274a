"""Reading a task folder, and saying what it needs that the sandbox cannot give."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from perstep.core.errors import InputError, explain

ROOT_USERS = ("root", "0", "root:root", "0:0")

_CANARIES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*", re.I)
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}


class UnplayableError(InputError):
    """Why a task cannot be played and scored here, in words that follow its name."""


class Phase(BaseModel):
    """The tables `agent` and `solution` of task.toml."""

    timeout_sec: float | None = None
    user: str | int | None = None
    env: dict[str, str] = {}


class Environment(BaseModel):
    build_timeout_sec: float = 600.0
    docker_image: str | None = None
    os: str = "linux"
    memory_mb: int | None = None
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: list[Any] = []
    healthcheck: Any = None
    env: dict[str, str] = {}
    workdir: str | None = None
    skills_dir: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _older_memory(cls, table: Any) -> Any:
        """Older tasks have `memory = "2G"`."""
        size = table.get("memory") if isinstance(table, dict) else None
        if isinstance(size, str) and (unit := _MEGABYTES.get(size.strip()[-1:].upper())):
            return {"memory_mb": int(float(size.strip()[:-1]) * unit)} | table
        return table


class Verifier(Phase):
    timeout_sec: float = 600.0
    environment_mode: str | None = None
    environment: Environment | None = None
    collect: list[Any] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Artifact(BaseModel):
    source: str
    exclude: list[str] = []


def _as_table(artifact: Any) -> Any:
    return {"source": artifact} if isinstance(artifact, str) else artifact


class Task(BaseModel):
    """A folder, with the parts of its task.toml that decide how it is played and scored."""

    folder: Path
    instruction: str
    agent: Phase = Field(default_factory=Phase)
    solution: Phase = Field(default_factory=Phase)
    verifier: Verifier = Field(default_factory=Verifier)
    environment: Environment = Field(default_factory=Environment)
    artifacts: list[Annotated[Artifact, BeforeValidator(_as_table)]] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            tables = tomllib.loads(text_in(folder, "task.toml"))
            if tables.get("steps"):
                raise UnplayableError("it has several steps")
            instruction = _CANARIES.sub("", text_in(folder, "instruction.md"))
            task = cls.model_validate(tables | {"folder": folder, "instruction": instruction})
        except tomllib.TOMLDecodeError as error:
            raise UnplayableError(f"task.toml: {error}") from error
        except ValidationError as error:
            raise UnplayableError(f"task.toml: {explain(error)}") from error
        if needs := list(dict.fromkeys(task._needs())):
            raise UnplayableError(f"it needs {' and '.join(needs)}")
        text_in(folder, "tests/test.sh")
        return task

    @property
    def solve_script(self) -> str | None:
        name = "solution/solve.sh"
        return text_in(self.folder, name) if (self.folder / name).is_file() else None

    def _needs(self) -> Iterator[str]:
        for environment in filter(None, (self.environment, self.verifier.environment)):
            needs = {
                "Windows": environment.os.lower() != "linux",
                "an accelerator": environment.gpus or environment.tpu,
                "MCP servers": environment.mcp_servers,
                "a running service": environment.healthcheck,
                "Docker Compose": any(self.folder.glob("*/docker-compose.yaml")),
                "[[verifier.collect]]": self.verifier.collect,
                ".harborignore": any(self.folder.rglob(".harborignore")),
            }
            yield from (need for need, is_needed in needs.items() if is_needed)
        for phase in (self.agent, self.verifier):
            if phase.user is not None and str(phase.user) not in ROOT_USERS:
                yield f"the user {phase.user}"


def folders_in(data: Path) -> list[Path]:
    """Return the task that this folder is, or else the tasks at any depth under it."""
    if (data / "task.toml").is_file():
        return [data]
    inner = sorted(path for path in data.iterdir() if path.is_dir() and path.name[0] != ".")
    return [
        task
        for path in inner
        if not path.is_symlink() or (path / "task.toml").is_file()  # a link may lead in a circle
        for task in folders_in(path)
    ]


def path_in(folder: Path, name: str) -> Path:
    """Return where a part of a task is. A link must not bring this machine's files into it."""
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise UnplayableError(f"{name} is a link that leaves its folder")
    return path


def text_in(folder: Path, name: str) -> str:
    path = path_in(folder, name)
    if not path.is_file():
        raise UnplayableError(f"it has no {name}")
    return path.read_text(encoding="utf-8", errors="replace")


def variables_of(table: Mapping[str, str]) -> dict[str, str]:
    """Give each `${NAME:-default}` its default: this machine's variables never enter a sandbox."""
    values = dict(table)
    for name, value in table.items():
        if template := _TEMPLATE.fullmatch(value):
            if template[2] is None:
                raise UnplayableError(f"it needs this machine's variable {template[1]}")
            values[name] = template[2]
    return values
