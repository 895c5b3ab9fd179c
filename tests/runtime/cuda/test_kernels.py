"""Each kernel against its CPU twin, through the real pipeline, with a scripted network in the middle."""

from contextlib import closing

import numpy as np
import pytest

from aeroedge import EngineError, Frame
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.runtime.decode import DecodeOptions, Decoder
from aeroedge.runtime.preprocess import Preprocessor
from tests.support.pictures import assert_same, noise_frame

cu = pytest.importorskip("cuda.bindings.driver")
from aeroedge.runtime.cuda.driver import call, current  # noqa: E402
from aeroedge.runtime.cuda.memory import PinnedMemory  # noqa: E402
from aeroedge.runtime.cuda.pipeline import CudaPipeline  # noqa: E402

pytestmark = pytest.mark.gpu

FORMATS = [
    *((name, {}) for name in ("bgr", "rgb", "bgrx", "gray")),
    *(
        (name, {"matrix": matrix, "full_range": full_range})
        for name in ("nv12", "i420")
        for matrix in ("bt601", "bt709")
        for full_range in (False, True)
    ),
]


class ScriptedNetwork:
    """Copies its input out to `tensors`, and its outputs in from there."""

    capturable = True

    def __init__(self, device, contract):
        with current(device.context):
            self.tensors = {
                name: np.asarray(PinnedMemory(device.context, 4 * np.prod(shape).item()))
                .view(np.float32)
                .reshape(shape)
                for name, shape in contract.shapes.items()
            }
        self.tensors["logits"][:], self.tensors["distances"][:] = -9, 1

    def bind(self, addresses, stream):
        def enqueue():
            for name, array in self.tensors.items():
                if name == "images":
                    call(cu.cuMemcpyDtoHAsync, array.ctypes.data, addresses[name], array.nbytes, stream)
                else:
                    call(cu.cuMemcpyHtoDAsync, addresses[name], array.ctypes.data, array.nbytes, stream)

        return enqueue

    def close(self):
        self.tensors = {}


