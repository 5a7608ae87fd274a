"""AttriMem: credit for the tokens that an answer drew on."""

from perstep.credit import (
    Batch,
    Credit,
    NonNegative,
    among_episodes,
    normalise,
    positions,
    read_signal,
    signal_name,
)


def attrimem(
    batch: Batch, *, attribution_weight: NonNegative = 1.0, signal: str | None = None
) -> Credit:
    """A = z(R) + attribution_weight z(a token's part in the answer; the group's earlier tokens).

    Our reading of AttriMem. The last step is the answer, and has the first term alone.
    """
    name = signal_name(batch, signal, ("memory_attribution", "attribution"))
    batch, x, _, _ = read_signal(batch, name, 0.0)
    rows, x, tokens = positions(batch, x, name)
    wrote = ~batch.last[rows.step]
    local = wrote * normalise(x, batch.group[rows.step], wrote, scale=True)
    advantages = among_episodes(batch.score, batch)[rows.step] + attribution_weight * local
    return Credit(batch, advantages, batch.has_peer, tokens)
