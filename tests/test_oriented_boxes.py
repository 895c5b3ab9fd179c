"""Oriented boxes from an engine to tiles, tracks, pictures, JSON and scores.

Most cases are ships moored side by side on a slant, whose upright boxes overlap as if they were one object.
"""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from aeroedge import Detections, Detector, Tracker, annotate, build_engine, detect, evaluate
from aeroedge.core import boxes, oriented
from aeroedge.runtime.backends.base import RegionBoxes
from aeroedge.runtime.decode import oriented_nms
from aeroedge.runtime.tiles import merge
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support import families
from tests.support.pictures import scene, turned_box

SHIPS = np.array([turned_box(200 + 9 * step, 200 - 9 * step, 200, 10, 45) for step in range(3)])


def detections_of(corners, size_wh=(1000, 1000)):
    count, xyxy = len(corners), oriented.bounds_of(corners).clip(0, size_wh * 2).astype(np.float32)
    return Detections(xyxy, np.linspace(0.9, 0.8, count), np.zeros(count, np.int32), xyxyxyxy=corners)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oriented")
    return build_engine(families.save(folder / "obb.onnx", "oriented", score_bias=-1.7), folder / "engine").path


def test_nms_keeps_ships_side_by_side_and_drops_a_double():
    corners = np.vstack([SHIPS, SHIPS[:1] + 1])
    bounds = oriented.bounds_of(corners)
    assert boxes.ious(bounds, bounds)[0, 1] > 0.75
    assert oriented_nms(bounds.T, corners, np.zeros(4, int), 0.5).tolist() == [0, 1, 2]
    assert oriented_nms(bounds.T, corners, np.arange(4), 0.5).tolist() == [0, 1, 2, 3]


def test_tiles_give_each_ship_once_and_put_a_long_one_together():
    regions = np.array([(0, 0, 330, 400), (60, 0, 400, 400)])
    parts = [detections_of(SHIPS[:2]), detections_of(SHIPS[1:] - np.float32((60, 0)))]
    found = merge(RegionBoxes.of(parts), regions, (400, 400), 100).found
    assert sorted(oriented.ious(found.xyxyxyxy, SHIPS).argmax(axis=1)) == [0, 1, 2]

    regions, ship = np.array([(0, 0, 220, 400), (180, 0, 400, 400)]), turned_box(200, 200, 300, 10, 30)
    shift = np.float32([np.cos(np.pi / 6), np.sin(np.pi / 6)]) * 63.5
    pieces = [turned_box(*(200 + side * shift), 173, 10, 30) for side in (-1, 1)]
    parts = [
        detections_of(piece[None] - np.float32(corner[:2]), (220, 400))
        for piece, corner in zip(pieces, regions, strict=True)
    ]
    found = merge(RegionBoxes.of(parts), regions, (400, 400), 100).found
    np.testing.assert_allclose(found.xyxyxyxy, ship[None], atol=0.1)
    np.testing.assert_allclose(found.xyxy, oriented.bounds_of(ship[None]), atol=0.1)


def test_each_ship_keeps_its_id_and_its_corners_also_while_it_is_carried():
    tracker = Tracker()
    assert len(tracker(detections_of(SHIPS[:0]))) == 0
    for frame in range(12):
        truth = SHIPS + np.float32((3 * frame, frame))
        found = tracker(detections_of(truth[:2] if frame == 11 else truth))
    found = found[found.tracker_id.argsort()]
    assert (found.tracker_id.tolist(), found.carried.tolist()) == ([1, 2, 3], [False, False, True])
    np.testing.assert_allclose(found.xyxyxyxy, truth, atol=1)


def test_the_drawn_frame_follows_the_turned_box_and_leaves_a_small_object_as_it_was():
    image, car = np.full((300, 400, 3), 90, np.uint8), turned_box(60, 250, 24, 14, 30)
    drawn = annotate(image, detections_of(np.array([SHIPS[0], car])), ["ship"])
    is_drawn = (drawn != image).any(axis=2)
    assert is_drawn[205:215, 195:205].any(), "beside the ship"
    assert not is_drawn[240:280, 120:160].any(), "a corner of its upright box"
    assert not is_drawn[247:253, 53:67].any() and is_drawn[236:264, 60].any()


@pytest.mark.parametrize("options", [{}, {"focus": 3}])
def test_a_clip_is_tracked_and_its_lines_have_the_corners(engine, options):
    write_video(Path("clip.mp4"), [scene(0, (144, 192))] * 8)
    detect(engine, "clip.mp4", video="out.mp4", jsonl="out.jsonl", track=True, **options)
    last = json.loads(Path("out.jsonl").read_text().splitlines()[-1])["detections"]
    corners, xyxy = (np.array([one[key] for one in last]) for key in ("xyxyxyxy", "xyxy"))
    assert len(last) > 3 and max(one.get("tracker_id", 0) for one in last) > 0
    np.testing.assert_allclose(oriented.bounds_of(corners).clip(0, (192, 144) * 2), xyxy, atol=0.02)
    assert cv2.VideoCapture("out.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 8


@pytest.mark.parametrize("label_format", ["YOLO", "DOTA"])
def test_evaluate_matches_the_turned_boxes(engine, label_format):
    image = scene(0, (96, 128))
    found = Detector(engine, confidence=0.001)(image)[:12]

    def scores_on(all_corners):
        Path("data").mkdir(exist_ok=True)
        cv2.imwrite("data/a.png", image)
        lines = []
        for class_id, corners in zip(found.class_id, all_corners, strict=True):
            pixels, fractions = (" ".join(f"{x:.5f}" for x in one.ravel()) for one in (corners, corners / (128, 96)))
            lines.append(f"{pixels} class_{class_id} 0" if label_format == "DOTA" else f"{class_id} {fractions}")
        Path("data/a.txt").write_text("\n".join(lines))
        if label_format == "YOLO":
            Path("data/classes.txt").write_text("class_0\nclass_1\nclass_2\n")
        return evaluate(engine, "data", "report" if label_format == "DOTA" else None)

    exact = scores_on(found.xyxyxyxy)
    assert (exact.data_format, exact.oriented) == (label_format, True) and exact.map50_95 > 0.99
    # Mirrored, each has the same upright box.
    mirrored = found.xyxyxyxy * (-1, 1) + found.xyxyxyxy.mean(axis=1, keepdims=True) * (2, 0)
    assert scores_on(mirrored).map50_95 < 0.9
