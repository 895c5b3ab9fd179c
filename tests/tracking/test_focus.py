"""Focus, with a detector that knows the truth; then through `detect`, with a real engine."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detections, Focus, InputError, detect
from aeroedge.core.boxes import ious
from aeroedge.data.scenes import generate_flight
from aeroedge.runtime.backends.base import RegionBoxes
from aeroedge.runtime.tiles import Tiling
from aeroedge.tracking.camera_motion import Motion
from aeroedge.tracking.focus.budget import Budget
from aeroedge.tracking.focus.planner import Planner
from aeroedge.tracking.picture_motion import GroundMotion
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support.pictures import scene

FRAME_HW, TILE_HW = (540, 960), (160, 160)  # 32 tiles, as 4K has of 640x640


class Oracle:
    """A tile shows its part of each of `xyxy`. The whole frame shows only objects that are larger than a tile."""

    class_names, max_detections, tiling = ("car",), 4096, Tiling(TILE_HW)

    def __init__(self, xyxy=(), confidence=0.8):
        self.xyxy, self.confidence = np.reshape(xyxy, (-1, 4)), confidence

    def size_hw(self, frame):
        return frame.size_hw

    def search(self, frame, regions):
        return RegionBoxes.of([self._in(region) for region in regions])

    def _in(self, region):
        corner = np.tile(region[:2], 2)
        xyxy = (self.xyxy.clip(corner, np.tile(region[2:], 2)) - corner).astype(np.float32)
        least_side = 4 if region[2] - region[0] <= TILE_HW[1] else TILE_HW[1]
        xyxy = xyxy[(xyxy[:, 2:] - xyxy[:, :2]).min(axis=1) > least_side]
        return Detections(xyxy, np.full(len(xyxy), self.confidence, np.float32), np.zeros(len(xyxy), np.int32))


def test_four_passes_hold_moving_traffic_under_a_moving_camera():
    focus, tally, ids, carried = Focus(oracle := Oracle(), passes=4), np.zeros(3), {}, []
    for number, truth in enumerate(generate_flight(50, FRAME_HW, seed=1)):
        oracle.xyxy = truth.xyxy
        found = focus(truth.image)
        assert len(focus.regions) == 4 and not (focus.regions[:, :2] % 2).any()
        if number >= 2 * focus.sweep_frames:
            overlap = ious(truth.xyxy, found.xyxy)
            is_held = overlap.max(axis=1) > 0.5
            tally += is_held.sum(), len(found), len(truth.xyxy)
            carried.append(found.carried.mean())
            for vehicle, row in zip(truth.vehicle_id[is_held], overlap.argmax(axis=1)[is_held], strict=True):
                ids.setdefault(vehicle, set()).add(found.tracker_id[row])
    assert 2 * tally[0] / tally[1:].sum() > 0.8
    assert np.mean([len(own - {0}) == 1 for own in ids.values()]) > 0.8
    assert 0.6 < np.mean(carried) < 0.95 and 0.2 < focus.longest_unseen_s <= 0.5


@pytest.mark.parametrize("seed", range(8))
def test_no_spot_waits_longer_than_a_sweep_whatever_the_tracks_ask_for(seed):
    rng, planner = np.random.default_rng(seed), Planner(FRAME_HW, Tiling(TILE_HW))
    passes, shift = int(rng.choice([1, 2, 4, 7])), complex(*rng.uniform(-6, 6, 2))
    turn = np.exp(1j * np.radians(rng.uniform(-1, 1)))
    shift += (1 - turn) * complex(480, 270)
    homography = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag], [0, 0, 1]])
    motion = GroundMotion(homography, Motion(turn, shift))
    greedy = 1e6 * (rng.random(len(planner.regions)) < 0.3)
    spots, waited = rng.uniform(-400, 1400, (6000, 2)), np.zeros(6000, int)
    sweep, whole_frame_looks = planner.sweep_frames(passes), 0
    for _ in range(3 * sweep):
        spots = spots @ homography[:2, :2].T + homography[:2, 2]
        planner.coverage.advance(motion, 2 * sweep)
        chosen = planner.choose(passes, greedy, object_count=0)
        tiles = planner.regions[chosen[chosen < len(planner.tiles)]]
        whole_frame_looks += len(chosen) - len(tiles)
        is_looked_at = ((spots[:, None] >= tiles[:, :2]) & (spots[:, None] <= tiles[:, 2:])).all(axis=2).any(axis=1)
        is_in_view = ((spots >= 0) & (spots <= FRAME_HW[::-1])).all(axis=1)
        waited = (waited + 1) * (is_in_view & ~is_looked_at)
        assert max(waited.max(), planner.longest_wait_frames) <= sweep
    assert whole_frame_looks >= 2


def shown_over(focus, image, frames):
    return [focus(image) for _ in range(frames)]


def test_an_object_is_carried_while_it_is_there_and_dropped_once_it_is_not():
    focus, image = Focus(oracle := Oracle([[300, 200, 330, 220], [500, 100, 900, 400]])), scene(0, FRAME_HW)
    for found in shown_over(focus, image, 45)[30:]:
        assert sorted(found.tracker_id) == [1, 2] and ious(oracle.xyxy, found.xyxy).max(axis=1).min() > 0.9
    oracle.xyxy = oracle.xyxy[:0]
    assert not len(shown_over(focus, image, 45)[-1])


def test_a_box_under_the_threshold_is_never_shown():
    focus = Focus(Oracle([[300, 200, 330, 220]], confidence=0.24))
    assert not any(map(len, shown_over(focus, scene(0, FRAME_HW), 40)))


def test_nothing_is_carried_into_another_video_or_over_ground_that_shows_no_motion():
    image, water = scene(0, FRAME_HW), np.full((*FRAME_HW, 3), 90, np.uint8)
    focus = Focus(oracle := Oracle([[300, 200, 330, 220]]))
    for other_image, time_s in [(image[:500], None), (image, 0.0), (image, 60.0)]:
        oracle.xyxy = np.array([[300, 200, 330, 220]])
        assert len(shown_over(focus, image, 20)[-1]) == 1
        oracle.xyxy = oracle.xyxy[:0]
        assert not len(focus(other_image, time_s))
    focus = Focus(oracle)
    for number in range(40):
        oracle.xyxy = np.array([[20, 200, 40, 220]]) + number * np.array([20, 0, 20, 0])
        found = focus(water)
        assert number < 6 or (ious(found.xyxy, oracle.xyxy) > 0.1).all()


def test_the_budget_follows_the_board_and_gives_way_to_dropped_frames():
    budget = Budget()

    def passes_after(frames, pass_ms, dropped=0):
        for _ in range(frames):
            budget.update((dropped + 1) / 30, dropped, pass_ms / 1e3, other_s=0.004)
        return budget.passes

    assert passes_after(10, 4.5) == passes_after(1, 300) == 5
    assert passes_after(5, 9) == 2 and passes_after(10, 90) == 1 and passes_after(10, 4.5) == 5
    assert passes_after(8, 4.5, dropped=1) == 3 and passes_after(200, 4.5) == 5


@pytest.fixture
def clip():
    write_video(Path("clip.mp4"), [scene()] * 12, Fraction(30))
    return "clip.mp4"


def test_detect_marks_carried_boxes_and_counts_the_same_with_tracks_shown_or_not(cpu_engine, clip):
    plain = detect(cpu_engine, clip, focus=4, confidence=0.15, jsonl="plain.jsonl")
    tracked = detect(cpu_engine, clip, focus=4, confidence=0.15, jsonl="tracked.jsonl", track=True)
    assert plain.passes == 4 * 12 and 0 < plain.longest_unseen_s < 0.2 and plain.by_class == tracked.by_class
    boxes, tracks = (
        json.loads(Path(f"{x}.jsonl").read_text().splitlines()[-1])["detections"] for x in ("plain", "tracked")
    )
    assert {one.get("carried") for one in boxes} == {True, None} and not any("tracker_id" in one for one in boxes)
    assert tracks and all(one["tracker_id"] for one in tracks)


def test_auto_spends_more_on_a_slow_camera_than_it_starts_with(cpu_engine, with_gstreamer):
    camera = "gst:videotestsrc is-live=true ! video/x-raw,width=320,height=180,framerate=3/1"
    summary = detect(cpu_engine, camera, focus="auto", confidence=0.5, duration_s=1.5)
    assert summary.passes > 2 * summary.frames


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"focus": 0}, "from 1 to 1024"),
        ({"focus": 2.5}, "from 1 to 1024"),
        ({"focus": True}, "from 1 to 1024"),
        ({"focus": "auto"}, "clip.mp4 is a file"),
        ({"focus": 4, "tile": False}, "Leave one of the two out"),
        ({"focus": 4, "source": "frames"}, "is not video"),
    ],
)
def test_what_cannot_be_focused_is_refused(cpu_engine, clip, frames_folder, options, message):
    Path("frames").symlink_to(frames_folder)
    with pytest.raises(InputError, match=message):
        detect(cpu_engine, **{"source": clip} | options)
