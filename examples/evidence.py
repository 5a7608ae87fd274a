"""Choose the two articles, of ten, that answer a HotpotQA question.

perstep train --env examples/evidence.py:Evidence --set env.data=train.json \
    --set env.eval_data=dev.json
"""

from typing import ClassVar


class Evidence:
    """The agent names an article and reads its first sentence, which may point to the other."""

    defaults: ClassVar = {"tasks": 8, "updates": 25}

    def reset(self, *, seed, options):
        task = options["task"]
        self.unread = {title: sentences[0] for title, sentences in task["context"]}
        self.wanted = {title for title, _ in task["supporting_facts"]}
        self.read = []
        return task["question"], {
            "system": "Name an article that helps to answer the question.",
            "choices": list(self.unread),
            "reference": sorted(self.wanted),
        }

    def step(self, action):
        self.read.append(action)
        text, ended = self.unread.pop(action), len(self.read) == 2
        info = {"choices": list(self.unread), "state": self.read}
        if ended:
            info["outcome"] = float(set(self.read) == self.wanted)
        return f"{text} Name another.", float(action in self.wanted), ended, False, info
