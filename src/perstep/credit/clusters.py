"""Fuzzy states: each joins the first state of its group that it resembles, or founds a cluster."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial

import numpy as np

from perstep.core import media
from perstep.core.errors import InputError
from perstep.core.loading import describe, load

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def by_text(states: Sequence[Hashable], groups: Sequence[int], threshold: float) -> list[Hashable]:
    """Cluster by difflib's ratio of matching characters, as GiGPO does."""

    def alike(state: str, founder: str) -> bool:
        matcher = SequenceMatcher(None, state, founder)
        bounds = matcher.real_quick_ratio, matcher.quick_ratio, matcher.ratio
        return all(bound() >= threshold for bound in bounds)

    return _cluster(states, groups, alike)


def by_embedding(
    states: Sequence[Hashable], groups: Sequence[int], threshold: float, encoder: str
) -> list[Hashable]:
    """Cluster by cosine. `encoder` is a model, or a `file.py:name` from texts to vectors."""
    texts = list(dict.fromkeys(state for state in states if isinstance(state, str)))
    if not texts:
        return list(states)
    if ":" in encoder:
        embed = load(encoder, "encoder")
    else:  # by name, since it needs torch
        embed = partial(load("perstep.engine.encoder:embed", "encoder"), model=encoder or ENCODER)
    try:
        vectors = np.asarray(embed(texts), dtype=np.float64)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the encoder {encoder or ENCODER} failed: {describe(error)}") from error
    if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
        raise InputError(f"the encoder {encoder} must return one finite vector for each text")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    unit = dict(zip(texts, vectors / np.where(lengths > 0, lengths, 1.0), strict=True))
    return _cluster(states, groups, lambda a, b: unit[a] @ unit[b] >= threshold - 1e-9)


def by_pictures(
    states: Sequence[Hashable], groups: Sequence[int], threshold: float, images: Mapping[str, str]
) -> list[Hashable]:
    """Cluster states whose words are equal, and whose `images`, by mention, all look alike."""

    def alike(state: str, founder: str) -> bool:
        ours, theirs = (media.MENTION.split(text) for text in (state, founder))
        if ours[::2] != theirs[::2]:
            return False
        pairs = zip(*(media.MENTION.finditer(text) for text in (state, founder)), strict=True)
        urls = ((images.get(a[0]), images.get(b[0])) for a, b in pairs if a[0] != b[0])
        return all(a and b and media.similarity(a, b) >= threshold for a, b in urls)

    return _cluster(states, groups, alike)


def _cluster(
    states: Sequence[Hashable], groups: Sequence[int], alike: Callable[[str, str], bool]
) -> list[Hashable]:
    """Replace each state that is text by its cluster's founder."""
    founders: dict[int, list[str]] = {}
    joined: dict[tuple[int, Hashable], str] = {}
    rows = list(zip(groups, states, strict=True))
    for group, state in dict.fromkeys(rows):
        if isinstance(state, str):
            known = founders.setdefault(group, [])
            joined[group, state] = next((f for f in known if alike(state, f)), state)
            if joined[group, state] == state:
                known.append(state)
    return [joined.get(row, row[1]) for row in rows]
