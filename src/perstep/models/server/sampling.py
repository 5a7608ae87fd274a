"""vLLM and SGLang as samplers: ids in, ids out, and new weights from a shared folder."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from perstep.core.errors import InputError
from perstep.engine.tree import Ids
from perstep.models.server.client import Body, introduced
from perstep.models.server.errors import RejectedError
from perstep.models.server.sampler_client import SamplerClient
from perstep.models.server.wire import UNCUT, Listing, Shape

LABEL = "perstep-"  # how the names and labels of trained weights begin


class Draw(NamedTuple):
    """How a context is to be continued."""

    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    stop_ids: Collection[int] = ()
    stop: Sequence[str] = ()
    top_p: float = 1.0
    banned: Collection[int] = ()


class Vllm:
    """An `adapter` is the name of one that was loaded, or None for the model's own weights.

    A `label` is a name that a server keeps for its own weights, and forgets when it restarts.
    """

    def __init__(self, server: SamplerClient) -> None:
        self.server = server

    async def write(self, adapter: str | None, ids: Ids, draw: Draw) -> list[tuple[int, float]]:
        """Return the ids that follow, each with its log-prob."""
        choice = await self._complete(adapter, ids, draw, {})
        return list(zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True))

    async def logprobs(self, adapter: str | None, ids: Ids, among: Ids) -> dict[int, float]:
        """Return the log-probs of these next ids, at a temperature of 1."""
        asks = {"logprob_token_ids": among, "return_tokens_as_token_ids": True}
        rows = (await self._complete(adapter, ids, Draw(1), asks)).logprobs.top_logprobs or [{}]
        return {int(name.removeprefix("token_id:")): p for name, p in (rows[0] or {}).items()}

    async def load(self, name: str, folder: Path) -> None:
        body = {"lora_name": name, "lora_path": str(folder)}
        await self.server.command(f"{self.server.url}/load_lora_adapter", body)

    async def unload(self, name: str) -> None:
        await self.server.command(f"{self.server.url}/unload_lora_adapter", {"lora_name": name})

    async def lists(self, name: str) -> bool:
        listing = await self.server.ask(f"{self.server.url}/models", None, Listing)
        return any(card.id == name for card in listing.data)

    async def reload(self, source: str, label: str) -> None:
        """Take up whole weights, and forget what the old ones computed."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": source}}
        await self._set_label(f"{LABEL}loading")
        await self.server.command(f"{self.server.root}/collective_rpc", body)
        reset = f"{self.server.root}/reset_prefix_cache?reset_running_requests=true"
        await self.server.command(reset, {})
        await self._set_label(label)

    async def label(self) -> str | None:
        """Return None if the server keeps no label."""
        return (await self._info("weight_info")).weight_version

    async def source(self) -> str:
        """Return the folder or hub name of the model that it was started with."""
        return str(self.server.card.extra("root") or self.server.model)

    async def sleep(self) -> None:
        """Move the weights to the host's memory, and drop the cache."""
        await self.server.command(f"{self.server.root}/sleep?level=1", {})

    async def wake(self) -> None:
        await self.server.command(f"{self.server.root}/wake_up", {})

    async def _set_label(self, label: str) -> None:
        with suppress(RejectedError):
            url = f"{self.server.root}/update_weight_version"
            await self.server.command(url, {"new_version": label})

    async def _info(self, route: str) -> "_Info":
        with suppress(RejectedError):
            return await self.server.ask(f"{self.server.root}/{route}", None, _Info)
        return _Info()

    async def _complete(self, adapter: str | None, ids: Ids, draw: Draw, asks: Body) -> "_Choice":
        body = _sampling(draw) | asks | {"max_tokens": draw.max_tokens, "seed": draw.seed}
        body |= {"model": adapter or self.server.model, "prompt": ids}
        body |= {"logprobs": 0, "return_token_ids": True}
        answer = await self.server.ask(f"{self.server.url}/completions", body, _Completion)
        return answer.choices[0]


class Sglang(Vllm):
    async def write(self, adapter: str | None, ids: Ids, draw: Draw) -> list[tuple[int, float]]:
        rows = (await self._generate(adapter, ids, draw, {})).output_token_logprobs
        return [(token, logprob) for logprob, token, _ in rows]

    async def logprobs(self, adapter: str | None, ids: Ids, among: Ids) -> dict[int, float]:
        found = await self._generate(adapter, ids, Draw(1), {"token_ids_logprob": among})
        return {token: p for rows in found.output_token_ids_logprobs[:1] for p, token, _ in rows}

    async def load(self, name: str, folder: Path) -> None:
        body = {"lora_name": name, "lora_path": str(folder)}
        await self.server.command(f"{self.server.root}/load_lora_adapter", body)

    async def unload(self, name: str) -> None:
        await self.server.command(f"{self.server.root}/unload_lora_adapter", {"lora_name": name})

    async def reload(self, source: str, label: str) -> None:
        body = {"model_path": source, "flush_cache": True, "weight_version": label}
        await self.server.command(f"{self.server.root}/update_weights_from_disk", body)

    async def label(self) -> str | None:
        return (await self._info("model_info")).weight_version

    async def source(self) -> str:
        """SGLang's `model_path` follows each reload, and its `tokenizer_path` does not."""
        info = await self._info("model_info")
        is_trained = (info.weight_version or "").startswith(LABEL)
        return (info.tokenizer_path if is_trained else info.model_path) or self.server.model

    async def _generate(self, adapter: str | None, ids: Ids, draw: Draw, asks: Body) -> "_Meta":
        own = _sampling(draw) | {"max_new_tokens": draw.max_tokens, "sampling_seed": draw.seed}
        body = asks | {"input_ids": ids, "sampling_params": own, "return_logprob": True}
        body |= {"lora_path": adapter} if adapter else {}
        return (await self.server.ask(f"{self.server.root}/generate", body, _Generated)).meta_info


def reach(name: str) -> Vllm:
    """Return the sampler at a URL."""
    return sampler_of(SamplerClient(name))


def sampler_of(client: SamplerClient) -> Vllm:
    """Ask a server which kind it is. Adapters that it has loaded are not taken for its model."""
    server = introduced(client, base=True)
    if not (kind := {"vllm": Vllm, "sglang": Sglang}.get(str(server.card.owned_by))):
        raise InputError(f"compute.sampler must be vLLM or SGLang, and {server.url} is neither")
    return kind(server)


def _sampling(draw: Draw) -> Body:
    """Send every field, since gaps are filled from the model's generation defaults."""
    stops = {"stop_token_ids": sorted(draw.stop_ids), "stop": list(draw.stop)}
    bias = {"logit_bias": dict.fromkeys(map(str, draw.banned), -100)} if draw.banned else {}
    return UNCUT | stops | bias | {"temperature": draw.temperature, "top_p": draw.top_p}


class _Info(Shape):
    weight_version: str | None = None
    model_path: str | None = None
    tokenizer_path: str | None = None


class _Logprobs(Shape):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Shape):
    token_ids: list[int] = Field(min_length=1)
    logprobs: _Logprobs


class _Completion(Shape):
    choices: list[_Choice] = Field(min_length=1)


class _Meta(Shape):
    output_token_logprobs: list[tuple[float, int, Any]] = Field(min_length=1)
    output_token_ids_logprobs: list[list[tuple[float, int, Any]]] = Field(default_factory=list)


class _Generated(Shape):
    meta_info: _Meta
