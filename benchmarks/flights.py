"""Generated flights under a camera that turns, sways and jolts, and how well a tracker keeps its ids on them."""

import cv2
import numpy as np

from aeroedge import Detections
from aeroedge.core.boxes import ious
from aeroedge.data.scenes import Scene, generate_flight

# Turning in degrees a frame; swaying in pixels a frame; the share of frames with a jolt; one frame in this many.
FLIGHTS = {
    "steady": (0, 0, 0, 1),
    "turning": (1.0, 8, 0, 1),
    "jolted": (1.0, 8, 0.08, 1),
    "turning, at 10 FPS": (1.0, 8, 0, 3),
}


def manoeuvres(name, frame_count, size_hw, seed):
    """Yield (time_s, Scene) at 30 FPS, or a third of that."""
    turn_deg, sway_px, jolt_share, every = FLIGHTS[name]
    rng, (height, width) = np.random.default_rng(seed), size_hw
    side = round(np.hypot(height, width)) + 400
    jolt_xy, jolt_deg = np.zeros(2), 0.0
    for index, scene in enumerate(generate_flight(frame_count, (side, side), seed)):
        if rng.random() < jolt_share:
            jolt_xy, jolt_deg = rng.uniform(-40, 40, 2), rng.uniform(-2, 2)
        if index % every:
            continue
        angle_deg = turn_deg * 25 * np.sin(index / 25) + jolt_deg
        warp = cv2.getRotationMatrix2D((side / 2, side / 2), angle_deg, 1 + turn_deg * 0.1 * np.sin(index / 40))
        warp[:, 2] += (
            (np.array([width, height]) - side) / 2 + sway_px * 15 * np.sin(index / np.array([15, 19])) + jolt_xy
        )
        corners = scene.xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ warp[:, :2].T + warp[:, 2]
        seen = ((corners.mean(axis=1) > 0) & (corners.mean(axis=1) < (width, height))).all(axis=1)
        xyxy = np.hstack([corners.min(axis=1), corners.max(axis=1)]).clip(0, (width, height) * 2).astype(np.float32)
        image = cv2.warpAffine(scene.image, warp, (width, height))
        yield index / 30, Scene(image, xyxy[seen], scene.class_id[seen], scene.vehicle_id[seen])


def as_detected(scene, rng):
    """The truth with a detector's faults: a pixel of jitter, a tenth missed, and a few false boxes."""
    kept = rng.random(len(scene.xyxy)) > 0.1
    corners = rng.uniform(0, scene.image.shape[1::-1], (3, 2))
    xyxy = np.vstack([scene.xyxy[kept] + rng.normal(0, 1, (kept.sum(), 4)), np.hstack([corners, corners + 14])])
    class_id = np.append(scene.class_id[kept], [0] * 3).astype(np.int32)
    return Detections(xyxy.astype(np.float32), np.full(len(xyxy), 0.9, np.float32), class_id)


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
