"""A local model as a helper."""

from collections.abc import Sequence
from functools import partial

from perstep.core.episode import Message, Tool
from perstep.core.settings import THINKING_TOKENS, PolicySettings
from perstep.core.steps import action_message
from perstep.core.threads import on_caller
from perstep.engine.core import Engine
from perstep.engine.shortening import shortened
from perstep.models.local import LocalPolicy


class LocalChat:
    """Replies that are awaited together are sampled together, and share what they begin with.

    A model that thinks gets room for that on top of `max_tokens`.
    """

    def __init__(self, engine: Engine, policy: LocalPolicy | None = None) -> None:
        """Give the `policy` that samples from this engine at the same time, if there is one."""
        self._tokenizer = engine.tokenizer
        plain = PolicySettings()
        self.policy = (
            policy.with_sampling(**plain.model_dump()) if policy else LocalPolicy(engine, plain)
        )
        self.max_context: int | None = self.policy.max_context
        self.image_tokens = engine.network.vision.most_tokens if engine.network.vision else 0

    def count(self, text: str) -> int:
        """The count of a text that is far past the context is estimated from its ends."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        read = shortened(text, encode, self.policy.max_context)
        return len(encode(read)) * len(text) // max(1, len(read))

    async def reply(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Tool] = (),
        choices: Sequence[str] | None = None,
        seed: int = 0,
        temperature: float = 0.0,
        max_tokens: int = 256,
    ) -> Message:
        to_think = THINKING_TOKENS if self.policy.renderer.thinks else 0
        policy = self.policy.with_sampling(
            temperature=temperature, max_tokens=max_tokens + to_think
        )
        with policy.conversation(seed) as act:
            return action_message(await act(messages, list(tools), choices))

    async def odds(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        flat = await on_caller(partial(self.policy.odds, [(p, choices) for p in prompts]))
        return list(flat.reshape(len(prompts), len(choices)).tolist())
