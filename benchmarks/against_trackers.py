"""Identity switches and time beside Roboflow's `trackers`, on generated flights and the same detections."""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from flights import FLIGHTS, as_detected, manoeuvres, score_ids

import aeroedge

FRAMES, SIZE_HW, SEED = 240, (900, 1560), 11


def ours():
    tracker = aeroedge.Tracker()

    def track(found, time_s, _):
        tracked = tracker(found, time_s)
        return tracked.xyxy, tracked.tracker_id

    return track


def peer(name, fps, **options):
    import supervision
    import trackers

    tracker = getattr(trackers, name)(frame_rate=fps, **options)

    def track(found, _, image):
        given = supervision.Detections(found.xyxy, confidence=found.confidence, class_id=found.class_id)
        tracked = tracker.update(given, image) if name == "BoTSORTTracker" else tracker.update(given)
        return tracked.xyxy[tracked.tracker_id >= 0], tracked.tracker_id[tracked.tracker_id >= 0]

    return track


def compare():
    print("| Flight | Objects | Tracker | Switches | Boxes with an id | Median ms | p99 ms |\n" + "|---" * 7 + "|")
    for flight, (*_, every) in FLIGHTS.items():
        rng, fps = np.random.default_rng(SEED), 30 / every
        sides = {
            "aeroedge": ours(),
            "ByteTrack": peer("ByteTrackTracker", fps),
            "BoT-SORT": peer("BoTSORTTracker", fps),
        }
        scenes, tracked, times_ms = [], {side: [] for side in sides}, {side: [] for side in sides}
        for time_s, scene in manoeuvres(flight, FRAMES, SIZE_HW, SEED):
            found = as_detected(scene, rng)
            for side, track in sides.items():
                started = time.perf_counter()
                tracked[side].append(track(found, time_s, scene.image))
                times_ms[side].append((time.perf_counter() - started) * 1e3)
            scenes.append(replace(scene, image=None))
        count = np.mean([len(scene.xyxy) for scene in scenes])
        for side in sides:
            (switches, covered), (median_ms, p99_ms) = (
                score_ids(scenes, tracked[side]),
                np.percentile(times_ms[side], [50, 99]),
            )
            print(
                f"| {flight} | {count:.0f} | {side} | {switches} | {covered:.1%} | {median_ms:.2f} | {p99_ms:.2f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has trackers and msgspec (this one)")
    if peer_python := parser.parse_args().peer_python:
        sys.exit(
            subprocess.call([peer_python, __file__], env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])})
        )
    compare()


if __name__ == "__main__":
    main()
