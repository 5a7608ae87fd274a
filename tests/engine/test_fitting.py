"""What happens when a pass does not fit."""

import pytest
import torch

from perstep import Data, PreferencePair, SFTExample
from perstep.engine import memory
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scorer
from perstep.trainer.objectives.dpo import dpo
from perstep.trainer.objectives.sft import likelihood

import tiny
from learning import moved, said


def fail_at(engine, passes):
    count = iter(range(10**6))

    def fail(*_):
        if torch.is_grad_enabled() and next(count) in passes:
            raise torch.OutOfMemoryError

    engine.network.model.model.norm.register_forward_hook(fail)


@pytest.mark.parametrize("objective", [likelihood, dpo])
def test_an_update_that_ran_out_of_memory_halfway_is_the_same_update(model_folder, objective):
    good, bad = ([said(f"{n} " * 30, answer * 9) for n in range(4)] for answer in ("yes ", "no "))
    data = Data(examples=list(map(SFTExample, good)), pairs=list(map(PreferencePair, good, bad)))
    plain, cramped = (moved(model_folder, pack_tokens=128) for _ in range(2))
    fail_at(cramped.engine, {2})
    wanted, got = (learner.learn(data, [(1.0, objective)]) for learner in (plain, cramped))
    assert cramped.engine.scorer.computed > plain.engine.scorer.computed
    assert got == pytest.approx(wanted, rel=1e-4)


def test_a_pass_that_never_fits_is_given_up(model_folder):
    learner = moved(model_folder)
    fail_at(learner.engine, range(10**6))
    with pytest.raises(torch.OutOfMemoryError):
        learner.learn(Data(examples=[SFTExample(said("a", "b"))]), [(1.0, likelihood)])
    assert learner.engine.network.checkpoints


@pytest.mark.parametrize(("room", "checkpoints"), [(2000, False), (500, True)])
def test_rows_that_cannot_be_cut_are_checkpointed_where_they_need_it(
    room, checkpoints, monkeypatch
):
    kind, changes = tiny.FLAT["opt"]
    network = Network(tiny.model(kind, **changes))
    monkeypatch.setattr(memory, "learning_bytes", lambda _: room * network.sizes.activations)
    [_] = Scorer(network).packs([ScoreRequest((5,) * 900, (6,))])
    assert network.checkpoints == checkpoints


def test_the_flat_path_learns_from_rows_of_unequal_length_in_one_pass():
    kind, changes = tiny.FLAT["llama4-chunked"]
    requests = [ScoreRequest((n,) * n, (6, 7)) for n in range(3, 12)]
    [scores] = Scorer(Network(tiny.model(kind, **changes))).packs(requests)
    assert len(scores.places) == 18


def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert memory.free_memory(torch.device("cpu")) > 10**6
    limit.write_text("1000000\n")
    assert memory.free_memory(torch.device("cpu")) < 10**6
