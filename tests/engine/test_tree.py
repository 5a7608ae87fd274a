from hypothesis import given
from hypothesis import strategies as st

from perstep.engine.tree import Tree, batches, packs

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), max_size=12)


def prefixes(of):
    return {sequence[:n] for sequence in of for n in range(1, len(sequence) + 1)}


@given(sequences)
def test_each_distinct_prefix_has_one_slot(sequences):
    tree, slots = Tree(), {}
    for sequence in sorted(sequences):
        expected_size = len(tree) + tree.missing(sequence)
        for depth, slot in enumerate(tree.insert(sequence)):
            assert slots.setdefault(sequence[: depth + 1], slot) == slot
            assert (tree.tokens[slot], tree.depths[slot]) == (sequence[depth], depth)
        assert len(tree) == expected_size
    assert len(tree) == len(set(slots.values())) == len(prefixes(sequences))


@given(sequences.filter(len))
def test_the_shape_gives_each_slots_parent_and_descendants(sequences):
    tree = Tree()
    paths = [tree.insert(sequence) for sequence in sequences]
    _, parents, ends = tree.shape()
    for path in paths:
        assert parents[path].tolist() == [-1, *path[:-1]]
    for slot in range(len(tree)):
        below = {other for path in paths if slot in path for other in path[path.index(slot) :]}
        assert below == set(range(slot, ends[slot]))


@given(sequences, st.integers(0, 30))
def test_batches_hold_every_sequence_in_rows_that_fit_when_padded(sequences, budget):
    seen = []
    for tree, paths in batches(sequences, budget):
        seen += paths
        rows = tree.rows()
        assert len(rows) == 1 or len(rows) * max(map(len, rows)) <= budget
        assert all(sequences[i] == tuple(tree.tokens[s] for s in paths[i]) for i in paths)
    assert sorted(seen) == list(range(len(sequences)))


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
    assert tree.depths == list(range(30))


def test_a_pack_ends_early_only_where_little_is_shared():
    def sizes(trunk):
        sequences = [(0,) * trunk + (branch,) * 30 for branch in range(1, 5)]
        return [len(tree) for tree, _ in packs(sequences, budget=999, enough=50)]

    assert (sizes(2), sizes(40)) == ([62, 62], [160])


def test_branches_that_cost_more_than_their_tokens_make_smaller_packs():
    sequences = [(0,) * 20 + (branch,) for branch in range(10)]
    assert [len(paths) for _, paths in packs(sequences, 100, branch_cost=20)] == [4, 4, 2]
