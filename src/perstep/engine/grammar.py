"""Which tokens a grammar lets one sample write next. llguidance works that out."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from perstep.core.errors import InputError
from perstep.engine.tree import Ids

FEW = 2048  # the most ids that are listed for one token; every number of three digits fits


class Matcher:
    """One sample's place in a grammar.

    Attributes:
        mask: Whether each id may come next.
        few: Those ids, or None if they are too many to list, as within free text.
        error: Why it cannot go on, such as a limit on the work for one token.
    """

    mask: NDArray[np.bool_]
    few: Ids | None
    error: str

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.advance(())

    def advance(self, tokens: Ids) -> None:
        self._matcher.consume_tokens(list(tokens))
        self.mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        count = np.count_nonzero(self.mask)
        is_few = count <= min(FEW, len(self.mask) // 2)
        self.few = tuple(np.flatnonzero(self.mask).tolist()) if is_few else None
        self.error = self._matcher.get_error() or ("" if count else "no token fits")

    def allows(self, token: int) -> bool:
        return token < len(self.mask) and bool(self.mask[token])


class Vocabulary:
    """A tokenizer as bytes. A grammar's text never matches a special token, but `<[id]>` does."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        ends = sorted(token for token in stop_ids if token < len(tokenizer))
        try:
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, eos_token=ends)
        except ValueError as error:
            raise InputError(f"llguidance cannot read this model's tokenizer: {error}") from error
        added = tokenizer.added_tokens_decoder.items()
        self.special = {t.content: n for n, t in added if self._tokens.is_special_token(n)}
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def bytes_of(self, token: int) -> bytes:
        """A model may have more outputs than its tokenizer has tokens."""
        return self._tokens.decode_bytes([token]) if token < self._tokens.vocab_size else b""

    def matcher(self, lark: str) -> Matcher:
        """Return the start of a grammar in llguidance's form of Lark. Any stop id ends it."""
        return Matcher(self._compiled(lark).deep_copy())

    def _compile(self, lark: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokens, lark, log_level=0, limits=limits)
