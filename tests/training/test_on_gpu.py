"""Training on a real GPU, where the network is replayed as a CUDA graph."""

import pytest

import aeroedge
from tests.support.datasets import PLAIN, TINY_HW

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.real_gpu


@real_gpu
@pytest.mark.parametrize(("model", "precision"), [("aerolight", "auto"), ("aero-yolo26n", "fp16")])
def test_it_learns_across_an_interruption(tiny_set, model, precision):
    settings = PLAIN | {"size_hw": TINY_HW, "batch": 8, "epochs": 150, "validations": 2, "precision": precision}

    def interrupt(point):
        if point.map50 is not None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        aeroedge.train(model, tiny_set, val=tiny_set, settings=settings, device="cuda", on_point=interrupt)
    run = aeroedge.train(model, tiny_set, val=tiny_set, settings=settings, device="cuda")
    assert run.history[-1].map50 > 0.8
    assert aeroedge.evaluate(run.last, tiny_set, device="cpu").map50 == pytest.approx(run.history[-1].map50, abs=0.05)


@real_gpu
def test_it_fine_tunes_with_a_frozen_stage(tiny_set):
    settings = PLAIN | {"size_hw": TINY_HW, "batch": 8, "epochs": 100, "validations": 1, "freeze": 1}
    run = aeroedge.train("starter", tiny_set, val=tiny_set, settings=settings, device="cuda")
    assert run.history[-1].map50 > 0.8
