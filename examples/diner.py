"""A simulated user with no model: a diner who has a dish in mind, and lets hints slip.

    perstep run --env dialogue --set env.user=examples/diner.py:diner \
        --set env.data=examples/diner.jsonl
"""


def diner(reply, wants, progress, rng):
    """`wants` is a column of the task. Progress is the share of it in the best offer so far."""
    missing = [word for word in wants if word not in reply.lower()]
    return {
        "says": f"Could it have {rng.choice(missing)} in it?" if missing else "Perfect.",
        "progress": max(progress, 1 - len(missing) / len(wants)),
    }
