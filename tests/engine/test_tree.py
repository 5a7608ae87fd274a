from hypothesis import given
from hypothesis import strategies as st

from perstep.engine.tree import Tree, packs

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), max_size=12)


def prefixes(of):
    return {sequence[:n] for sequence in of for n in range(1, len(sequence) + 1)}


@given(sequences)
def test_each_distinct_prefix_has_one_slot(sequences):
    tree, slots = Tree(), {}
    for sequence in sequences:
        expected_size = len(tree) + tree.missing(sequence)
        for depth, slot in enumerate(tree.insert(sequence)):
            assert slots.setdefault(sequence[: depth + 1], slot) == slot
            assert (tree.tokens[slot], tree.depths[slot]) == (sequence[depth], depth)
        assert len(tree) == expected_size
    assert len(tree) == len(set(slots.values())) == len(prefixes(sequences))
    pieces = [piece for run in tree.take_runs() for piece in run.split(2)]
    assert [slot for run in pieces for slot in run.path[-run.new :]] == list(range(len(tree)))


@given(sequences, st.integers(0, 30))
def test_packs_hold_every_sequence_and_pass_the_budget_only_as_a_chain(sequences, budget):
    seen = []
    for tree, paths in packs(sequences, budget):
        seen += paths
        assert len(tree) == len(prefixes(sequences[i] for i in paths))
        assert len(tree) <= max(budget, *map(len, paths.values()))
    assert sorted(seen) == list(range(len(sequences)))


def test_the_turns_of_an_episode_are_one_run_in_one_pack():
    [(tree, _)] = packs([tuple(range(n)) for n in (30, 10, 20)], budget=5)
    assert [run.new for run in tree.take_runs()] == [30]


def test_a_pack_ends_early_only_where_little_is_shared():
    def sizes(trunk):
        sequences = [(0,) * trunk + (branch,) * 30 for branch in range(1, 5)]
        return [len(tree) for tree, _ in packs(sequences, budget=999, enough=50)]

    assert (sizes(2), sizes(40)) == ([62, 62], [160])
