import itertools

import numpy as np
import pytest

from aeroedge import Detections, Frame
from aeroedge.core.frame import checked_size_hw
from aeroedge.core.stamp import Stamp
from aeroedge.tracking.ledger import Ledger
from tests.support import aircraft
from tests.support.datasets import random_boxes
from tests.support.pictures import noise_frame


def see(ledger, time_s, places, class_id=0):
    frame, count = Frame((np.zeros((9, 9, 3), np.uint8),), time_s=time_s), len(places)
    columns = np.tile([1.0, 1, 5, 5], (count, 1)), np.full(count, 0.8), np.full(count, class_id), False
    return ledger.update(frame, Stamp.of(frame), Detections(*columns, np.arange(count), *np.transpose(places)), time_s)


def test_speed_is_that_over_the_ground_and_jitter_is_not_travel():
    rng, ledger = np.random.default_rng(0), Ledger("a", ["car"], itertools.count(), False)
    for time_s in np.arange(0, 12, 1 / 30):
        turn = time_s * 0.2  # 10 m/s, on a circle of 50 m
        true_m = np.array([(0, 0), (6 * time_s, -8 * time_s), (50 * np.sin(turn), 50 * np.cos(turn))])
        objects = see(ledger, time_s, [aircraft.moved(*one) for one in true_m + rng.normal(0, 0.15, (3, 2))])
        assert (objects[0].speed_m_s is None) == (time_s < 0.5)
    assert [one.speed_m_s for one in objects] == pytest.approx([0, 10, 10], abs=0.4)


def test_an_object_is_counted_once_under_its_latest_class_and_stays_while_it_is_followed():
    ledger = Ledger("a", ["car", "van"], itertools.count(), False)
    see(ledger, 0, [aircraft.HOME]), see(ledger, 1, [aircraft.HOME], class_id=1)
    assert +ledger.counts == {1: 1} and not ledger.take_gone(2) and not ledger.take_gone(9, open_ids={0})
    assert [(one.class_name, one.frames, one.has_gone) for one in ledger.take_gone(9)] == [("van", 2, True)]


@pytest.mark.parametrize("pixel_format", ["bgr", "gray", "nv12", "i420"])
def test_a_crop_is_a_small_whole_frame_with_the_object_where_it_says(pixel_format):
    rng = np.random.default_rng(0)
    for size_hw in [(4, 5), (5, 900), (181, 321), (1080, 1920)]:
        frame, xyxy = noise_frame(rng, pixel_format, size_hw), random_boxes(rng, 30, size_hw, (3, 1500))
        found = Detections(xyxy, np.ones(30), np.zeros(30, int))
        for one in Ledger("a", ["car"], itertools.count(), True).update(frame, Stamp.of(frame), found, 0):
            crop, step = one.crop, round((one.xyxy[2] - one.xyxy[0]) / (one.crop.xyxy[2] - one.crop.xyxy[0]))
            assert max(checked_size_hw(pixel_format, crop.frame.planes)) <= 512
            left, top = (round(one.xyxy[axis] - step * crop.xyxy[axis]) for axis in (0, 1))
            assert (crop.frame.planes[0][0, 0] == frame.planes[0][top, left]).all()
