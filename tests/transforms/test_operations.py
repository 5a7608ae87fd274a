"""The four general operations, called directly and named in a recipe file."""

import pytest
from retried import Corridor

from perstep import Branch, Data, Episode, Feedback, InputError
from perstep.core.decision import decisions
from perstep.core.episode import text_of
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import find
from perstep.trainer.context import Context, run_stages
from perstep.transforms import add_branches, filter_by, make_pairs, make_sft

from helpers import Repeater
from players import rollouts_in, roots
from training import weighted

RULES = """
from perstep import Branch

def is_long(episode): return len(episode.steps) > 1
def length(episode): return len(episode.steps)
def is_vowel(step): return step.text in "aeiou"
def last_turn(group): return [Branch(group[0], 2)]
def shouted(decision): return decision.step.text.upper()
def terse(decision): return [{"role": "user", "content": "Be terse."}]
def broken(subject): return 1 / 0
"""


@pytest.fixture
def rules(tmp_path):
    (file := tmp_path / "rules.py").write_text(RULES)
    return file


def played(letters, outcome=None, q=(), group="g", **keys):
    """A step for each letter. The first steps get the scores `q`."""
    steps = [{"action": letter, "observation": "ok"} for letter in letters]
    for step, score in zip(steps, q, strict=False):
        step["feedback"] = [{"source": "q", "score": score}]
    opening = [{"role": "user", "content": "go"}]
    named = {"id": letters, "task": group, "group": group}
    return Episode(**named | keys, messages=opening, steps=steps, outcome=outcome)


LOG = [
    played("ab", 1, q=[1, -1], meta={"tidy": 0}),
    played("c", 0, q=[0], meta={"tidy": 2}),
    played("de", None, q=[2], group="h"),
]


def spelt(*episodes):
    """Each episode's actions, with those that are only context in capitals."""
    words = ("".join(s.text if s.train else s.text.upper() for s in e.steps) for e in episodes)
    return " ".join(words)


def paired(data):
    return [spelt(pair.chosen, pair.rejected) for pair in data.pairs]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"where": "success"}, "ab"),
        ({"where": "return"}, "ab"),
        ({"where": "tidy"}, "c"),  # neither 0 nor a missing signal is a yes
        ({"where": lambda episode: episode.group == "h"}, "de"),
        ({"where": lambda episode: len(episode.steps) - 2}, ""),  # nor is -1
        ({"where": "success", "action": "drop"}, "ab"),
        ({"where": "success", "action": "mask"}, "ab C DE"),
        ({"where": "q", "unit": "step"}, "aB C dE"),
        ({"where": lambda step: step.text > "b", "unit": "step", "action": "mask"}, "AB c de"),
        ({"where": lambda group: len(group) > 1, "unit": "group"}, "ab c"),
        ({"where": lambda group: len(group) == 1, "unit": "group", "action": "mask"}, "AB C de"),
    ],
)
def test_a_filter_drops_or_masks_what_its_rule_rejects(options, expected):
    assert spelt(*filter_by(LOG, **options)) == expected
    assert spelt(*LOG) == "ab c de"


def test_a_filters_rule_may_be_in_a_file(rules):
    assert spelt(*filter_by(LOG, where=f"{rules}:is_long")) == "ab de"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"where": "q", "unit": "step", "action": "drop"}, "a step cannot be dropped"),
        ({"where": "return", "unit": "step"}, "'return' cannot be read from a step"),
        ({"where": "q", "unit": "group"}, "'q' cannot be read from a group"),
        ({"where": "missing.py:keep"}, "no such file"),
    ],
)
def test_a_filter_that_cannot_work_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        filter_by(LOG, **options)


def test_a_rule_that_is_misspelt_or_raises_is_named(rules):
    with pytest.raises(InputError, match="Did you mean 'is_long'"):
        filter_by(LOG, where=f"{rules}:is_lung")
    with pytest.raises(InputError, match=r"broken raised ZeroDivisionError.*rules\.py, line"):
        filter_by(LOG, where=f"{rules}:broken")


@pytest.fixture
def lost():
    """One episode that went left three times, and rollouts that go right."""
    [root] = roots(rollouts_in(Corridor, Repeater("left")))
    return root, rollouts_in(Corridor, Repeater("right"))


