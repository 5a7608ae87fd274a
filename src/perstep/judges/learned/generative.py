"""A reward model that answers in words: it may reason, and then picks one of a few verdicts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perstep.core.decision import Decision
from perstep.core.episode import Message, Step, text_of, valid_text
from perstep.core.errors import log
from perstep.core.prompts import prompt_text
from perstep.core.settings import PolicySettings
from perstep.core.steps import action_message, reasoning_of
from perstep.engine.core import Engine
from perstep.models.concurrent import ask_each
from perstep.models.encoding import window
from perstep.models.local import LocalModel
from perstep.models.rendering.renderer import renderer_of
from perstep.models.reward_inputs import privilege, readout_of


class Scale(NamedTuple):
    """A question, and the score that each answer to it stands for."""

    question: str
    scores: dict[str, float]


SCALES = {
    "verdict": Scale("Is the new step right? Answer yes or no.", {"yes": 1.0, "no": -1.0}),
    "gain": Scale(
        "How much closer to success does the new step bring the task? Answer from -4 to 4.",
        {str(n): n / 4 for n in range(-4, 5)},
    ),
}
_FRAME = 160  # tokens kept free for the template and the questions


class GenerativeJudge:
    """Puts steps to a generative reward model."""

    def __init__(self, engine: Engine) -> None:
        self._readout = readout = readout_of(engine, *SCALES)
        self.scale = SCALES[readout.kind]
        self._renderer = renderer_of(engine)
        settings = PolicySettings(max_tokens=max(1, readout.reasoning_tokens))
        self._policy = LocalModel(engine, settings)
        limit = min(readout.max_context, self._policy.max_context)
        self._room = limit - readout.reasoning_tokens - _FRAME

    def prompt(self, decision: Decision) -> list[Message] | None:
        """Return the first question about a step, or None if the step alone is too long."""
        step = valid_text(f"\nNew step:\n{decision.step.text}")
        before = [*decision.prompt, *filter(None, [decision.opening])]
        lines = [f"{message.get('role')}: {text_of(message)}" for message in before]
        story = "\n".join(filter(None, [privilege(decision.episode, self._readout), *lines]))
        ids = self._renderer.encode_words(story)
        room = self._room - len(self._renderer.encode_words(step))
        if room < min(len(ids), max(1, self._room // 4)):
            log.warning("Steps that are too long for the reward model were left out.")
            return None
        if len(ids) > room:
            log.warning("Long episodes were read without their middle, to fit the reward model.")
        ask = (
            prompt_text("generative_reward.think")
            if self._readout.reasoning_tokens
            else self.scale.question
        )
        shown = self._renderer.decode(window(ids, room))
        return [{"role": "user", "content": f"{ask}\n\n{shown}{step}"}]

    def sample(self, prompts: Sequence[tuple[list[Message], int]]) -> list[list[Step]]:
        """Answer each prompt under its seed. The last step of each answer is the verdict."""

        async def answer(seeded: tuple[list[Message], int]) -> list[Step]:
            messages, steps = list(seeded[0]), []
            with self._policy.conversation(seeded[1]) as act:
                if self._readout.reasoning_tokens:
                    steps.append(thought := await act(messages, [], None))
                    thought.observation = [{"role": "user", "content": self.scale.question}]
                    messages += [action_message(thought), *thought.observation]
                return [*steps, await act(messages, [], list(self.scale.scores))]

        return ask_each(answer, prompts, "Giving verdicts")

    def expected(self, prompts: Sequence[list[Message]]) -> list[tuple[float, str | None]]:
        """Return each prompt's expected score, and the likeliest reasoning that it follows."""
        greedy = self._policy.with_sampling(temperature=0.0)

        async def think(prompt: list[Message]) -> Message:
            with greedy.conversation(0) as act:
                return action_message(await act(prompt, [], None))

        texts: list[str | None] = [None] * len(prompts)
        if self._readout.reasoning_tokens:
            thoughts = ask_each(think, prompts, "Reasoning")
            question = {"role": "user", "content": self.scale.question}
            prompts = [[*p, said, question] for p, said in zip(prompts, thoughts, strict=True)]
            texts = [text_of(said) or reasoning_of(said) for said in thoughts]
        choices, scores = zip(*self.scale.scores.items(), strict=True)
        odds = self._policy.score_choices((prompt, choices) for prompt in prompts)
        means = odds.reshape(len(prompts), len(choices)) @ np.array(scores)
        return list(zip(means.tolist(), texts, strict=True))
