"""A denoising step's Gaussian. Levels are numbered from 0, which is pure noise."""

import math
from typing import Any, NamedTuple, Protocol

from diffusers import DDIMScheduler
from torch import Tensor

FLOW_NOISE = 0.7


class Gaussian(NamedTuple):
    mean: Tensor
    deviation: float

    def log_density(self, x: Tensor) -> Tensor:
        """The mean over dimensions, not their sum, which would make every ratio 0 or infinite."""
        squares = ((x - self.mean) / self.deviation).square().mean()
        return -squares / 2 - math.log(self.deviation * math.sqrt(2 * math.pi))

    @property
    def entropy(self) -> float:
        return math.log(self.deviation * math.sqrt(2 * math.pi * math.e))


class Schedule(Protocol):
    """`times` has what the model is told at each level, and `output` is what it answers there."""

    times: list[float]

    def clean(self, x: Tensor, output: Tensor, level: int) -> Tensor:
        """Return the finished latent that the model expects."""

    def step(self, x: Tensor, output: Tensor, level: int, to: int, noise: float) -> Gaussian:
        """Return the law of the latent at a later level. With no `noise` it is certain."""


def schedule_of(scheduler: Any, levels: int) -> Schedule:
    is_flow = type(scheduler).__name__.startswith("FlowMatch")
    return Flow(scheduler, levels) if is_flow else Ddim(scheduler, levels)


class Ddim:
    """Song et al. 2021. With x = sqrt(a) x0 + sqrt(1 - a) e, and a' the later level's a:

    s = noise sqrt((1 - a') / (1 - a) (1 - a / a')), mean = sqrt(a') x0 + sqrt(1 - a' - s²) e.
    """

    def __init__(self, scheduler: Any, levels: int) -> None:
        ddim: Any = DDIMScheduler.from_config(scheduler.config, timestep_spacing="trailing")
        ddim.set_timesteps(levels)
        self.times: list[float] = ddim.timesteps[:levels].tolist()
        self._signal: list[float] = ddim.alphas_cumprod[self.times].tolist()
        self._predicts = ddim.config.prediction_type
        clips = scheduler.config.get("clip_sample", False)
        self._bound = ddim.config.clip_sample_range if clips else math.inf

    def clean(self, x: Tensor, output: Tensor, level: int) -> Tensor:
        return self._parts(x, output, level)[0]

    def step(self, x: Tensor, output: Tensor, level: int, to: int, noise: float) -> Gaussian:
        (clean, e), a, later = self._parts(x, output, level), self._signal[level], self._signal[to]
        s = noise * math.sqrt((1 - later) / (1 - a) * (1 - a / later))
        return Gaussian(math.sqrt(later) * clean + math.sqrt(max(0, 1 - later - s**2)) * e, s)

    def _parts(self, x: Tensor, output: Tensor, level: int) -> tuple[Tensor, Tensor]:
        signal, noise = math.sqrt(self._signal[level]), math.sqrt(1 - self._signal[level])
        if self._predicts == "v_prediction":
            clean = signal * x - noise * output
        else:
            clean = output if self._predicts == "sample" else (x - noise * output) / signal
        clean = clean.clamp(-self._bound, self._bound)
        return clean, (x - signal * clean) / noise


class Flow:
    """Liu et al. 2025, Flow-GRPO. At noise level t, with velocity v and a step dt < 0:

    s = 0.7 noise sqrt(t / (1 - t)), mean = x (1 + s² dt / 2t) + v (1 + s² (1 - t) / 2t) dt,
    and the deviation is s sqrt(-dt). At t = 1, the next level stands in under the root.
    """

    def __init__(self, scheduler: Any, levels: int) -> None:
        flow = type(scheduler).from_config(scheduler.config)
        flow.set_timesteps(levels)
        self.times: list[float] = flow.timesteps.tolist()
        self._t: list[float] = flow.sigmas.tolist()

    def clean(self, x: Tensor, output: Tensor, level: int) -> Tensor:
        return x - self._t[level] * output

    def step(self, x: Tensor, output: Tensor, level: int, to: int, noise: float) -> Gaussian:
        t, dt = self._t[level], self._t[to] - self._t[level]
        s = FLOW_NOISE * noise * math.sqrt(t / (1 - (t if t < 1 else self._t[1])))
        mean = x * (1 + s**2 * dt / (2 * t)) + output * (1 + s**2 * (1 - t) / (2 * t)) * dt
        return Gaussian(mean, s * math.sqrt(-dt))