def forks(episodes):
    """Where each branch leaves its parent, and the first letters of its actions."""
    return [(e.shared, "".join(step.text[0] for step in e.steps)) for e in episodes if e.parent]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"at": "every_turn"}, [(1, "lrr"), (2, "llr")]),
        ({"at": "errors"}, [(1, "lrr")]),
        ({"at": "errors", "branches": 2}, [(1, "lrr")] * 2),
        ({"at": lambda group: [Branch(group[0], 0)]}, [(0, "rr")]),
        ({"at": lambda group: [Branch(group[0], 1, steps=1)]}, [(1, "lr")]),
        ({"at": lambda group: []}, []),
    ],
)
def test_branches_start_where_the_rule_says(lost, options, expected):
    root, rollouts = lost
    root.steps[1].feedback = [Feedback(source="human", score=-1)]
    tree = add_branches([root], rollouts, **options)
    assert (tree[0], forks(tree)) == (root, expected)
    assert all((e.parent.episode, e.group) == (root.id, root.group) for e in tree[1:])


def test_the_most_uncertain_turn_but_the_first_is_redone():
    rollouts = rollouts_in(Corridor)
    root = next(episode for episode in roots(rollouts, samples=8) if len(episode.steps) == 3)
    for step, logprob in zip(root.steps, [-9, -1, -2], strict=True):
        step.tokens.logprobs = [logprob]
    assert [e.shared for e in add_branches([root], rollouts, at="uncertain_turns")] == [0, 2]


def test_a_hint_is_for_the_first_new_step_unless_its_point_has_advice(lost):
    root, rollouts = lost
    points = [Branch(root, 1), Branch(root, 1, advice="ADVICE")]
    _, *branches = add_branches([root], rollouts, at=lambda _: points, hint="HINT")
    prompts = [[text_of(decision.prompt) for decision in decisions(e)] for e in branches]
    assert ["HINT" in prompt for prompt in prompts[0]] == [False, True, False]
    assert ("ADVICE" in prompts[1][1], "HINT" in prompts[1][1]) == (True, False)


def test_a_second_round_of_branches_has_ids_of_its_own(lost, rules):
    root, rollouts = lost
    once = add_branches([root], rollouts, at=f"{rules}:last_turn")
    twice = add_branches(once, rollouts, at=f"{rules}:last_turn")
    assert (forks(twice), len({episode.id for episode in twice})) == ([(2, "llr")] * 2, 3)


@pytest.mark.parametrize(
    ("at", "cause"),
    [
        ("error", "Did you mean 'errors'"),
        (lambda group: [Branch(group[0], 3)], "after 3 steps"),
        (lambda group: [1], "must return a list of perstep.Branch"),
        (lambda group: None, "must return a list of perstep.Branch"),
    ],
)
def test_a_place_that_cannot_be_branched_at_is_refused(lost, at, cause):
    root, rollouts = lost
    with pytest.raises(InputError, match=cause):
        add_branches([root], rollouts, at=at)


RIVALS = [
    played("b", 0.5, meta={"tidy": 3}),
    played("a", 1, meta={"tidy": 1}),
    played("cd", 0),
    played("e"),
    played("f", 9, status="failed"),
    played("z", -9, group="h"),
]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a cd"]),
        ({"pick": "runner_up"}, ["a b"]),
        ({"pick": "rest"}, ["a b", "a cd"]),
        ({"pick": "all"}, ["a b", "a cd", "b cd"]),
        ({"pick": "all", "pair_margin": 0.5}, ["a cd"]),
        ({"pick": "runner_up", "pair_margin": 0.5}, ["a cd"]),
        ({"pair_margin": 1}, []),
        ({"score": "tidy"}, ["b a"]),
        ({"score": lambda episode: ord(episode.id[0])}, ["e a"]),
    ],
)
def test_a_groups_scored_episodes_are_paired(options, expected):
    data = make_pairs(RIVALS, **options)
    assert (paired(data), data.episodes, data.examples) == (expected, RIVALS, [])


def test_ties_and_episodes_that_act_alike_make_no_pair():
    assert paired(make_pairs([played("a", 1), played("b", 1)])) == []
    assert paired(make_pairs([played("a", 1), played("a", 0)])) == []