def contract_of(spec, classes=3, needs_nms=True, strides=(8, 16), **head):
    cells = sum((spec.size_hw[0] // stride) * (spec.size_hw[1] // stride) for stride in strides)
    return Contract(spec, Head(("object",) * classes, cells, strides, needs_nms, **head))


def open_scripted(owner, device, contract, options):
    network = ScriptedNetwork(device, contract)
    return network, owner.enter_context(closing(CudaPipeline(device, lambda: network, contract, options)))


def level_differences(network, pipeline, spec, frame, host_frame):
    pipeline.submit(frame)()
    reference = Preprocessor(spec)
    reference(host_frame)
    return np.abs(network.tensors["images"] - reference.images)[0] / spec.gain_bias_pad()[0][:, None, None]


@pytest.mark.parametrize(("pixel_format", "colours"), FORMATS)
def test_preprocessing_is_within_one_grey_level(owner, device, pixel_format, colours):
    rng = np.random.default_rng(0)
    spec = InputSpec((64, 96), "bgr", 1.0, (104, 117, 123), (57, 58, 59), (0, 114, 255))
    network, pipeline = open_scripted(owner, device, contract_of(spec), DecodeOptions(0.25, 0.7, 10))
    whole_ratios = [(64, 96), (108, 192), (162, 288), (216, 384), (324, 576)]
    edges = [(1, 1), (1, 500), (500, 1), (2, 3), (1080, 1920)]
    for size_hw in [*whole_ratios, *edges, *map(tuple, rng.integers(3, 400, (8, 2)).tolist())]:
        frame = noise_frame(rng, pixel_format, size_hw, **colours)
        assert level_differences(network, pipeline, spec, frame, frame).max() <= 1.001, size_hw


@pytest.mark.parametrize("pixel_format", ["bgr", "nv12", "i420"])
def test_pitched_planes_are_read_by_their_own_pitch(owner, device, pixel_format):
    from tests.support.gpu_arrays import InterfaceArray

    spec = InputSpec((64, 96))
    network, pipeline = open_scripted(owner, device, contract_of(spec), DecodeOptions(0.25, 0.7, 10))
    frame = noise_frame(np.random.default_rng(1), pixel_format, (90, 150))
    pitched = [InterfaceArray(owner, device.context, plane, 10 + 32 * i) for i, plane in enumerate(frame.planes)]
    assert level_differences(network, pipeline, spec, Frame(tuple(pitched), pixel_format), frame).max() <= 1.001


@pytest.mark.parametrize("placement", ["corner", "stretch"])
def test_other_placements_fill_the_input_and_map_boxes_back_as_on_the_cpu(owner, device, placement):
    rng, spec = np.random.default_rng(4), InputSpec((64, 96), placement=placement)
    contract, options = contract_of(spec, class_blind=True, iou=0.3), DecodeOptions(0.25, None, 100)
    network, pipeline = open_scripted(owner, device, contract, options)
    network.tensors["logits"][:] = rng.normal(-1, 2, network.tensors["logits"].shape)
    for size_hw in [(90, 160), (192, 100), (64, 288)]:
        frame = noise_frame(rng, "nv12", size_hw)
        assert level_differences(network, pipeline, spec, frame, frame).max() <= 1.001
        assert len(decode_both_ways(network, pipeline, contract, options, size_hw)) > 5


def test_cropped_and_flipped_views_of_a_lent_frame(owner, device):
    spec = InputSpec((64, 96))
    network, pipeline = open_scripted(owner, device, contract_of(spec), DecodeOptions(0.25, 0.7, 10))
    (lent,) = pipeline.lend_planes("bgr", (120, 200))
    lent[:] = np.random.default_rng(2).integers(0, 256, lent.shape)
    for view in (lent[7:90, 11:170], lent[::-1], lent[:, ::-1, ::-1], lent.transpose(1, 0, 2), lent[::2, ::3]):
        assert level_differences(network, pipeline, spec, Frame((view,)), Frame((view.copy(),))).max() <= 1.001


def decode_both_ways(network, pipeline, contract, options, frame_hw):
    logits, distances = network.tensors["logits"][0], network.tensors["distances"][0]
    expected = Decoder(contract, options)(logits, distances, contract.input.letterbox(frame_hw))
    assert_same(pipeline.submit(Frame((np.zeros((*frame_hw, 3), np.uint8),)))()[0], expected)
    return expected


@pytest.mark.parametrize("needs_nms", [True, False])
@pytest.mark.parametrize(
    ("confidence", "iou", "max_detections"), [(0.25, 0.7, 4096), (0.5, 0.3, 40), (0, 0, 7), (0.1, 1, 33)]
)
def test_decoding_gives_the_same_boxes_in_the_same_order(owner, device, needs_nms, confidence, iou, max_detections):
    rng = np.random.default_rng(3)
    contract = contract_of(InputSpec((160, 224)), 19 if max_detections == 40 else 3, needs_nms)
    options = DecodeOptions(confidence, iou, max_detections)
    network, pipeline = open_scripted(owner, device, contract, options)
    logits, distances = network.tensors["logits"], network.tensors["distances"]
    counts = []
    for mean, decimals, frame_hw in [(-30, 6, (90, 160)), (-5, 6, (333, 217)), (-2, 1, (160, 224)), (1, 0, (7, 9))]:
        logits[:] = rng.normal(mean, 2, logits.shape).round(decimals)  # rounding makes ties, and zeros of both signs
        distances[:] = rng.uniform(-0.3, 3, distances.shape).round(decimals)
        counts.append(len(decode_both_ways(network, pipeline, contract, options, frame_hw)))
    assert max(counts) >= min(max_detections // 2, 100)


@pytest.mark.parametrize(
    ("head", "max_detections"),
    [
        ({"angle": "logit", "bins": 4}, 4096),
        ({"angle": "radians", "class_blind": True}, 30),
        ({"angle": "radians", "needs_nms": False}, 100),
    ],
)
def test_oriented_decoding_gives_the_same_boxes_in_the_same_order(owner, device, head, max_detections):
    rng = np.random.default_rng(5)
    contract, options = contract_of(InputSpec((160, 224)), **head), DecodeOptions(0.25, 0.4, max_detections)
    network, pipeline = open_scripted(owner, device, contract, options)
    logits, distances = network.tensors["logits"][0], network.tensors["distances"][0]
    for mean, frame_hw in [(-30, (90, 160)), (-5, (333, 217)), (0, (160, 224))]:
        logits[:], distances[:] = rng.normal(mean, 2, logits.shape), rng.uniform(0, 3, distances.shape)
        expected = Decoder(contract, options)(logits, distances, contract.input.letterbox(frame_hw))
        (found,) = pipeline.submit(Frame((np.zeros((*frame_hw, 3), np.uint8),)))()
        assert (found.confidence.tolist(), found.truncated) == (expected.confidence.tolist(), expected.truncated)
        np.testing.assert_allclose(found.xyxyxyxy, expected.xyxyxyxy, atol=1e-3)
        np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=1e-3)
    assert 30 <= len(found) < contract.head.cell_count / 2


@pytest.mark.parametrize(("left_out", "truncated"), [(-1.2, False), (-1.0, True)])
def test_a_sparse_heads_last_cell_is_no_box_and_tells_of_an_overflow(owner, device, left_out, truncated):
    contract, options = (
        Contract(InputSpec((64, 96)), Head(("a", "b"), 4, (8,), True, (3,))),
        DecodeOptions(0.25, 0.7, 9),
    )
    network, pipeline = open_scripted(owner, device, contract, options)
    network.tensors["logits"][:] = [[2, 1, -5, left_out], [0, 3, -5, left_out]]
    network.tensors["distances"][:] = np.transpose([[-10, -10, 20, 20], [-30, -10, 50, 20], [0] * 4, [0, 0, 9, 9]])
    found = decode_both_ways(network, pipeline, contract, options, (64, 96))
    assert (found.xyxy.tolist(), found.truncated) == ([[30, 10, 50, 20], [10, 10, 20, 20]], truncated)


@pytest.mark.parametrize(
    ("max_detections", "count", "truncated"), [(4096, 900, False), (900, 900, False), (899, 899, True)]
)
@pytest.mark.parametrize("needs_nms", [True, False])
def test_900_objects_come_back_or_the_result_says_it_was_cut(
    owner, device, needs_nms, max_detections, count, truncated
):
    contract = contract_of(InputSpec((240, 240)), 1, needs_nms, (8,))
    options = DecodeOptions(0.25, 0.7, max_detections)
    network, pipeline = open_scripted(owner, device, contract, options)
    network.tensors["logits"][:], network.tensors["distances"][:] = np.linspace(0, 5, 900), 0.4
    found = decode_both_ways(network, pipeline, contract, options, (480, 480))
    assert (len(found), found.truncated) == (count, truncated)


@pytest.mark.parametrize("needs_nms", [True, False])
@pytest.mark.parametrize(("tensor", "value"), [("logits", np.nan), ("logits", np.inf), ("distances", np.nan)])
def test_outputs_that_are_not_finite_are_an_error_for_that_frame_alone(owner, device, needs_nms, tensor, value):
    contract = contract_of(InputSpec((64, 96)), needs_nms=needs_nms)
    network, pipeline = open_scripted(owner, device, contract, DecodeOptions(0.25, 0.7, 10))
    frame = Frame((np.zeros((64, 96, 3), np.uint8),))
    network.tensors["logits"][0, 0, 5] = 3
    network.tensors[tensor][0, 1, 5] = value
    with pytest.raises(EngineError, match="NaN or infinity"):
        pipeline.submit(frame)()
    network.tensors[tensor][0, 1, 5] = -1.5 if tensor == "logits" else 1
    assert len(pipeline.submit(frame)()[0]) == 1
