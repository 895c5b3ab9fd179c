import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from aeroedge import InputError, list_models
from aeroedge.models.catalog import CATALOG, Architecture
from aeroedge.models.size import count_gflops, count_parameters


def test_each_model_is_within_5_percent_of_its_paper():
    published = {"aero-yolo26n": (1.99e6, 22.5), "aero-yolo26s": (9.16e6, 89.9), "aerolight": (1.83e6, 11.5)}
    counted = {one.name: (one.parameters, one.gflops) for one in list_models()}
    assert counted == {name: pytest.approx(size, rel=0.05) for name, size in published.items()}


def test_aerolight_with_its_switches_off_has_the_size_of_yolov12n():
    baseline = Architecture("aerolight", ("fine_pyramid", "dff")).network(10)
    assert (count_parameters(baseline), count_gflops(baseline)) == pytest.approx((2.57e6, 6.5), rel=0.02)
    assert baseline.strides == (8, 16, 32)


def test_the_count_agrees_with_torchs_own_at_full_size():
    network = Architecture("aero-yolo26n").network(10).eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        levels = network.features(torch.zeros(1, 3, 640, 640))
        network.head(levels), network.teacher(levels)
    assert count_gflops(network.for_inference()) == pytest.approx(counter.get_total_flops() / 1e9, rel=1e-3)


@pytest.mark.parametrize("name", ["aero-yolo26n", "aerolight"])
def test_every_ablation_is_another_network_that_runs(name):
    switches, sizes = CATALOG[name].switches, set()
    for off in itertools.product([False, True], repeat=len(switches)):
        network = Architecture(name, tuple(itertools.compress(switches, off))).network(3).eval()
        cells = sum(64 * 96 // stride**2 for stride in network.strides)
        output = network(torch.rand(2, 3, 64, 96))
        assert (output["logits"].shape, output["distances"].shape) == ((2, 3, cells), (2, 4, cells))
        sizes.add(count_parameters(network))
    assert len(sizes) == 2 ** len(switches)


def test_a_switch_of_another_model_is_refused():
    with pytest.raises(InputError, match=r"no switch 'ghost'.*fine_pyramid, dff"):
        Architecture("aerolight", ("ghost",))


def test_the_seed_decides_the_weights_and_leaves_the_callers_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (next(Architecture("aerolight").network(1, seed).parameters()) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)
