import numpy as np
import pytest

from aeroedge import Detections, Tracker
from aeroedge.flight.camera_motion import Motion, find_jolt
from benchmarks.flights import FLIGHTS, as_detected, manoeuvres, score_ids


def boxes_at(*centres_xy, class_id=0):
    centres = np.reshape(centres_xy, (-1, 2))
    xyxy = np.hstack([centres - 10, centres + 10]).astype(np.float32)
    return Detections(xyxy, np.linspace(0.9, 0.5, len(xyxy)), np.full(len(xyxy), class_id, np.int32))


@pytest.mark.parametrize("flight", FLIGHTS)
def test_ids_hold_while_the_camera_moves(flight):
    rng, tracker = np.random.default_rng(0), Tracker()
    times_s, scenes = zip(*manoeuvres(flight, 60, (360, 640), seed=3), strict=True)
    tracked = [tracker(as_detected(scene, rng), time_s) for time_s, scene in zip(times_s, scenes, strict=True)]
    assert all(len(set(found.tracker_id)) == len(found) for found in tracked)
    switches, covered = score_ids(scenes, [(found.xyxy, found.tracker_id) for found in tracked])
    assert covered > 0.85 and switches < 0.004 * sum(len(scene.xyxy) for scene in scenes)


def test_the_score_counts_a_changed_id():
    scenes = [scene for _, scene in manoeuvres("steady", 3, (180, 320), seed=0)]
    assert score_ids(scenes, [(one.xyxy, one.vehicle_id) for one in scenes]) == (0, 1)
    assert score_ids(scenes[:1] * 2, [(scenes[0].xyxy, scenes[0].vehicle_id + 999 * at) for at in (0, 1)])[0] > 3


def test_any_jolt_within_reach_is_found():
    rng = np.random.default_rng(0)
    for _ in range(50):
        before = rng.uniform(0, 1000, (60, 2)) @ (1, 1j)
        jolt = Motion(np.exp(1j * rng.uniform(-0.09, 0.09)), rng.uniform(-150, 150, 2) @ (1, 1j))
        found = find_jolt(before, rng.permutation(jolt(before))[:50], 20, 0)
        assert np.median(np.abs(found(before) - jolt(before))) < 5
    assert find_jolt(before, rng.uniform(0, 1000, (50, 2)) @ (1, 1j), 20, 0) is None


def test_an_id_outlasts_a_short_absence_and_a_change_of_class_but_not_an_outage():
    tracker, parked = Tracker(), [(50, 300), (300, 320), (500, 280), (700, 310)]
    for index in range(60):
        found = tracker(
            boxes_at(*parked, *[(4 * index, 100)] * (not 20 < index < 45), class_id=index // 50), index / 30
        )
    assert found.tracker_id.tolist() == [1, 2, 3, 4, 5] and found[-1].tracker_id == 5
    assert len(tracker(boxes_at(), 2).tracker_id) == 0
    assert tracker(boxes_at(*parked), 12).tracker_id.tolist() == [6, 7, 8, 9]
    assert tracker(boxes_at(*parked), 0).tracker_id.tolist() == [10, 11, 12, 13]  # another video


def test_one_object_found_twice_is_one_track():
    assert Tracker()(boxes_at((50, 50), (51, 50), (90, 50))).xyxy[:, 0].tolist() == [40, 80]


@pytest.mark.filterwarnings("error")
def test_any_detections_at_any_times_give_distinct_ids():
    rng, tracker, time_s = np.random.default_rng(0), Tracker(), 0
    for _ in range(1500):
        time_s += rng.choice([0, 1e-4, 0.03, 0.03, 0.5, 1.9])
        found = tracker(boxes_at(*rng.uniform(0, rng.choice([30, 300]), (rng.integers(12), 2))), time_s)
        assert len(set(found.tracker_id)) == len(found)
