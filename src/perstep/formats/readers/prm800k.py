"""PRM800K: a solution built step by step from rated candidates."""

from collections.abc import Iterable

from perstep.formats.conversation.messages import Said, say
from perstep.formats.conversation.transcripts import label, transcript
from perstep.formats.records import Drafts, Object, Record, each
from perstep.formats.values import listed, number, rest, whole


def matches(record: Object) -> bool:
    labels = record.get("label")
    return isinstance(labels, dict) and "steps" in labels and "question" in record


def episodes(records: Iterable[Record]) -> Drafts:
    return each(_episode, records)


def _episode(record: Object) -> Object:
    question, labels = record["question"], record["label"]
    said = [_step(step) for step in listed(labels["steps"], "label.steps")]
    for later in said[1:]:
        later.step["continues"] = True
    meta = rest(record, "question", "label") | rest(labels, "steps")
    meta |= rest(question, "problem", "ground_truth_answer")
    return transcript([say("user", question["problem"]), *said], meta) | {
        "task": question["problem"],
        "reference": question.get("ground_truth_answer"),
        "success": {"solution": True, "found_error": False}.get(labels.get("finish_reason")),
    }


def _step(step: Object) -> Said:
    """Follow the chosen candidate, or the labeller's own text. With neither, take the first."""
    candidates = list(listed(step.get("completions"), "completions"))
    chosen = whole(step.get("chosen_completion"), "chosen_completion")
    if chosen is None and (written := step.get("human_completion")):
        taken = {"text": written if isinstance(written, str) else written["text"], "rating": 1}
    elif candidates:
        taken = candidates.pop(chosen or 0)
    else:  # the labeller gave up here
        return Said({"role": "assistant", "content": ""}, step={"train": False})
    said = say("assistant", taken["text"])
    said.meta = rest({"alternatives": candidates})
    if (rating := number(taken.get("rating"), "rating")) is not None:
        good = [one["text"] for one in candidates if number(one.get("rating"), "rating") == 1]
        said.step["feedback"] = [label(rating, edit=good[0] if good and rating < 0 else None)]
    return said
