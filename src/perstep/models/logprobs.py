"""Log-probs as OpenAI's API gives them: for the tokens of a reply's words, and for no others."""

from codecs import getincrementaldecoder
from collections.abc import Iterator

from perstep.engine.sampling import Odds
from perstep.models.rendering.renderer import Renderer
from perstep.models.reply_format import Entry


class Logprobs:
    """Those of one reply to `prompt`, whose sample adds to `odds` while it is written."""

    def __init__(self, renderer: Renderer, prompt: str) -> None:
        self.odds: list[Odds] = []
        self._renderer, self._prompt = renderer, prompt
        self._decoder = getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""
        self._entries: list[tuple[int, int, Entry]] = []  # each with its span in the text

    def of(self, words: str) -> list[Entry]:
        """Leave out a thought, calls, a stop string and the end of the turn."""
        self._entries.extend(self._new_entries())
        if not words:
            return []
        text, lead = self._text, self._renderer.words_lead
        after = self._renderer.abilities.parser.answer_start(text, self._prompt) or 0
        after = text.find(lead, after) + len(lead) if lead in text[after:] else after
        found = text.find(words.rstrip("\N{REPLACEMENT CHARACTER}"), after)
        first, last = (after, len(text)) if found < 0 else (found, found + len(words))
        return [entry for start, end, entry in self._entries if end > first and start < last]

    def _new_entries(self) -> Iterator[tuple[int, int, Entry]]:
        for token, logprob, likeliest in self.odds[len(self._entries) :]:
            entry, start = self._entry(token, logprob), len(self._text)
            entry["top_logprobs"] = [self._entry(*other) for other in likeliest]
            self._text += self._decoder.decode(bytes(entry["bytes"]))
            yield start, max(len(self._text), start + 1), entry  # it may hold part of a character

    def _entry(self, token: int, logprob: float) -> Entry:
        spelt = self._renderer.vocabulary.bytes_of(token)
        return {"token": spelt.decode(errors="replace"), "logprob": logprob, "bytes": list(spelt)}
