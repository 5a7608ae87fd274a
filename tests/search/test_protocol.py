"""What a strategy may count on, at both levels."""

import asyncio
from functools import partial

import pytest

import perstep
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.episode import text_of
from perstep.core.errors import InputError
from perstep.core.protocols import ModelError
from perstep.core.settings import RunSettings
from perstep.rollout.branches import Branch
from perstep.rollout.play import RefusedError
from perstep.search.core import SearchSettings
from perstep.search.driver import check_environment
from perstep.search.sampling import best_of_n, step_best_of_n
from perstep.search.scoring import environment, number

from games import AnnotatedCoins, Coins, ForkedCoins
from players import rollouts_in, roots
from searching import Writer, played, replied


def copies(episodes):
    """Coins shows each coin before it is called."""
    for episode in episodes:
        shown = [episode.messages[-1], *(step.observation for step in episode.steps)]
        for place in range(episode.shared, len(episode.steps)):
            yield episode.steps[place], float(episode.steps[place].text == text_of(shown[place]))


def good(episodes):
    return [(step, float("good" in step.text)) for e in episodes for step in e.own_steps]


def counting(base):
    class Counting(base):
        taken = []  # noqa: RUF012

        def step(self, action):
            self.taken.append(str(action))
            return super().step(action)

    return Counting


@pytest.mark.parametrize("level", ["episode", "reply"])
def test_choosing_each_step_wins_where_plain_play_does_not(level):
    search = partial(played, step_best_of_n, ForkedCoins, judge=copies, tasks=8, level=level)
    assert all(episode.success for episode in search(branches=12).chosen)
    assert not all(episode.success for episode in search(branches=1).chosen)


def test_a_replay_gives_the_tree_that_forks_give_and_a_seed_decides_it():
    def tree(env, seed=0):
        log = played(step_best_of_n, env, None, copies, tasks=2, seed=seed, side_effects=False)
        return [(e.id, e.parent, e.outcome, e.steps) for e in log.episodes]

    assert tree(Coins) == tree(ForkedCoins) != tree(ForkedCoins, seed=1)


@pytest.mark.parametrize("level", ["episode", "reply"])
def test_every_parent_is_in_the_log_and_has_the_shared_steps(level):
    log = played(step_best_of_n, ForkedCoins, None, copies, tasks=2, level=level).episodes
    by_id = {episode.id: episode for episode in log}
    assert len(by_id) == len(log) > 12
    for child in (episode for episode in log if episode.parent):
        shared = by_id[child.parent.episode].steps[: child.shared]
        assert [s.action for s in shared] == [s.action for s in child.steps[: child.shared]]


def test_no_action_is_tried_where_that_is_not_declared_safe():
    env = counting(Coins)
    with pytest.raises(InputError, match=r"not declared safe.*level=reply"):
        played(step_best_of_n, env, None, copies)
    assert env.taken == []
    episode = played(step_best_of_n, env, None, copies, level="reply").one
    assert env.taken == [step.text for step in episode.steps]
    assert episode.meta["search"]["calls"] == 4 * len(env.taken) == 12


def test_an_environments_own_word_outweighs_its_fork():
    assert played(best_of_n, type("Pure", (Coins,), {"side_effects": False}), None, copies).one
    with pytest.raises(InputError, match="Mails is not declared safe"):
        played(best_of_n, type("Mails", (ForkedCoins,), {"side_effects": True}), None, copies)


@pytest.mark.parametrize(
    ("env", "is_safe"),
    [
        ({"name": "frozen-lake"}, True),
        ({"name": "math"}, True),
        ({"name": "code"}, True),
        ({"name": "math", "sandbox": "none"}, False),
        ({"name": "code", "sandbox": "none"}, False),
        ({"name": "shell"}, False),
        ({"name": "tools", "tools": "games:Echo"}, False),
        ({"name": "agent", "run": "games:Echo"}, False),
    ],
)
def test_which_built_in_environments_are_safe(env, is_safe):
    make = resolve(RunSettings, gather(None, {"env": env})).make_env
    if is_safe:
        check_environment(make, SearchSettings())
    else:
        with pytest.raises(InputError, match="not declared safe"):
            check_environment(make, SearchSettings())


