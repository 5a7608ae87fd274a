"""The model that reads evidence and writes guidance."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from perstep.core.episode import Episode, Message, text_of, valid_text
from perstep.core.errors import InputError, log
from perstep.core.prompts import prompt_text
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.settings import Guidance, OptimizeSettings
from perstep.core.steps import strip_reasoning
from perstep.judges.llm.answers import answer_in
from perstep.judges.llm.evidence import traces
from perstep.judges.llm.render import Block
from perstep.judges.llm.windows import abridged, joined
from perstep.models.base import Model
from perstep.models.concurrent import ask_each
from perstep.optimize.notebook import Notebook, digest

CONTEXT, LEAST_ROOM, TEMPERATURE = 32768, 200, 0.7
_FRAME = 100  # tokens for the chat template


@dataclass
class Rewriter:
    """`described` holds each rewritten tool's first description."""

    chat: Model
    settings: OptimizeSettings
    notebook: Notebook
    described: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._asked, self._turn, self._context = 0, 0, CONTEXT
        self._troubles = Counter[str]()

    def ask(
        self, question: str, evidence: Sequence[Block] = (), images: Sequence[Message] = ()
    ) -> str:
        """Return a new answer, or "" for none. Evidence is shortened to fit, but no question."""
        self._asked += 1
        key = digest(self._asked, question, evidence, images)
        reply = self.notebook.answer(key, lambda: self._reply(question, evidence, images, key))
        if not (answer := answer_in(reply)):
            self._troubles["were empty, or copied the evidence"] += 1
        return answer

    def critique(
        self, guidance: Guidance, evidence: Sequence[Block], images: Sequence[Message] = ()
    ) -> str:
        """Return what the evidence says is wrong with the guidance."""
        return self.ask(
            f"{quoted(guidance.instructions)}{prompt_text('rewriter.critique')}", evidence, images
        )

    def rewrite(
        self, guidance: Guidance, played: Sequence[Episode], evidence: Sequence[Block] | None = None
    ) -> Guidance | None:
        """Rewrite the prompt or the description of one tool, each in turn. None is no change.

        The evidence is by default the whole of what was played.
        """
        evidence = traces(played) if evidence is None else evidence
        tools = _descriptions(played) if self.settings.improve != "prompt" else {}
        parts: list[str | None] = [None] * (self.settings.improve != "tools")
        if not (parts := [*parts, *tools]):
            raise InputError("improve=tools needs an environment with tools")
        tool, self._turn = parts[self._turn % len(parts)], self._turn + 1
        old = guidance.instructions if tool is None else tools[tool]
        what = "the agent's prompt" if tool is None else f"the description of {tool}"
        new = self.ask(
            quoted(old, what) + prompt_text("rewriter.rewrite").format(what=what), evidence
        )
        if new in ("", old):
            return None
        if tool is None:
            return instructing(guidance, new)
        self.described.setdefault(tool, old)
        return guidance.model_copy(update={"tools": guidance.tools | {tool: new}})

    def report(self) -> None:
        for what, number in self._troubles.items():
            log.warning("%d of the rewriter's %d answers %s.", number, self._asked, what)

    def _reply(
        self, question: str, evidence: Sequence[Block], images: Sequence[Message], key: str
    ) -> str:
        chat, most = self.chat, self.settings.rewrite_tokens
        self._context = min(self._context, chat.max_context or CONTEXT)
        form = prompt_text("rewriter.form").format(words=most // 2)
        room = (
            self._context
            - chat.count(prompt_text("rewriter.role") + question + form)
            - most
            - _FRAME
        )
        if room < LEAST_ROOM:
            raise InputError(
                f"the rewriter's context of {self._context:,} tokens has no room for evidence "
                "beside the prompt and the reply: lower rewrite_tokens, or name another judge_model"
            )
        shown = abridged(evidence, room, chat.count)
        text = valid_text(f"{prompt_text('rewriter.role')}\n\n{joined(shown)}\n{question} {form}")
        said = {
            "role": "user",
            "content": [{"type": "text", "text": text}, *images] if images else text,
        }

        async def reply(seed: int) -> Message:
            return await chat.reply([said], seed=seed, temperature=TEMPERATURE, max_tokens=most)

        try:
            [message] = ask_each(reply, [int(digest(key, self.settings.seed)[:7], 16)], "Rewriting")
        except ContextOverflowError:  # a server need not tell its context beforehand
            self._context //= 2
            return self._reply(question, evidence, images, key)
        except ModelError as error:
            raise InputError(f"the rewriter failed: {error}") from error
        if shown != list(evidence):
            self._troubles["came from evidence that was shortened to fit its context"] += 1
        written = valid_text(text_of(message))
        if chat.count(written) >= most:
            self._troubles["reached rewrite_tokens, and were kept to their last full stop"] += 1
            written = written[: written.rfind(".") + 1]
        return strip_reasoning(written)


def quoted(text: str, what: str = "the agent's prompt") -> str:
    """Show text that is to be rewritten. It is not escaped, or the escapes would be copied."""
    if not text:
        return f"As of now, {what} is empty. "
    return f"Here is {what}, as of now:\n<current>\n{text}\n</current>\n\n"


def instructing(guidance: Guidance, *texts: str) -> Guidance:
    """Return the guidance with these paragraphs as its instructions."""
    return guidance.model_copy(update={"instructions": "\n\n".join(filter(None, texts))})


def _descriptions(episodes: Sequence[Episode]) -> dict[str, str]:
    lists = [e.tools for e in episodes] + [s.tools or [] for e in episodes for s in e.steps]
    functions = (tool.get("function", tool) for tools in lists for tool in tools)
    return {str(f["name"]): str(f.get("description") or "") for f in functions if "name" in f}
