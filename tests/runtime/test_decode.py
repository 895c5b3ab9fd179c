import numpy as np
import pytest

from aeroedge import EngineError, InputError
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.core.letterbox import fit
from aeroedge.runtime.decode import DecodeOptions, Decoder, nms

SPEC = InputSpec((32, 32))


def decode(logits, needs_nms, frame_hw=(64, 128)):
    """A 4x4 grid at stride 8, each box reaching one stride from its cell's centre."""
    dense = np.full((2, 16), -9, np.float32)
    for (class_id, cell), logit in logits.items():
        dense[class_id, cell] = logit
    decoder = Decoder(Contract(SPEC, Head(("a", "b"), 16, (8,), needs_nms)), DecodeOptions(0.25, 0.3, 100))
    return decoder(dense, np.ones((4, 16), np.float32), fit(frame_hw, SPEC.size_hw))


def test_nothing_found_is_an_empty_result():
    found = decode({}, True)
    assert (found.xyxy.shape, found.confidence.dtype, found.class_id.dtype) == ((0, 4), np.float32, np.int32)
    assert not found.truncated


def test_a_box_worked_by_hand():
    # Cell 6 is centred at (20, 12), so its box is (12, 4, 28, 20). The frame is scaled by 1/4 and starts at y = 8.
    found = decode({(1, 6): 0.0}, True)
    assert (found.xyxy.tolist(), found.confidence.tolist(), found.class_id.tolist()) == ([[48, 0, 112, 48]], [0.5], [1])


def test_what_each_kind_of_head_keeps():
    logits = {(0, 5): 3, (1, 5): 2, (0, 6): 1, (1, 9): 0.5, (0, 10): -1.2}
    assert decode(logits, True, (32, 32)).class_id.tolist() == [0, 1]  # cell 6 overlaps cell 5; cell 9 is another class
    assert decode(logits, False, (32, 32)).class_id.tolist() == [0, 1, 0, 1]


def test_a_box_in_the_padding_is_dropped():
    assert len(decode({(0, 1): 5, (0, 9): 4}, False, (8, 64))) == 1


def test_nan_is_an_error_and_not_an_empty_frame():
    with pytest.raises(EngineError, match="NaN"):
        decode({(0, 3): np.nan}, True)


@pytest.mark.parametrize("options", [(25, 0.7, 10), (np.nan, 0.7, 10), (0.2, -1, 10), (0.2, 0.7, 0)])
def test_bad_options(options):
    with pytest.raises(InputError, match=r"It must be a .*number from"):
        DecodeOptions(*options)


def greedy_nms(xyxy, class_id, iou):
    kept = []
    for index, box in enumerate(xyxy):
        rivals = xyxy[kept][class_id[kept] == class_id[index]]
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(1)
        union = (rivals[:, 2:] - rivals[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        if not (shared > iou * union).any():
            kept.append(index)
    return kept


@pytest.mark.parametrize("seed", range(12))
def test_nms_is_the_greedy_one(seed):
    rng = np.random.default_rng(seed)
    count, iou = [1, 2, 40, 300, 513, 1500][seed % 6], [0.25, 0.5, 0.75][seed % 3]
    corner = rng.integers(0, 60, (count, 2))
    xyxy, class_id = np.hstack([corner, corner + rng.integers(0, 25, (count, 2))]), rng.integers(0, 1 + seed % 4, count)
    assert nms(xyxy.T.astype(np.float32), class_id, iou, count).tolist() == greedy_nms(xyxy, class_id, iou)


def test_a_chain_of_overlaps_keeps_every_other_box():
    left = np.arange(600, dtype=np.float32)
    chain = np.stack([left, 0 * left, left + 4, 0 * left + 1])
    assert nms(chain, np.zeros(600, int), 0.5, 600).tolist() == list(range(0, 600, 2))
