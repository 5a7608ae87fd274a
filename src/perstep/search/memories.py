"""Searches that carry what they have learned into later tries."""

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.core.prompts import prompt_text
from perstep.core.settings import Count, RolloutSettings
from perstep.core.steps import seen_messages
from perstep.judges.llm.render import Block
from perstep.judges.llm.stepwise import NO, YES
from perstep.rollout.guidance import recalled
from perstep.search.core import Search
from perstep.search.moves import Rounds, ask_about, best, together
from perstep.search.objections import doubts


async def banks(search: Search, *, rounds: Count = 3, branches: Count = 4) -> Episode:
    """Solve in rounds, which share a bank of checked findings and a bank of strategies tried.

    Our reading of TMAS. After the first round, half of the attempts build on the findings, and the
    others are to take a new way. Each of those has its `name` and `round` under `meta["bank"]`.
    """
    findings, tried, drafts = dict[str, None](), dict[str, None](), list[Episode]()

    async def attempts(name: str, count: int, number: int) -> list[Episode]:
        bank = str(Block(name, "\n".join(findings if name == "experience" else tried)))
        told = "Build on this." if name == "experience" else "These were tried. Take another way."
        nodes = await search.propose(search.root, count, steps=None, advice=bank + told)
        for node in nodes:
            node.meta["bank"] = {"name": name, "round": number}
        for node in nodes if name == "strategies" else ():
            said = await ask_about(
                search, node, bank + prompt_text("search_memory.is_new"), (YES, NO)
            )
            node.meta["bank"]["novel"] = said == YES
        return nodes

    async def lessons(node: Episode) -> tuple[str, str]:
        if found := await doubts(search, node, 0.0):
            finding = " ".join(f"A pitfall: {fault.text}" for fault in found if fault.text)
        else:
            finding = await ask_about(search, node, prompt_text("search_memory.findings"))
        return finding, await ask_about(search, node, prompt_text("search_memory.strategy"))

    latest = await search.propose(search.root, branches, steps=None)
    for number in range(1, rounds):
        await search.score(latest)
        for finding, strategy in await together(map(lessons, latest)):
            findings[finding] = tried[strategy] = None
        shares = {"experience": branches - branches // 2, "strategies": branches // 2}
        made = await together(attempts(name, n, number) for name, n in shares.items() if n)
        drafts, latest = drafts + latest, [node for nodes in made for node in nodes]
    return await best(search, drafts + latest)


async def plan_and_check(search: Search, *, lessons: Location, rounds: Rounds = 3) -> Episode:
    """Plan the next subtask, draft an action for it, and check that against the lessons recalled.

    Nguyen and Shareghi 2024, STEP. `lessons` is what `perstep optimize --method memory` wrote.
    """
    if search.executes:
        raise InputError('a draft is checked before it is executed, which needs level = "reply"')
    root, memory = search.root, RolloutSettings.checked({"guidance": lessons}).guidance
    rules = recalled(memory, seen_messages(root.steps[-1]) if root.steps else root.messages)
    shown = str(Block("rules", rules)) if rules else ""
    subtask = await ask_about(search, root, shown + prompt_text("search_memory.plan"))
    told = plan = f"{shown}Your next subtask: {subtask}"
    for left in reversed(range(rounds + 1)):
        [draft] = await search.propose(root, steps=None, advice=told)
        if (
            not (rules and left)
            or await ask_about(search, draft, shown + prompt_text("search_memory.keeps"), (YES, NO))
            != NO
        ):
            break
        why = await ask_about(search, draft, shown + prompt_text("search_memory.why"))
        told = f"{plan}\nYour draft, {draft.steps[-1].text!r}, was refused: {why}"
    return draft