class Telling(AnnotatedCoins):
    def reset(self, *, seed, options):
        seen, info = super().reset(seed=seed, options=options)
        return seen, info | {"solution": "SECRET", "reference": "SECRET"}

    def step(self, action):
        *answer, info = super().step(action)
        return *answer, info | {"feedback": "HINT", "note": "HINT"}


@pytest.mark.parametrize("level", ["episode", "reply"])
def test_a_judge_sees_nothing_that_the_environment_knows(level):
    seen = []
    log = played(step_best_of_n, Telling, None, lambda log: seen.extend(log) or [], level=level)
    assert max(len(episode.steps) for episode in seen) == 3
    for episode in seen:
        assert (episode.outcome, episode.success, episode.reference) == (None, None, None)
        assert not any(step.reward or step.feedback for step in episode.steps)
        assert "SECRET" not in str(episode)
        assert "HINT" not in str(episode)
    assert (log.one.reference, log.one.steps[0].feedback[0].text) == ("SECRET", "HINT")
    assert log.one.outcome is not None


def test_what_is_revealed_steers():
    seen = []
    played(best_of_n, Telling, None, lambda log: seen.extend(log) or [], reveal="feedback")
    assert all("HINT" in str(e) and "SECRET" not in str(e) and e.outcome is None for e in seen)
    log = played(best_of_n, ForkedCoins, None, environment, reveal="outcome", branches=8)
    assert log.one.score == max(e.score for e in log.episodes) > min(e.score for e in log.episodes)


def test_each_step_is_judged_once_and_waiting_searches_share_a_call():
    batches = []

    def noting(episodes):
        batches.append([(e.group, len(e.own_steps)) for e in episodes])
        return copies(episodes)

    async def together(search):
        node = search.root
        while node.status == "open":
            [node] = await search.propose(node)
            await barrier.wait()
            await search.score([node, node])
            await search.score([node])
        assert None not in search.step_scores(node)
        return node

    barrier = asyncio.Barrier(5)
    played(together, ForkedCoins, None, noting, tasks=5)
    assert [sorted(batch) for batch in batches] == [[(f"p/run/{n}", 1) for n in range(5)]] * 3


def judged(*scores, whole=None, **keys):
    said = [[] if s is None else [{"source": "j", "score": s} | keys] for s in scores]
    overall = [] if whole is None else [{"source": "j", "score": whole}]
    return perstep.Episode(steps=[{"feedback": own} for own in said], feedback=overall)


@pytest.mark.parametrize(
    ("node", "how", "expected"),
    [
        (judged(0.5, 0.2, 0.8), None, 0.2),
        (judged(0.5, 0.2, 0.8, kind="value"), None, 0.8),
        (judged(0.5, 0.2, whole=0.9), None, 0.9),
        (judged(0.5, 0.2, whole=0.9), "last", 0.2),
        (judged(0.5, 0.2, whole=0.9), "product", 0.1),
        (judged(0.5, None, 0.2), "mean", 0.35),
        (judged(None, whole=0.9), "min", 0.9),
        (judged(None, None), None, 0),
        (judged(0.5, float("nan"), missing=True), None, None),
    ],
)
def test_a_nodes_number(node, how, expected):
    assert number(node, 0, "j", how) == pytest.approx(expected)


def test_a_product_of_scores_below_zero_is_refused():
    with pytest.raises(InputError, match="needs scores from 0 up"):
        number(judged(-0.5, -0.5), 0, "j", "product")


class Contextual(Coins):
    def step(self, action):
        seen, *rest, info = super().step(action)
        return seen, *rest, info | {"context": [{"role": "user", "content": f"Now {seen}"}]}


@pytest.mark.parametrize("env", [ForkedCoins, Contextual])
def test_advice_and_another_model_hold_for_one_step(env):
    async def advising(search):
        [node] = await search.propose(search.root)
        [node] = await search.propose(node, advice="Say left.", model="big", temperature=0.5)
        return (await search.propose(node))[0]

    own, big = Writer(), Writer(["left"])
    steps = played(advising, env, own, models={"big": big}, side_effects=False).one.steps
    assert (big.prompts[0].messages, big.temperatures) == (steps[1].context, [0.5])
    assert text_of(steps[1].context).endswith("\n\nSay left.")
    assert (steps[1].train, steps[1].meta["written_by"]) == (False, "big")
    assert len(own.prompts) == 2
    assert not any("Say left." in text_of(prompt.messages) for prompt in own.prompts)


