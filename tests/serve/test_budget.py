"""`perstep serve --max-cost`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from streams import stream

from perstep.core.errors import InputError

from servers import FakeServer, completion, error, quick  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick")

PRICES = "#fake,input_price=0,output_price=100000"  # so that 10 tokens cost 1
HI = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 10}


def post(served, **options):
    return served.http.post("v1/chat/completions", json=HI | options)


def test_the_budget_holds_at_any_concurrency_and_feedback_goes_on(serve):
    with FakeServer(completion("ok", (1, 5))) as upstream, ThreadPoolExecutor(12) as pool:
        served = serve(upstream.url + PRICES, max_cost=3)
        served.chat("hi", path="episodes/e/v1", max_tokens=10)
        statuses = sorted(answer.status_code for answer in pool.map(post, [served] * 12))
    assert (statuses, len(upstream.requests)) == ([200] * 4 + [402] * 8, 5)
    assert served.note("episodes/e/v1", outcome=1).status_code == 200
    assert len(served.stop()) == 5


@pytest.mark.parametrize(("usage", "calls"), [((1, 5), 5), (None, 3)])
def test_a_stream_costs_its_usage_which_is_asked_for_or_else_its_most(serve, usage, calls):
    with FakeServer(stream("ok", usage)) as upstream:
        served = serve(upstream.url + PRICES, max_cost=3)
        answers = [post(served, stream=True) for _ in range(6)]
    assert [answer.status_code for answer in answers] == [200] * calls + [402] * (6 - calls)
    assert upstream.requests[0]["stream_options"] == {"include_usage": True}
    assert answers[0].content.split() == stream("ok").body.split()


def test_a_request_with_no_limit_gets_one_that_the_budget_can_pay(serve):
    with FakeServer([error(429), "ok"]) as upstream:
        served = serve(upstream.url + PRICES, max_cost=20)
        assert [post(served, max_tokens=None).status_code for _ in range(2)] == [429, 200]
        assert post(served, max_tokens="all").status_code == 400
        assert post(served, n=30).status_code == 402
    assert [190 < body["max_tokens"] <= 200 for body in upstream.requests] == [True, True]


@pytest.mark.parametrize("search", [{}, {"search": f"{__file__}:once"}])
def test_the_budget_holds_after_a_kill_in_mid_call(serve, tmp_path, search):
    def reply(_):
        if len(upstream.requests) == 2:  # what a kill would leave, for the next server's log
            for file in tmp_path.glob("0.jsonl*"):
                shutil.copy(file, file.with_name(f"1{file.name[1:]}"))
        return completion("ok", (1, 10))

    with FakeServer(reply) as upstream:
        first = serve(upstream.url + PRICES, max_cost=3.5, **search)
        assert [post(first).status_code for _ in range(2)] == [200, 200]
        first.stop()
        second = serve(upstream.url + PRICES, max_cost=3.5, **search)
        assert [post(second).status_code for _ in range(2)] == [200, 402]


async def once(search):
    return (await search.propose(search.root, steps=None))[0]


def test_a_budget_needs_prices(serve):
    with FakeServer() as upstream, pytest.raises(InputError, match="needs the prices"):
        serve(upstream.url, max_cost=1)
