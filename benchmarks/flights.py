"""Flights with known tracks: generated traffic and labelled photos, under a camera that tilts, turns and jolts."""

from typing import NamedTuple

import cv2
import numpy as np

from aeroedge import Detections
from aeroedge.core.boxes import areas, ious
from aeroedge.data.scenes import Scene, generate_flight


class Manoeuvre(NamedTuple):
    turn_deg: float  # a frame, at most
    sway_px: float  # a frame, at most
    jolt_share: float  # of the frames
    every: int = 1  # one frame in this many is kept
    tilt: float = 0  # how much larger the bottom of the picture is than its middle


FLIGHTS = {
    "steady": Manoeuvre(0, 0, 0),
    "turning": Manoeuvre(1.0, 8, 0),
    "jolted": Manoeuvre(1.0, 8, 0.08),
    "turning, at 10 FPS": Manoeuvre(1.0, 8, 0, every=3),
    "oblique": Manoeuvre(0.4, 5, 0.02, tilt=0.4),
}


def manoeuvres(name, frame_count, size_hw, seed):
    """Yield (time_s, Scene) over generated traffic."""
    side = round(np.hypot(*size_hw)) + 400
    return _filmed(generate_flight(frame_count, (side, side), seed), FLIGHTS[name], size_hw, seed)


def over_a_photo(sample, frame_count, seed):
    """Yield (time_s, Scene) as the camera crosses a labelled photo. Its objects stand still."""
    image = sample.read()
    scale = 1500 / image.shape[1]
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    scene = Scene(image, sample.xyxy * scale, sample.class_id, np.arange(len(sample.xyxy)))
    crossing_xy = np.linspace((220, 60), (-220, -60), frame_count)
    return _filmed([scene] * frame_count, Manoeuvre(0.3, 2, 0.02, tilt=0.15), (540, 960), seed, crossing_xy)


def _filmed(scenes, manoeuvre, size_hw, seed, path_xy=None):
    rng, size_wh = np.random.default_rng(seed), np.array(size_hw[::-1])
    jolt_xy, jolt_deg = np.zeros(2), 0.0
    from_middle = np.array([[1, 0, size_wh[0] / 2], [0, 1, size_wh[1] / 2], [0, 0, 1]])
    tilt = np.array([[1, 0, 0], [0, 1, 0], [0, -2 * manoeuvre.tilt / size_hw[0], 1]])
    for index, scene in enumerate(scenes):
        if rng.random() < manoeuvre.jolt_share:
            jolt_xy, jolt_deg = rng.uniform(-40, 40, 2), rng.uniform(-2, 2)
        if index % manoeuvre.every:
            continue
        middle = np.array(scene.image.shape[1::-1]) / 2
        angle_deg = manoeuvre.turn_deg * 25 * np.sin(index / 25) + jolt_deg
        warp = cv2.getRotationMatrix2D(middle, angle_deg, 1 + manoeuvre.turn_deg * 0.1 * np.sin(index / 40))
        warp[:, 2] += manoeuvre.sway_px * 15 * np.sin(index / np.array([15, 19])) + jolt_xy - middle
        warp[:, 2] += 0 if path_xy is None else path_xy[index]
        yield index / 30, seen_through(from_middle @ tilt @ np.vstack([warp, (0, 0, 1)]), scene, size_wh)


def seen_through(warp, scene, size_wh):
    """An object counts while half of it is in view."""
    corners = scene.xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ warp[:, :2].T + warp[:, 2]
    is_ahead = (corners[..., 2] > 0).all(axis=1)
    corners = corners[..., :2] / np.maximum(corners[..., 2:], 1e-6)
    whole = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    xyxy = whole.clip(0, np.tile(size_wh, 2)).astype(np.float32)
    seen = is_ahead & (areas(xyxy) > areas(whole) / 2)
    image = cv2.warpPerspective(scene.image, warp, tuple(size_wh.tolist()))
    return Scene(image, xyxy[seen], scene.class_id[seen], scene.vehicle_id[seen])


def search(sample, frame_count, seed):
    """Yield (time_s, Scene) with two small objects, over real ground, from a camera that is often jolted."""
    ground = cv2.resize(sample.read(), (1600, 900))
    start_xy, step_xy = np.array([(760, 430), (820, 470)]), np.array([(0.5, 0.2), (-0.4, 0.3)])
    boxes = (np.tile(start_xy + step_xy * index, 2) + np.array([0, 0, 10, 16]) for index in range(frame_count))
    scenes = (Scene(ground, xyxy, np.zeros(2, np.int32), np.arange(2)) for xyxy in boxes)
    return _filmed(scenes, Manoeuvre(0.6, 6, 0.1), (540, 960), seed)


def as_detected(scene, rng, false_boxes=3):
    """The truth with a detector's faults: a pixel of jitter, a tenth missed, and a few false boxes."""
    kept = rng.random(len(scene.xyxy)) > 0.1
    corners = rng.uniform(0, scene.image.shape[1::-1], (false_boxes, 2))
    xyxy = np.vstack([scene.xyxy[kept] + rng.normal(0, 1, (kept.sum(), 4)), np.hstack([corners, corners + 14])])
    class_id = np.append(scene.class_id[kept], [0] * false_boxes).astype(np.int32)
    confidence = np.append(np.full(kept.sum(), 0.8), [0.4] * false_boxes)
    return Detections(xyxy.astype(np.float32), confidence.astype(np.float32), class_id)


def score_ids(scenes, tracked):
    """CLEAR MOT's identity switches while a vehicle stays in view; and the share of true boxes that have an id."""
    last_id, switches, covered = {}, 0, 0
    for scene, (xyxy, tracker_id) in zip(scenes, tracked, strict=True):
        overlap = ious(scene.xyxy, xyxy)
        last_id = {vehicle: last_id[vehicle] for vehicle in last_id.keys() & scene.vehicle_id.tolist()}
        for vehicle, row in zip(scene.vehicle_id.tolist(), overlap, strict=True):
            if candidates := tracker_id[row > 0.5].tolist():  # an earlier match stands for as long as it overlaps
                covered += 1
                if last_id.get(vehicle) not in candidates:
                    switches += vehicle in last_id
                    last_id[vehicle] = tracker_id[row.argmax()]
    return switches, covered / sum(len(scene.xyxy) for scene in scenes)