def test_steps_that_answered_one_prompt_are_paired_after_their_shared_history():
    """At the first prompt "a" has a mean of 0.5. "y" has no rival."""
    log = [played("ab", q=[1, 0]), played("ac", q=[0, 1]), played("xy", q=[0.6, 9])]
    assert paired(make_pairs(log, among="prompt", score="q")) == ["x a", "Ac Ab"]


def test_an_episodes_steps_are_paired_each_after_its_own_history():
    log = [played("abcd", q=[0, 2, 1])]
    assert paired(make_pairs(log, among="episode", score="q", pick="rest")) == ["Ab ABc", "Ab a"]


@pytest.mark.parametrize("among", ["prompt", "episode"])
def test_a_masked_step_is_no_side_of_a_pair(among):
    log = [played("ab", q=[0, 1]), played("c", q=[1])]
    masked = filter_by(log, where="q", unit="step")
    assert make_pairs(log, among=among, score="q").pairs
    assert not make_pairs(masked, among=among, score="q").pairs


def test_a_pair_names_its_learner_and_its_sides_hold_no_verdict(rules):
    [pair] = make_pairs(LOG, score=f"{rules}:length", learner="reward").pairs
    assert (spelt(pair.chosen, pair.rejected), pair.model) == ("ab c", "reward")
    assert (pair.chosen.outcome, pair.chosen.steps[0].feedback) == (None, [])


def test_steps_have_no_return_to_be_paired_by():
    with pytest.raises(InputError, match="'return' cannot be read from a step"):
        make_pairs(LOG, among="prompt")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[("a", 1), ("b", 1)], [("c", 1)], [("d", 1), ("e", 1)]]),
        ({"select": "success"}, [[("a", 1), ("b", 1)]]),
        ({"select": lambda episode: episode.outcome == 0}, [[("c", 1)]]),
        ({"weight": "q"}, [[("a", 1), ("b", 0)], [("d", 2), ("e", 0)]]),
        ({"select": "tidy", "weight": lambda step: 0.5}, [[("c", 0.5)]]),
        ({"weight": "q", "target": lambda decision: "x"}, [[("x", 1)], [("x", 2)]]),
        (
            {"target": lambda decision: "x" if decision.place else None},
            [[("a", 0), ("x", 1)], [("d", 0), ("x", 1)]],
        ),
    ],
)
def test_the_selected_episodes_are_imitated_by_their_steps_weights(options, expected):
    data = make_sft(LOG, **options)
    assert (list(map(weighted, data.examples)), data.episodes, data.pairs) == (expected, LOG, [])


def test_broken_episodes_copies_and_masked_steps_are_not_imitated():
    branch = played("abc", parent={"episode": "e", "shared": 1})
    branch.steps[2].train = False
    log = [played("x", status="failed"), branch]
    assert list(map(weighted, make_sft(log).examples)) == [[("a", 0), ("b", 1), ("c", 0)]]
    rewritten = make_sft(log, target=lambda decision: "x").examples
    assert list(map(weighted, rewritten)) == [[("a", 0), ("x", 1)]]


def exchanges(data):
    return [(text_of(e.episode.messages), spelt(e.episode), e.model) for e in data.examples]


def test_under_another_prompt_each_step_is_an_example_of_its_own(rules):
    def recap(decision):
        return [{"role": "user", "content": "Go on."}] if decision.place else None

    assert exchanges(make_sft(LOG, prompt=recap)) == [("Go on.", "b", None), ("Go on.", "e", None)]
    both = make_sft(LOG[:1], prompt=f"{rules}:terse", target=f"{rules}:shouted", learner="critic")
    assert exchanges(both) == [("Be terse.", "A", "critic"), ("Be terse.", "B", "critic")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weight": "success"}, "'success' cannot be read from a step"),
        ({"target": "q"}, "'q' cannot be read from a decision: name a function"),
        ({"weight": lambda step: float("inf")}, "must be a number of 0 or more"),
    ],
)
def test_examples_that_cannot_be_made_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        make_sft(LOG, **options)


