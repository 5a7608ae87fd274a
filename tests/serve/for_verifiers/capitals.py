"""A `verifiers.v1` taskset, which knows nothing of perstep."""

import asyncio
import os
from difflib import SequenceMatcher
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Capitals"]

ATLAS = {"Peru": "Lima", "Laos": "Vientiane", "Chad": "N'Djamena", "Fiji": "Suva", "Mali": "Bamako"}


class Atlas(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "atlas"

    async def setup(self):
        if path := os.environ.get("ATLAS_PID"):
            Path(path).write_text(str(os.getpid()))

    @vf.tool
    async def capital(self, country: str) -> str:
        """Return a country's capital."""
        return ATLAS.get(country, "unknown")


class Data(vf.TaskData):
    answer: str


class Scoring(vf.TaskConfig):
    fault: str = ""


class Question(vf.Task[Data, vf.State, Scoring]):
    @vf.reward(weight=0.75)
    async def exact(self, trace: vf.Trace) -> float:
        if self.config.fault == "raise":
            raise OSError("the marker is away")
        if self.config.fault == "hang":
            await asyncio.Event().wait()
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.25)
    async def alike(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class Config(vf.TasksetConfig):
    has_atlas: bool = False
    split: str = "train"
    task: Scoring = Scoring()


class Capitals(vf.Taskset[Question, Config]):
    @classmethod
    def toolsets(cls, config):
        return [Atlas(vf.SharedToolsetConfig())] if config.has_atlas else []

    def load(self):
        for country in list(ATLAS)[:3] if self.config.split == "train" else list(ATLAS)[3:]:
            prompt = f'Name the capital of "{country}".'
            yield Question(Data(prompt=prompt, answer=ATLAS[country]), self.config.task)


if __name__ == "__main__":
    Atlas.run()
