"""The page of TRL's and verl's names, from the table that refusals are worded by."""

from markup import WRITTEN, cell, page, table

from perstep.config.terms import terms

OPENING = f"""\
These tables map TRL 1.21 and verl 0.9.1 to perstep's [settings](reference/settings.md). In perstep,
a *step* is one agent turn, an *episode* is a rollout, a *task* is a prompt, and an *update* is one
training iteration. Names that are the same, such as `learning_rate`, are left out. If you give
`perstep train` one of theirs, it answers with ours. {WRITTEN}"""


def terms_page():
    rl = [(*map(spelt, (t.trl, t.verl, [t.ours])), cell(t.note)) for t in terms()["rl"]]
    offline = [(spelt(t.trl), spelt([t.ours]), cell(t.note)) for t in terms()["offline"]]
    return page(
        [
            "# Terms from TRL and verl",
            OPENING,
            "## RL",
            "verl's names omit the prefix `actor_rollout_ref`.",
            table(("TRL", "verl", "perstep", "Difference"), rl),
            "## DPO and SFT",
            table(("TRL", "perstep", "Difference"), offline),
        ]
    )


def spelt(names):
    return ", ".join(f"`{name}`" for name in names if name)