def test_a_branch_of_a_rollout_can_be_advised():
    rollouts = rollouts_in(ForkedCoins)
    [branch] = rollouts.branch([Branch(roots(rollouts)[0], 1, advice="Think.")], "again")
    assert [bool(step.context) for step in branch.steps] == [False, True, False]
    assert text_of(branch.steps[1].context).endswith("Think.")


def test_an_action_can_be_put_in_and_notes_reach_the_log():
    async def putting(search):
        node = search.root
        while node.status == "open":
            seen = node.steps[-1].observation if node.steps else node.messages
            node = await search.put(node, text_of(seen))
            node.steps[-1].meta["mine"] = len(node.steps)
        return node

    episode = played(putting, ForkedCoins).one
    assert (episode.success, episode.meta["search"]["calls"]) == (True, 0)
    assert [step.meta["mine"] for step in episode.steps] == [1, 2, 3]


@pytest.mark.parametrize("level", ["episode", "reply"])
def test_a_refusal_ends_the_episode_and_sends_nothing(level):
    async def refusing(search):
        await search.propose(search.root, steps=None if search.executes else 1)
        raise RefusedError("no")

    env = counting(ForkedCoins)
    episode = played(refusing, env, level=level).one
    assert (episode.status, episode.reason, episode.success) == ("truncated", "no", False)
    assert len(env.taken) == (3 if level == "episode" else 0)


def test_a_branch_that_breaks_is_logged_and_never_chosen():
    class Brittle(ForkedCoins):
        def step(self, action):
            return super().step(action) if action == "left" else 1 / 0

    log = played(step_best_of_n, Brittle, None, copies, branches=8)
    assert [step.text for step in log.one.steps] == ["left"] * 3
    assert any(episode.status == "failed" for episode in log.episodes)


def test_a_search_whose_every_branch_breaks_has_failed():
    def down(*_):
        raise ModelError("it is down")

    episode = played(best_of_n, ForkedCoins, Writer(down), copies).one
    assert (episode.status, episode.reason, episode.success) == ("failed", "it is down", None)


async def forging(search):
    return (await search.propose(search.root, steps=None))[0].model_copy()


async def past_the_end(search):
    await search.propose((await search.propose(search.root, steps=None))[0])


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [(forging, "nodes that it was given"), (past_the_end, "is done"), (best_of_n, "needs a judge")],
)
def test_a_strategys_mistake_stops_the_run(strategy, cause):
    with pytest.raises(InputError, match=cause):
        played(strategy, ForkedCoins)


def three_paragraphs(prompt, rng):
    return "\n\n".join(rng.choices(["good", "bad"], k=3 - prompt.opening.count("\n\n")))


def test_a_reply_is_chosen_paragraph_by_paragraph():
    step, nodes = replied(step_best_of_n, Writer(three_paragraphs), good, branches=8)
    assert step.text == "good\n\ngood\n\ngood"
    assert [step.text[slice(*f.span)].strip() for f in step.feedback] == ["good"] * 3
    assert [piece.continues for piece in nodes[-1].steps] == [False, True, True]


@pytest.mark.parametrize(
    ("pieces", "prefills", "first"),
    [
        ("paragraph", True, ["a\nb\n\n"]),
        ("line", True, ["a\n"]),
        ("none", True, ["a\nb\n\nc"]),
        ("paragraph", False, ["a\nb\n\n", "c"]),
    ],
)
def test_where_a_reply_is_cut(pieces, prefills, first):
    writer = Writer(lambda prompt, _: "a\nb\n\nc"[len(prompt.opening) :], prefills)
    step, nodes = replied(step_best_of_n, writer, good, branches=1, pieces=pieces)
    assert ([piece.text for piece in nodes[0].steps], step.text) == (first, "a\nb\n\nc")


def test_a_reply_can_be_written_again_from_its_middle():
    async def revising(search):
        [draft] = await search.propose(search.root, steps=None)
        return (await search.propose(draft, keep=2, steps=None, start="So", advice="Mind."))[0]

    writer = Writer(["one\n\ntwo\n\nthree", " then\n\nend"])
    step, _ = replied(revising, writer, past=[("Hello.", "Go on.")])
    assert (writer.prompts[1].opening, step.text) == ("one\n\nSo", "one\n\nSo then\n\nend")
    assert text_of(writer.prompts[1].messages).endswith("Go on.\n\nMind.")
