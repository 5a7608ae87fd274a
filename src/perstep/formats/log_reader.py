"""From files to episodes: finding each record's format, and accounting for what was passed over."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from perstep.core.decoding import STDIN
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log, unknown
from perstep.formats import hints, native, tool_use
from perstep.formats.conversation.endings import with_ending
from perstep.formats.credentials import scrubbed
from perstep.formats.detect import FORMATS, OWN, Format, by_map, detect
from perstep.formats.maps import mapped
from perstep.formats.maps.fields import FieldMap
from perstep.formats.maps.paths import outline
from perstep.formats.plain_keys import spellings
from perstep.formats.records import Faults, Object, Record, Records
from perstep.formats.storage import containers, user_reader
from perstep.formats.storage.sources import Listing
from perstep.formats.storage.tables import NotALog

_WRAPPERS = ("episodes", "trajectories", "rollouts", "results", "records", "runs", "data")
_TRIED = 20  # a file is no log if none of its first records is known
_TRACED = ("task", "outcome", "success", "reference")


@dataclass
class Account:
    """How a log was read.

    Attributes:
        formats: The number of episodes of each file and format.
        origins: The number of episodes that got a fact, such as `task`, from each place.
        left_out: How often each kind of line, span or content part was not understood.
        ignored: The files that are no logs.
        skipped: The number of bad records.
    """

    formats: Counter[tuple[Path, str]] = field(default_factory=Counter)
    origins: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    left_out: Counter[str] = field(default_factory=Counter)
    ignored: list[Path] = field(default_factory=list)
    skipped: int = 0


class LogReader:
    """One reading: the ids that it gave out, and what it passed over."""

    def __init__(self, format: str, fields: FieldMap, skip_bad: bool, account: Account) -> None:
        self.fields, self.account = fields, account
        self.faults = Faults(skip_bad, left_out=account.left_out)
        self.format, self.forced, self.formats = format, FORMATS.get(format), list[Format]()
        if not fields.only_names:
            if self.forced:
                raise InputError("give either format or a field map that finds the steps, not both")
            self.formats = [by_map(fields, mapped.matches)]
        self.users_reader = format if ":" in format else None
        self.use(FORMATS, user_reader.loaded(format) if self.users_reader else containers.records)
        self.unused = self.fields.paths.keys() - {"records"}
        self.example: Record | None = None
        self.scores: dict[str, None] = {}  # a set in order
        self.ids: Counter[str] = Counter()
        self.counts: Counter[Path] = Counter()

    def use(self, formats: Mapping[str, Format], records: Records) -> None:
        """Read with other readers in place of the known ones, and from other records."""
        self.known, self.records = formats, records
        if self.fields.only_names:
            self.forced = formats.get(self.format)
            self.formats = [self.forced] if self.forced else list(formats.values())

    def episodes(self, found: Listing) -> Iterator[tuple[Path, Episode]]:
        """Yield the episodes of some files, each with the file in which it begins."""
        strangers: list[Record] = []
        tagged = chain.from_iterable(self._tagged(file, found, strangers) for file in found.files)
        before = self.counts.total()
        for form, run in groupby(tagged, itemgetter(0)):
            yield from self._validated(form, map(itemgetter(1), run))
        if strangers and self.counts.total() == before:
            first = min(strangers, key=lambda record: isinstance(record.value, NotALog))
            cause = hints.why_unknown(first.value, self.fields)
            if isinstance(first.value, NotALog) and first.file.suffix in (".txt", ".log", ".md"):
                cause += ". A log in plain text needs a reader of yours (see `perstep docs logs`)"
            first._replace(faults=Faults(skip=False)).reject(cause)
        self.account.ignored += [record.file for record in strangers]

    def finish(self) -> None:
        self.account.skipped = self.faults.count
        if self.unused and self.example:
            name = min(self.unused)
            hint = f"No record has it, so fields.{name} finds nothing."
            raise unknown("path", self.fields.paths[name], set(outline(self.example.value)), hint)
        if not (self.fields.outcome or self.fields.success):
            for hint in hints.unchosen_scores(self.scores, self.account.origins.get("outcome", ())):
                log.warning(hint)
        if count := self.faults.count:
            if not self.counts:
                raise InputError(f"every record is bad. The first: {self.faults.first}")
            log.warning(f"skipped {count:,} bad record{'s' * (count > 1)}. {self.faults.first}")

    def _tagged(
        self, file: Path, found: Listing, strangers: list[Record]
    ) -> Iterator[tuple[Format, Record]]:
        """Yield each record with its format. One that fits none is taken for its neighbours'."""
        records = self.records(file, self.faults)
        if self.fields.records:
            records = mapped.inside(records, self.fields.records)
        tried, form = [], None if found.searched else self.forced
        for record in islice(records, 0 if form else _TRIED):
            tried.append(record)
            if form := detect(record.value, self.formats):
                break
        if not form and len(tried) == 1 and (found_in := self._wrapper(tried[0].value)):
            name, form = found_in
            tried = list(mapped.inside(tried, name))
        if not form and tried and type(tried[0].value) is not ValueError:
            strangers.append(tried[0])
            return
        for record in chain(tried, records):
            if isinstance(record.value, ValueError) or not form:
                record.reject(hints.why_unknown(record.value, self.fields))
                continue
            self._note_paths(record)
            if not form.whole_file:
                form = detect(record.value, self.formats) or form
            yield form, record

    def _wrapper(self, value: Any) -> tuple[str, Format] | None:
        """Return the key under which a file's only object keeps its records, and their format."""
        if not isinstance(value, dict) or {"task", "outcome", "success"} & spellings(value).keys():
            return None  # the records would lose what the object says of them
        for name in _WRAPPERS:
            items = value.get(name)
            if isinstance(items, list) and items and (form := detect(items[0], self.formats)):
                return name, form
        return None

    def _validated(self, form: Format, records: Iterable[Record]) -> Iterator[tuple[Path, Episode]]:
        name = next((name for name, known in self.known.items() if known is form), "field map")
        for record, draft in form.episodes(records):
            self._note_paths(record)
            if not self.counts and self.unused and isinstance(record.value, dict):
                self.example = record  # a reader may offer paths that the raw record lacks
            episode, origins = None, {fact: fact for fact in ("task", "outcome", "reference")}
            if form is not OWN:
                self.faults.left_out.update(draft.pop("left_out", ()))
                origins = draft.pop("origins", {})
                if isinstance(record.value, dict):
                    self.scores |= dict.fromkeys(hints.scores_in(record.value))
            is_written = form is OWN and isinstance(draft, dict) and "format" in draft
            is_first = not self.counts and isinstance(record.value, dict)
            keys = dict(record.value) if is_first else None  # reading uses a record up
            with record.checked():
                if self.fields.paths and self.fields.only_names:
                    draft = mapped.renamed(self.fields, record, draft)
                episode = native.from_record(draft) if form is OWN else _foreign(draft)
            if episode is not None:
                for hint in hints.passed_over(keys, episode, self.fields) if keys else ():
                    log.warning(f"{record.file}: {hint}")
                self.faults.advice = " (--set skip_bad=true skips and counts such records)"
                self.counts[record.file] += 1
                self._note(record.file, self.users_reader or name, episode, origins)
                if not (is_written and tool_use.was_played(episode)):
                    tool_use.mark(episode)
                if form is not OWN:
                    stem = "stdin" if record.file is STDIN else record.file.name.partition(".")[0]
                    episode.id = self._unique(episode.id or f"{stem}/{self.counts[record.file]}")
                yield record.file, episode

    def _note(self, file: Path, format: str, episode: Episode, origins: Object) -> None:
        self.account.formats[file, format] += 1
        origins = origins | self.fields.paths
        origins.setdefault("outcome", origins.get("success"))
        for fact in _TRACED:
            is_implied = fact == "success" and episode.success == episode.implied_success
            if getattr(episode, fact) is not None and not (is_implied and fact not in origins):
                self.account.origins[fact][origins.get(fact) or f"the {format} format"] += 1

    def _note_paths(self, record: Record) -> None:
        if self.unused and isinstance(record.value, dict):
            self.unused -= mapped.values(self.fields, record).keys()
            self.example = self.example or record

    def _unique(self, name: str) -> str:
        self.ids[name] += 1
        return name if self.ids[name] == 1 else self._unique(f"{name}~{self.ids[name]}")


def _foreign(draft: Object) -> Episode:
    if draft.get("status") == "failed":
        draft |= {"outcome": None, "success": None}
    elif draft.get("outcome") is None and draft.get("success") is not None:
        draft["outcome"] = float(draft["success"])
    for holder in (draft, *draft["steps"]):
        if holder.get("meta"):
            holder["meta"] = scrubbed(holder["meta"])
    contexts = [step.pop("context", None) for step in draft["steps"]]
    episode = Episode.model_validate(draft)
    for step, context in zip(episode.steps, contexts, strict=True):
        if context is not None:  # set here, since validation would copy each of its messages
            step.context = context
    return with_ending(episode)
