"""A rule that says what was wrong with a move on the frozen lake, for `perstep optimize`."""

import re

from perstep import contexts, text_of


def moves(episodes):
    for episode in episodes:
        for step, shown in zip(episode.steps, contexts(episode), strict=True):
            holes, goal = re.findall(r": ([a-z ]+)\.", text_of(shown[-1]))
            safe = [move for move in goal.split() if move not in holes.split()]
            if step.text in holes.split():
                yield step, {"score": -1, "text": f"There is a hole {step.text}."}
            elif safe and step.text not in safe:
                yield step, {"score": -0.5, "text": f"The goal is {safe[0]}: go {safe[0]}."}