@pytest.fixture
def staged(rules):
    """Run stages from a recipe file beside the rules, and return the data and the metrics."""

    def run(*stages, log=LOG, rollouts=None, **settings):
        file = rules.with_name("mine.toml")
        file.write_text(f"stages = [{', '.join(f'{{{stage}}}' for stage in stages)}]")
        pipeline = Pipeline(find(str(file)), learns=False)
        context = Context(rollouts=rollouts and (lambda: rollouts))
        made = pipeline.stages(pipeline.choose(settings), context)
        return run_stages(made, Data(log), context), context.metrics

    return run


def test_each_filter_of_a_recipe_has_its_own_arguments(staged):
    stages = (
        'transform = "filter", where = "rules.py:is_long"',
        'transform = "filter", where = "rules.py:is_vowel", unit = "step"',
    )
    data, metrics = staged(*stages)
    assert spelt(*data.episodes) == "aB De"
    assert metrics == {"filter_dropped": 1, "filter_2_dropped": 0, "filter_2_masked": 2}
    assert spelt(*staged(*stages, **{"filter_2.where": "q"})[0].episodes) == "aB dE"


def test_a_recipes_rule_can_be_replaced_by_a_function(staged):
    def is_short(episode):
        return len(episode.steps) == 1

    data, _ = staged('transform = "filter", where = "success"', where=is_short)
    assert spelt(*data.episodes) == "c"


def test_a_recipe_branches(staged, lost):
    root, rollouts = lost
    stage = 'transform = "branch", at = "rules.py:last_turn", branches = 2, hint = "HINT"'
    data, metrics = staged(stage, log=[root], rollouts=rollouts)
    assert (forks(data.episodes), metrics["branch_added"]) == ([(2, "llr")] * 2, 2)
    assert "HINT" in text_of(data.episodes[1].steps[2].context)


MAKERS = (
    'transform = "make_pairs", pick = "all", pair_margin = 0.1',
    'transform = "make_sft", select = "return", target = "rules.py:shouted"',
)


def test_a_recipe_makes_pairs_and_examples_side_by_side(staged):
    data, metrics = staged(*MAKERS, log=RIVALS)
    assert paired(data) == ["a b", "a cd", "b cd"]
    assert list(map(weighted, data.examples)) == [[("B", 1)], [("A", 1)]]
    assert (data.pairs[0].made_by, data.examples[0].made_by) == ("make_pairs", "make_sft")
    assert {key: n for key, n in metrics.items() if n} == {
        "make_pairs_pairs": 3,
        "make_sft_examples": 2,
    }


def test_a_filter_after_a_maker_drops_what_was_made_from_the_dropped_episodes(staged):
    def is_not_b(episode):
        return episode.id != "b"

    stages = (*MAKERS, 'transform = "make_sft", select = "tidy"', 'transform = "filter"')
    data, _ = staged(*stages, log=RIVALS, where=is_not_b)
    assert paired(data) == ["a cd"]
    assert list(map(weighted, data.examples)) == [[("A", 1)], [("a", 1)]]


def test_a_late_filter_says_that_it_cannot_trace_episodes_with_no_id(staged, caplog):
    stages = (*MAKERS, 'transform = "filter", where = "success"')
    staged(*stages)
    assert "no id" not in caplog.text
    staged(*stages, log=[played("a", 1, id=None), played("b", 0, id=None)])
    assert "Episodes with no id were dropped, but not the examples" in caplog.text


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ('transform = "filter"', "where"),
        ('transform = "filter", wher = "q"', "Did you mean 'where'"),
        ('transform = "filter", where = "q", unit = "turn"', "unit"),
        ('transform = "filter", where = "rules.py:broken"', "broken raised ZeroDivisionError"),
        ('transform = "branch", at = "errors", branches = 0', "branches"),
        ('transform = "branch", at = "errors"', "branch needs --env and --model"),
        ('transform = "make_pairs", pick = "best"', "pick"),
        ('transform = "make_pairs", pair_margin = -1', "pair_margin"),
        ('transform = "make_sft", weight = "rules.py:absent"', "absent"),
    ],
)
def test_a_bad_stage_is_refused(staged, stage, cause):
    with pytest.raises(InputError, match=cause):
        staged(stage)
