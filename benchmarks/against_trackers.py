"""HOTA, IDF1, ids and time beside Roboflow's BoT-SORT, on the same boxes. Its own code does the scoring."""

import argparse
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flights import as_detected, manoeuvres, over_a_photo, search

import aeroedge
from aeroedge.core.boxes import ious
from aeroedge.data.formats.visdrone import CLASS_NAMES

VEHICLES = [CLASS_NAMES.index(name) for name in ("car", "van", "truck", "bus")]
LABELLED_WIDTH = 1904  # of the clip, when its labels were made
PEER_THRESHOLDS = (0.15, 0.25, 0.35, 0.45, 0.55, 0.65)
WEAKEST = 0.05


class Step(NamedTuple):
    time_s: float
    image: np.ndarray
    found: aeroedge.Detections
    true_xyxy: np.ndarray
    true_id: np.ndarray


def clip_labels(labels):
    """A function from a frame to its vehicles' boxes and ids."""
    rows = np.loadtxt(labels, delimiter=",") if labels else np.zeros((0, 10))
    rows = rows[np.isin(rows[:, 7] - 1, VEHICLES)]

    def labels_in(frame):
        own = rows[rows[:, 0] == frame.index + 1]
        xyxy = np.hstack([own[:, 2:4], own[:, 2:4] + own[:, 4:6]]) * frame.size_hw[1] / LABELLED_WIDTH
        return xyxy, own[:, 1].astype(int)

    return labels_in


def real_clip(detector, video, labels=None):
    labels_in = clip_labels(labels)
    steps = []
    for frame in aeroedge.open_source(video):
        found = detector(frame)
        steps.append(Step(frame.time_s, aeroedge.annotate(frame, found[:0], ()), found, *labels_in(frame)))
    return steps


def filmed(flight, detect, are_all_vehicles=True):
    steps = []
    for time_s, scene in flight:
        kept = np.isin(scene.class_id, VEHICLES) | are_all_vehicles
        steps.append(Step(time_s, scene.image, detect(scene), scene.xyxy[kept], scene.vehicle_id[kept]))
    return steps


def sequences(detector, data, first_seed):
    """By title, lists of flights. The tracker's constants were chosen with a first seed of 0."""
    rng = np.random.default_rng(first_seed)
    samples = aeroedge.read_dataset(data / "visdrone", "val").samples
    with_traffic = [one for one in samples if np.isin(one.class_id, VEHICLES).sum() >= 15 and not len(one.ignored_xyxy)]
    photos = list(enumerate(with_traffic[first_seed::4][:5], first_seed))

    def by_the_starter(scene):
        return detector(scene.image)

    def simulated(scene):
        is_a_crowd = len(scene.xyxy) > 2
        found = as_detected(scene, rng, false_boxes=3 if is_a_crowd else 0)
        return aeroedge.Detections(found.xyxy, found.confidence, np.full_like(found.class_id, VEHICLES[0]))

    video = data / "video"
    yield "Clip 305", [real_clip(detector, video / "uav0000305_overlay.mp4", video / "uav0000305_tracks.txt")]
    yield "Clip 339, which has no labels", [real_clip(detector, video / "uav0000339_overlay.mp4")]
    yield "Across photos", [filmed(over_a_photo(one, 75, seed), by_the_starter, False) for seed, one in photos]
    yield "Oblique traffic", [filmed(manoeuvres("oblique", 120, (540, 960), first_seed), by_the_starter)]
    yield "Jolted crowd", [filmed(manoeuvres("jolted", 120, (900, 1560), first_seed), simulated)]
    yield "Search", [filmed(search(one, 120, seed), simulated) for seed, one in photos]


def ours():
    tracker = aeroedge.Tracker(class_names=CLASS_NAMES)

    def track(step):
        tracked = tracker(step.found, step.time_s, step.image)
        tracked = tracked[np.isin(tracked.class_id, VEHICLES)]
        return tracked.xyxy, tracked.tracker_id

    return track


def bot_sort(threshold, margin):
    """It gets the vehicles alone, with doubles of another class removed, which is how it does best."""
    import supervision
    import trackers

    tracker = trackers.BoTSORTTracker(high_conf_det_threshold=threshold, track_activation_threshold=threshold + margin)

    def track(step):
        found = step.found[np.isin(step.found.class_id, VEHICLES)]
        given = supervision.Detections(found.xyxy, confidence=found.confidence, class_id=found.class_id)
        tracked = tracker.update(given.with_nms(0.7, class_agnostic=True), step.image)
        return tracked.xyxy[tracked.tracker_id >= 0], tracked.tracker_id[tracked.tracker_id >= 0]

    return track


def score(new_tracker, flights):
    """HOTA, IDF1, the number of ids, and the median ms a frame."""
    from trackers.eval import hota, identity

    true_ids, ids, overlaps, times_ms = [], [], [], []
    for number, steps in enumerate(flights):
        track = new_tracker()
        for step in steps:
            started = time.perf_counter()
            xyxy, tracker_id = track(step)
            times_ms.append((time.perf_counter() - started) * 1e3)
            first_id = 100_000 * number  # so that the flights share no id
            true_ids.append(first_id + step.true_id)
            ids.append(first_id + tracker_id)
            overlaps.append(ious(step.true_xyxy, xyxy))
    hota_score = hota.compute_hota_metrics(true_ids, ids, overlaps)["HOTA"]
    idf1 = identity.compute_identity_metrics(true_ids, ids, overlaps)["IDF1"]
    id_count = len(np.unique(np.concatenate(ids)))
    return 100 * hota_score, 100 * idf1, id_count, np.median(times_ms)


def compare(engine, data, first_seed):
    print("| Flights | Vehicles | Tracker | HOTA | IDF1 | Ids | ms a frame |\n" + "|---" * 7 + "|")
    best = None
    with aeroedge.Detector(engine, confidence=WEAKEST) as detector:
        for title, flights in sequences(detector, data, first_seed):
            count = sum(len(np.unique(np.concatenate([step.true_id for step in steps]))) for steps in flights)
            settings = itertools.product(PEER_THRESHOLDS, (0, 0.1)) if count else [best]
            peer = {one: score(lambda one=one: bot_sort(*one), flights) for one in settings}
            best = max(peer, key=lambda one: peer[one][0])
            rows = {"aeroedge": score(ours, flights), f"BoT-SORT at {best[0]:g}, {sum(best):.2g}": peer[best]}
            for name, (hota, idf1, ids, median_ms) in rows.items():
                accuracy = f"{hota:.1f} | {idf1:.1f}" if count else " | "
                print(f"| {title} | {count or ''} | {name} | {accuracy} | {ids} | {median_ms:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="the starter's engine folder")
    parser.add_argument("--data", type=Path, required=True, help="a folder with video/ and visdrone/")
    parser.add_argument("--first-seed", type=int, default=3)
    parser.add_argument("--peer-python", help="a Python that has trackers (this one)")
    given = parser.parse_args()
    if given.peer_python:
        command = [
            given.peer_python,
            __file__,
            given.engine,
            f"--data={given.data}",
            f"--first-seed={given.first_seed}",
        ]
        sys.exit(subprocess.call(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}))
    compare(given.engine, given.data, given.first_seed)


if __name__ == "__main__":
    main()
