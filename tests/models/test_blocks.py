"""Each block against its equation, worked in NumPy or cell by cell from the block's own leaf layers."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.testing import assert_close

from aeroedge.models import attention, blocks
from aeroedge.models.head import distances_of
from aeroedge.models.network import Neck


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def lively(block):
    """In eval mode, with batch norms that are far from the identity."""
    for layer in block.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                values.uniform_(0.5, 2)
            for values in (layer.bias, layer.running_mean):
                values.normal_()
    return block.eval()


def test_conv_is_convolution_norm_and_silu_and_folds_to_the_same():
    block, x = lively(blocks.Conv(3, 5, 3, 2)), torch.randn(2, 3, 8, 6)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[:, :, ::2, ::2]
    y, norm = torch.tensor(np.einsum("bchwij,ocij->bhwo", windows, block.conv.weight)), block.norm
    y = ((y - norm.running_mean) / (norm.running_var + norm.eps).sqrt() * norm.weight + norm.bias).permute(0, 3, 1, 2)
    assert_close(block(x), y / (1 + (-y).exp()))
    block.fold_norm()
    assert_close(block(x), y / (1 + (-y).exp()))


@pytest.mark.parametrize("training", [False, True])
def test_eeca_equation_1(training):
    block, x = blocks.EECA(), torch.randn(2, 12, 5, 4) + torch.randn(2, 12, 1, 1)
    (taps,) = (parameter.flatten().numpy() for parameter in block.parameters())
    assert len(taps) == 7
    mixed = np.array([np.correlate(means, taps, "same") for means in x.numpy().mean((2, 3))])
    assert_close(block(x.clone().requires_grad_(training)), torch.tensor(mixed).sigmoid()[..., None, None] * x)


def test_a_ghost_convolution_derives_each_ghost_from_one_intrinsic_map():
    block, x = lively(blocks.GhostConv(6, 8, 3)), torch.randn(2, 6, 7, 7)
    intrinsic, ghosts = block(x).chunk(2, 1)
    assert_close(intrinsic, block.intrinsic(x))
    assert_close(ghosts, block.cheap(intrinsic))
    assert block.cheap.conv.weight.shape == (4, 1, 5, 5)


def test_ghost_bottleneck_equation_2():
    block, x = lively(blocks.ghost_bottleneck(8)), torch.randn(2, 8, 6, 6)
    first, second, eeca = block
    assert [one.intrinsic.conv.kernel_size for one in (first, second)] == [(1, 1), (3, 3)]
    assert isinstance(eeca, blocks.EECA)
    assert_close(block(x), x + eeca(second(first(x))))


def test_c2f_ghost_eca_equations_4_to_6():
    block, x = lively(blocks.c2f_ghost_eca(6, 16, depth=3)), torch.randn(2, 6, 6, 6)
    t1, t2 = block.bypass(x), block.enter(x)
    b1 = block.units[0](t2)
    b2 = block.units[1](b1)
    assert t1.shape == t2.shape == (2, 8, 6, 6)
    assert_close(block(x), block.leave(torch.cat([t1, b1, b2, block.units[2](b2)], 1)))


def test_c3k2_joins_both_halves_and_its_unit():
    block, x = lively(blocks.c3k2(6, 16, 4)), torch.randn(2, 6, 6, 6)
    half, (narrow, widen) = block.enter(x), block.units[0]
    assert_close(block(x), block.leave(torch.cat([block.bypass(x), half, half + widen(narrow(half))], 1)))


def test_slim_sppf_equations_7_to_11():
    """Three chained 5x5 pools are pools of 5, 9 and 13."""
    block, x = lively(blocks.SPPF(8)), torch.randn(1, 8, 15, 14)
    x1 = block.enter(x).numpy()
    assert x1.shape[1] == 4
    padded = (np.pad(x1, [(0, 0), (0, 0), (reach,) * 2, (reach,) * 2], constant_values=-np.inf) for reach in (2, 4, 6))
    pools = [
        sliding_window_view(one, (side, side), (2, 3)).max((4, 5)) for one, side in zip(padded, (5, 9, 13), strict=True)
    ]
    assert_close(block(x), block.leave(torch.tensor(np.concatenate([x1, *pools], 1))))


@pytest.mark.parametrize("areas", [1, 4])
def test_area_attention_looks_only_within_a_cells_own_band(areas):
    block, x = lively(attention.AreaAttention(64, areas)), torch.randn(2, 64, 8, 3)
    (query, key), value = block.query_key(x).chunk(2, 1), block.value(x)
    mixed, rows = torch.empty_like(x), 8 // areas
    for image, head, row, column in np.ndindex(2, 2, 8, 3):
        channels, band = slice(32 * head, 32 * head + 32), slice(row // rows * rows, row // rows * rows + rows)
        likeness = query[image, channels, row, column] @ key[image, channels, band].flatten(1) / 32**0.5
        mixed[image, channels, row, column] = value[image, channels, band].flatten(1) @ likeness.softmax(0)
    assert_close(block(x), block.project(mixed + block.position(value)))


def test_a2c2f_is_pairs_of_residual_attention_and_mlp():
    block, x = lively(attention.a2c2f(8, 64, depth=2, areas=4)), torch.randn(1, 8, 4, 4)
    joined = [y := block.enter(x)]
    for pair in block.units:
        for (attend,), (widen, narrow) in pair:
            y = y + attend(y)
            y = y + narrow(widen(y))
        joined.append(y)
    assert_close(block(x), block.leave(torch.cat(joined, 1)))


def test_dff_gates_the_merged_map_by_channel_and_by_place_side_by_side():
    block, joined = lively(attention.DFF(24, 16)), torch.randn(2, 24, 5, 6)
    merged, (narrow, _, widen, _) = block.merge(joined), block.channel_gate
    hidden = nn.functional.silu(merged.mean((2, 3)) @ narrow.weight.flatten(1).T + narrow.bias)
    by_channel = (hidden @ widen.weight.flatten(1).T + widen.bias).sigmoid()[..., None, None]
    by_place = block.spatial_gate[:-1](merged).sigmoid()
    assert by_place.shape == (2, 1, 5, 6)
    assert_close(block(joined), merged * by_channel * by_place)


def test_the_neck_goes_down_then_up():
    neck = lively(Neck([4, 6, 8], [2, 3], blocks.Conv, blocks.Conv))
    fine, middle, coarse = (torch.randn(1, width, side, side) for width, side in ((4, 8), (6, 4), (8, 2)))

    def under(above, lateral):
        return torch.cat([above.repeat_interleave(2, 2).repeat_interleave(2, 3), lateral], 1)

    middle = neck.top_down[1](under(coarse, original := middle))
    finest = neck.top_down[0](under(middle, fine))
    expected = [finest, neck.bottom_up[0](torch.cat([neck.shrink[0](finest), middle], 1))]
    assert_close(neck([fine, original, coarse]), expected)


def test_a_distance_is_its_distributions_mean():
    shares = torch.zeros(16).index_put_((torch.tensor([3, 4]),), torch.tensor([0.75, 0.25]))
    assert distances_of(shares.log()).item() == pytest.approx(3.25)
    assert distances_of(torch.tensor([-0.5])).item() == -0.5
