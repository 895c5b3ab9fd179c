"""INT8 by regions: the minimum cut, and the borders that it leaves."""

import itertools
import math

import msgspec
import numpy as np
import onnx
import pytest

from aeroedge import ModelOptions, calibrate
from aeroedge.compiler import graphs
from aeroedge.compiler.importing.source import load_source
from aeroedge.compiler.int8.borders import find_borders
from aeroedge.compiler.int8.layers import choose_layers, in_attention, learned_convolutions
from aeroedge.compiler.int8.min_cut import source_side
from aeroedge.compiler.int8.qdq import Int8Layer, with_int8
from aeroedge.compiler.int8.regions import choose_regions
from aeroedge.core.progress import silent
from aeroedge.workflows.diagnosis.tiny_model import STRIDE, tiny_model

OPTIONS = ModelOptions(strides=(STRIDE,))


@pytest.mark.parametrize("seed", range(40))
def test_no_other_cut_is_cheaper(seed):
    rng = np.random.default_rng(seed)
    inner = range(2, 8)
    edges = [(*rng.choice(8, 2, replace=False).tolist(), rng.exponential()) for _ in range(24)]
    edges += [(*rng.choice(inner, 2, replace=False).tolist(), math.inf) for _ in range(2)]

    def cost(side):
        return sum(price for start, end, price in edges if start in side and end not in side)

    sides = [{0, *chosen} for count in range(7) for chosen in itertools.combinations(inner, count)]
    found = source_side(edges, 0, 1)
    assert 1 not in found and cost(found) == pytest.approx(min(map(cost, sides)))


@pytest.fixture
def graph():
    onnx.save(tiny_model((96, 128), class_bias=-1), "tiny.onnx")
    return graphs.to_graph(load_source("tiny.onnx", None, OPTIONS, silent).model)


def borders_of(graph, names):
    quantized = with_int8(graph, dict.fromkeys(names, Int8Layer(4.0, (-4.0, 4.0))))
    return [one.into for one in find_borders(graphs.to_graph(graphs.to_model(quantized)))]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([1], ["int8", "float"]),
        ([1, 2], ["int8", "float"]),  # in a row
        ([0, 2], ["int8", "float"] * 2),
        ([2, 3, 4, 5], ["int8", "float"]),  # through a residual Add and a Concat
    ],
)
def test_borders_counted_by_hand(graph, positions, expected):
    layers = learned_convolutions(graph)
    assert borders_of(graph, [layers[at].name for at in positions]) == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_layer_with_a_large_error_stays_float_and_regions_stay_whole(graph, seed):
    rng = np.random.default_rng(seed)
    names = [node.name for node in learned_convolutions(graph)[1:6]]
    errors = dict(zip(names, rng.uniform(0, 1e-3, len(names)), strict=True))
    assert choose_regions(graph, errors) == set(names)
    errors[loud := names[rng.integers(len(names))]] = 1.0
    chosen = choose_regions(graph, errors)
    assert chosen and loud not in chosen and len(borders_of(graph, chosen)) <= 5


def test_the_stem_and_attention_stay_float_however_harmless_they_look(graph, frames_folder):
    table = calibrate(
        "tiny.onnx", frames_folder, "table.json", options=msgspec.structs.replace(OPTIONS, size_hw=(96, 128))
    )
    harmless = msgspec.structs.replace(table, sensitivity=dict.fromkeys(table.sensitivity, 0.0))
    chosen = choose_layers(graph, harmless, (), "regions", labelled=True)
    spared = [*learned_convolutions(graph)[:2], *in_attention(graph)]
    assert len(spared) >= 5 and chosen and {node.name for node in spared}.isdisjoint(chosen)
