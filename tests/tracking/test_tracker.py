import cv2
import numpy as np
import pytest

from aeroedge import Detections, Tracker
from aeroedge.tracking.camera_motion import Motion, find_sudden_motion
from aeroedge.tracking.picture_motion import _similarity_at
from benchmarks.flights import FLIGHTS, as_detected, manoeuvres, score_ids, search

NAMES = ("car", "van", "motor", "Person")
BLANK = np.zeros((360, 640, 3), np.uint8)
PARKED = [(50, 300), (200, 320), (400, 280), (600, 310)]


def boxes_at(*centres_xy, class_id=0, confidence=0.8, half_wh=(10, 10)):
    """Cut to a picture of BLANK's size, as a detector's are."""
    centres = np.reshape(centres_xy, (-1, 2))
    xyxy = np.hstack([centres - half_wh, centres + half_wh]).clip(0, (640, 360) * 2).astype(np.float32)
    columns = (np.broadcast_to(value, len(xyxy)) for value in (confidence, class_id))
    return Detections(xyxy, *columns)[(xyxy[:, 2:] - xyxy[:, :2]).min(axis=1, initial=99) > 4]


def follow(frames, **options):
    tracker = Tracker(class_names=NAMES, **options)
    return [tracker(found, index / 30, BLANK) for index, found in enumerate(frames)]


def ids_in(results):
    return {one for found in results for one in found.tracker_id.tolist()}


class Ground:
    def read(self):
        return cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8), (0, 0), 1)


@pytest.mark.parametrize(("flight", "sees"), [*((name, True) for name in FLIGHTS), ("jolted", False)])
def test_ids_hold_while_the_camera_moves(flight, sees):
    rng, tracker = np.random.default_rng(0), Tracker()
    times_s, scenes = zip(*manoeuvres(flight, 60, (360, 640), seed=3), strict=True)
    tracked = [
        tracker(as_detected(scene, rng), time_s, scene.image if sees else None)
        for time_s, scene in zip(times_s, scenes, strict=True)
    ]
    assert all(len(set(found.tracker_id)) == len(found) for found in tracked)
    switches, covered = score_ids(scenes, [(found.xyxy, found.tracker_id) for found in tracked])
    assert covered > 0.8 and switches < 0.004 * sum(len(scene.xyxy) for scene in scenes)


def test_with_two_objects_in_view_the_picture_shows_how_the_camera_moved():
    rng, seeing, blind, results = np.random.default_rng(0), Tracker(), Tracker(), []
    for time_s, scene in search(Ground(), 90, seed=1):
        found = as_detected(scene, rng, false_boxes=0)
        results.append((seeing(found, time_s, scene.image), blind(found, time_s)))
    with_pictures, without = map(ids_in, zip(*results, strict=True))
    assert len(with_pictures) == 2 < len(without)


def test_the_score_counts_a_changed_id():
    scenes = [scene for _, scene in manoeuvres("steady", 3, (180, 320), seed=0)]
    assert score_ids(scenes, [(one.xyxy, one.vehicle_id) for one in scenes]) == (0, 1)
    assert score_ids(scenes[:1] * 2, [(scenes[0].xyxy, scenes[0].vehicle_id + 999 * at) for at in (0, 1)])[0] > 3


def test_any_jolt_within_reach_is_found():
    rng = np.random.default_rng(0)
    for _ in range(50):
        before = rng.uniform(0, 1000, (60, 2)) @ (1, 1j)
        jolt = Motion(np.exp(1j * rng.uniform(-0.09, 0.09)), rng.uniform(-150, 150, 2) @ (1, 1j))
        found = find_sudden_motion(before, rng.permutation(jolt(before))[:50], 20, 0)
        assert np.median(np.abs(found(before) - jolt(before))) < 5
    assert find_sudden_motion(before, rng.uniform(0, 1000, (50, 2)) @ (1, 1j), 20, 0) is None


def test_a_turn_and_zoom_are_read_back_from_their_homography():
    rng = np.random.default_rng(0)
    for a, b, x, y, scale in rng.uniform(0.5, 2, (20, 5)):
        found = _similarity_at(scale * np.array([[a, -b, x], [b, a, y], [0, 0, 1]]), *rng.uniform(0, 999, 2))
        assert found == pytest.approx((complex(a, b), complex(x, y)))


