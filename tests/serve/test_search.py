"""`perstep serve --search`."""

import openai
import pytest

from perstep.core.errors import InputError
from perstep.rollout.play import RefusedError

from servers import FakeServer, quick  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick")

LONGEST = {"search": "best-of-n", "judge": f"{__file__}:lengths", "branches": 3}


def lengths(episodes):
    return [(step, len(step.text)) for episode in episodes for step in episode.own_steps]


async def refusing(search):
    raise RefusedError("not today")


async def advising(search):
    return (await search.propose(search.root, steps=None, advice="Be brief."))[0]


def test_a_servers_best_reply_is_sent_and_recorded(serve):
    with FakeServer(["a", "ccc", "bb", "d", "e", "ff"]) as server:
        served = serve(server.url, **LONGEST)
        assert served.chat("Go.", temperature=0.3).choices[0].message.content == "ccc"
        pieces = served.chat("Go.", "ccc", "More.", stream=True)
        assert "".join(p.choices[0].delta.content or "" for p in pieces if p.choices) == "ff"
    assert [body["temperature"] for body in server.requests] == [0.3] * 3 + [1.0] * 3
    [episode] = served.stop()
    recorded = [(s.text, s.feedback[0].score, s.meta["search"]["calls"]) for s in episode.steps]
    assert recorded == [("ccc", 3, 3), ("ff", 2, 3)]


def test_a_local_models_reply_keeps_its_ids(serve, model_folder):
    served = serve(model_folder, **LONGEST)
    answer = served.chat("Go.", max_tokens=4, seed=1)
    [step] = served.stop()[0].steps
    assert answer.choices[0].message.content == step.text
    assert answer.usage.completion_tokens == len(step.tokens.action) <= 4


def test_advice_does_not_stay_in_a_recalled_conversation(serve):
    with FakeServer("ok") as server:
        responses = serve(server.url, search=f"{__file__}:advising").client().responses
        first = responses.create(model="m", input="Go.")
        responses.create(model="m", input="More.", previous_response_id=first.id)
    said = [message["content"] for message in server.requests[1]["messages"]]
    assert said == ["Go.", "ok", "More.\n\nBe brief."]


def test_a_refusal_is_an_error_with_its_reason(serve):
    with FakeServer() as server, pytest.raises(openai.BadRequestError, match="not today") as caught:
        serve(server.url, search=f"{__file__}:refusing").chat("Go.")
    assert caught.value.code == "refused"


def test_there_is_no_search_by_the_episode(serve):
    with pytest.raises(InputError, match="only be by the reply"):
        serve("./none", **LONGEST, level="episode")
