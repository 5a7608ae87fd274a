"""CTC-GRPO: centred turn scores beside the outcome."""

from perstep.credit import Batch, Credit, NonNegative, Singleton, normalise, read_signal


def ctc_grpo(
    batch: Batch,
    *,
    alpha: float = 15.0,
    std_min: NonNegative = 0.1,
    singleton: Singleton = "zero",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = (o - mean o) / max(sd o, std_min) + alpha (p - the episode's mean p), p a step's score.

    CTC-GRPO, from EIBench. Their alpha suits scores of a few hundredths.
    """
    batch, x, outcome, _ = read_signal(batch.whole(), signal, missing)
    episode_term = normalise(
        outcome,
        batch.group,
        batch.once(batch.group),
        scale=True,
        floor=std_min,
        singleton=singleton,
    )
    step_term = normalise(x, batch.pool(batch.episode.tolist()))
    return Credit(batch, episode_term + alpha * step_term, batch.has_peer)
