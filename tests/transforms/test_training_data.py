"""SFT examples and preference pairs as the lines of a log."""

import pytest
from retried import Corridor

import perstep
from perstep import Data, Episode, InputError, PreferencePair, SFTExample
from perstep.formats.training_data import from_log, marked_examples, to_log
from perstep.trainer.run_folder import RunFolder

from scripted_judge import told
from training import imitations, sides_of, trainer, weighted


@pytest.fixture
def once(model_folder, tmp_path, monkeypatch):
    return trainer(model_folder, tmp_path, monkeypatch)


def described(data):
    """All that is learned from."""
    examples = [(weighted(e), e.episode.messages, e.model, e.made_by) for e in data.examples]
    pairs = [(p.label_smoothing, p.margin, p.model, p.made_by) for p in data.pairs]
    return examples, pairs, [[step.text for step in side.steps] for side in sides_of(data.pairs)]


MADE = Data(
    examples=[
        SFTExample(told("a", "b", id="first", outcome=1), [0, 2.5], "critic", "mine"),
        SFTExample(told("a", "c", parent={"episode": "first", "shared": 1})),
    ],
    pairs=[
        PreferencePair(told("d"), told("e", "f"), 0.25, -1.5, "reward", "yours"),
        PreferencePair(told("g"), told("h"), margin=0),
        PreferencePair(told("i"), told("j")),
    ],
)


def test_examples_and_pairs_come_back_from_a_file_apart_from_its_episodes(tmp_path):
    played = [told("x", outcome=1), told("y", status="open")]
    perstep.write([played[0], *to_log(MADE), played[1]], tmp_path / "log.jsonl")
    data = from_log(perstep.read(tmp_path / "log.jsonl"))
    assert [episode.steps[0].text for episode in data.episodes] == ["x", "y"]
    assert list(map(weighted, data.examples)) == [[("a", 0), ("b", 2.5)], [("a", 0), ("c", 1)]]
    assert described(data) == described(MADE)


def test_a_line_names_its_source_and_has_no_outcome_however_often_it_is_written():
    lines = list(to_log(MADE))
    assert (len(lines), lines[0].meta["origin"], lines[0].outcome) == (8, "first", None)
    assert list(to_log(from_log(lines))) == lines


@pytest.mark.parametrize("lost", [2, 3, 7])
def test_a_pair_that_has_lost_a_side_is_refused(lost):
    lines = list(to_log(MADE))
    del lines[lost]
    with pytest.raises(InputError, match="has lost a side"):
        from_log(lines)


def marked(weight, **keys):
    steps = [{"action": "left", "observation": "no"}, {"action": "right", "imitate": weight}]
    return Episode(messages=[{"role": "user", "content": "go"}], steps=steps, **keys)


def test_a_step_that_is_marked_to_imitate_makes_its_episode_an_example():
    data = from_log([marked(2), marked(0), told("a")])
    [example] = marked_examples(data)
    assert (len(data.episodes), weighted(example)) == (3, [("left", 0), ("right", 2)])
    assert marked_examples(Data(data.episodes, [example])) == []


@pytest.mark.parametrize("weight", [-1, "much"])
def test_a_mark_that_is_no_weight_is_refused(weight):
    with pytest.raises(InputError, match="must be a number of 0 or more"):
        marked_examples(Data([marked(weight)]))


def learning(folder, objective, *transforms):
    """A recipe file that learns by one objective."""
    stages = [f'{{transform = "{name}"}}' for name in transforms]
    stages.append(f'{{learn = "policy", objectives = {{{objective} = 1}}}}')
    (file := folder / f"{objective}{len(transforms)}.toml").write_text(
        f"stages = [{', '.join(stages)}]"
    )
    return str(file)


def test_marked_steps_are_learned_with_no_transform(once, tmp_path):
    run = once(learning(tmp_path, "likelihood"), log=[marked(1, task=n) for n in range(4)])
    assert imitations(run.learned[0].examples) == ["right"] * 2
    assert (run.row["examples"], run.row["grad_norm"] > 0) == (2, True)


@pytest.mark.parametrize(
    ("maker", "objective", "method"),
    [
        ("make_sft", "likelihood", None),
        ("make_pairs", "dpo", None),
        ("make_sft", "likelihood", "sft"),
        ("make_pairs", "dpo", "dpo"),
    ],
)
def test_a_runs_examples_can_be_trained_on(once, tmp_path, maker, objective, method):
    first = once(learning(tmp_path, objective, maker), env=Corridor, tasks=3, samples=8)
    file = RunFolder(first.out).examples(1)
    again = once(method or learning(tmp_path, objective), data=file)
    [made], [read] = first.learned, again.learned
    assert not read.episodes
    tasks = read.by_task()
    assert len(tasks) == 2
    for name, own in tasks.items():
        assert described(own) == described(made.by_task()[name])
    assert again.row["grad_norm"] > 0