def test_only_strong_boxes_start_a_track_and_a_glimpse_is_never_shown():
    assert not ids_in(follow([boxes_at((90, 90), confidence=0.2)] * 60))
    assert not ids_in(follow([boxes_at((90, 90), confidence=0.99), *[boxes_at()] * 9] * 6))
    assert ids_in(follow([boxes_at((90, 90), confidence=0.2)] * 9, confidence=[0.1, 0.9, 0.9, 0.9])) == {1}


def test_a_slow_engine_confirms_a_faint_object_in_as_short_a_time():
    for fps, frames in [(30, 14), (10, 6)]:
        tracker = Tracker()
        shown = [len(tracker(boxes_at((90, 90), confidence=0.3), index / fps)) for index in range(frames)]
        assert shown == [0] * (frames - 1) + [1]


def test_a_track_neither_blinks_nor_changes_class():
    sure, weak, as_van = (boxes_at((90, 90), **more) for more in ({}, {"confidence": 0.15}, {"class_id": 1}))
    results = follow([*[sure] * 5, *[weak] * 30, *[sure] * 5, boxes_at(), boxes_at(), as_van, sure, as_van])
    assert [(found.tracker_id.tolist(), found.class_id.tolist()) for found in results[1:]] == [([1], [0])] * 44
    assert [index for index, found in enumerate(results) if found.carried.any()] == [40, 41]


def test_an_id_outlasts_a_short_absence_but_not_an_outage():
    tracker = Tracker()
    for index in range(60):
        found = tracker(boxes_at(*PARKED, *[(20 + 4 * index, 100)] * (not 20 < index < 45)), index / 30)
    assert sorted(found.tracker_id) == [1, 2, 3, 4, 5]
    for start_s, first_id in [(12, 6), (0, 10)]:  # the second is another video
        found = [tracker(boxes_at(*PARKED), start_s + index / 30) for index in range(3)][-1]
        assert sorted(found.tracker_id) == list(range(first_id, first_id + 4))


@pytest.mark.parametrize("gap", [3, 15, 49])
def test_what_comes_in_where_another_left_gets_a_new_id(gap):
    leaving = [boxes_at(*PARKED, (520 + 5 * index, 100), half_wh=(20, 10)) for index in range(29)]
    entering = [boxes_at(*PARKED, (655 - 5 * index, 100), half_wh=(20, 10)) for index in range(20)]
    results = follow([*leaving, *[boxes_at(*PARKED, half_wh=(20, 10))] * gap, *entering])
    assert len(ids_in(results)) == 6


def test_what_the_camera_swings_back_to_keeps_its_id():
    places = np.array([(x, y) for x in (60, 300, 420, 540) for y in (80, 200, 300)])
    swing = [boxes_at(*(places - (100 * (1 - np.cos(index / 8)), 0))) for index in range(50)]
    assert min(map(len, swing)) == 9 and len(ids_in(follow(swing))) == 12


def test_one_box_an_object_but_a_rider_is_not_their_motorbike():
    def together(class_id, *xyxy):
        return Detections(np.array(xyxy, np.float32), np.array([0.8, 0.7]), np.array(class_id))

    assert len(ids_in(follow([together([0, 1], (50, 50, 90, 70), (52, 51, 91, 72))] * 9))) == 1
    assert len(ids_in(follow([together([0, 0], (50, 50, 150, 70), (50, 50, 80, 70))] * 9))) == 1
    assert len(ids_in(follow([together([2, 3], (50, 50, 90, 70), (52, 51, 91, 72))] * 9))) == 2


@pytest.mark.filterwarnings("error")
def test_any_detections_at_any_times_give_distinct_ids_and_finite_boxes():
    rng, tracker, time_s = np.random.default_rng(0), Tracker(), 0
    pictures = [None, BLANK, BLANK[:9], *rng.integers(0, 256, (2, 64, 96, 3), np.uint8)]
    for _ in range(1500):
        time_s += rng.choice([0, 1e-4, 0.03, 0.03, 0.5, 1.9])
        centres = rng.uniform(0, rng.choice([30, 300]), (rng.integers(12), 2))
        found = tracker(boxes_at(*centres, class_id=rng.integers(9)), time_s, pictures[rng.integers(5)])
        assert len(set(found.tracker_id)) == len(found) and np.isfinite(found.xyxy).all()
