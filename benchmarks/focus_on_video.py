"""--focus beside all tiles, their late results and SAHI, in one run: on 4K flights and on real clips."""

import argparse
import copy
import itertools
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from against_sahi import RUNS_ON, large_samples, sahi_commands
from against_trackers import VEHICLES, clip_labels
from against_ultralytics import detections_of, started
from mosaics import COURSES, FPS, flight, labels_of

import aeroedge
from aeroedge.core.boxes import ious
from aeroedge.core.frame import as_frame
from aeroedge.data.scenes import Scene
from aeroedge.evaluation.classes import ClassMap
from aeroedge.evaluation.matching import match
from aeroedge.runtime.tiles import merge
from aeroedge.tracking.duplicates import people_among
from aeroedge.tracking.focus.carrying import Carrier
from aeroedge.tracking.picture_motion import NO_MOTION, motion_between, thumbnail_of

CONFIDENCE = 0.25
WEAKEST = 0.1  # the lowest confidence that can keep a track going
PASSES = 4
FRAMES = 72
FIRST_SCORED = 16  # by then, focus has searched every tile
HALF_A_SECOND = FPS // 2
SAHI_EVERY = 14  # frames

ALL_TILES = "All tiles"
TRACKED = "All tiles, tracked"
LATE = "All tiles now and then, late"
SAHI = "SAHI"


class LateTiles:
    """The rival at the same cost: all tiles on every few frames, whose boxes come when the next such frame does.

    It has Focus's own way of carrying, which brings late boxes up to the present by the camera's motion and their own.
    """

    def __init__(self, class_names, frame_hw, tiles, every):
        self._known = Carrier(np.array([CONFIDENCE]), people_among(class_names), frame_hw, itertools.count(1))
        self._present = copy.copy(self._known)
        self._tiles = tiles
        self._every = every
        self._thumbnail = None
        self._on_its_way = None
        self._steps = []

    def __call__(self, number, frame, merged):
        before = self._thumbnail
        self._thumbnail = thumbnail_of(frame)
        motion = motion_between(before, self._thumbnail) if before else None
        step = (motion or NO_MOTION, number / FPS)
        self._steps.append(step)
        if number % self._every:
            self._present.advance(*step)
            return self._present.detections(False, True)
        if self._on_its_way:
            self._known.observe(self._on_its_way, self._tiles, True, forget_after_s=2)
        for earlier in self._steps:
            self._known.advance(*earlier)
        self._present.tracks = copy.deepcopy(self._known.tracks)
        self._present.time_s = self._known.time_s
        self._on_its_way = merged
        self._steps = []
        return self._present.detections(False, True)


class Record:
    """One side's results on one flight."""

    def __init__(self):
        self.times_ms = []
        self.tally = np.zeros(3)  # right boxes, all boxes, objects
        self.frames_by_object = defaultdict(list)  # in which it had a box, of any class

    def note(self, number, scene, found):
        labels, object_ids = labels_of(scene)
        if number >= FIRST_SCORED:
            matches = match(labels, found)
            self.tally += (matches.label >= 0).sum(), len(matches.found), len(object_ids)
        for object_id in object_ids[ious(found.xyxy, labels.xyxy).max(axis=0, initial=0) >= 0.5].tolist():
            self.frames_by_object[object_id].append(number)

    @property
    def f1(self):
        return 2 * self.tally[0] / self.tally[1:].sum()

    def share_found(self, reference, last_frame, least_frames):
        """Of the objects that the reference has in so many frames of the half second after it first has them."""
        in_time = []
        for object_id, frames in reference.frames_by_object.items():
            due = frames[0] + HALF_A_SECOND
            if due <= last_frame and sum(frame < due for frame in frames) >= least_frames:
                in_time.append(self.frames_by_object.get(object_id, [np.inf])[0] <= due)
        return np.mean(in_time)


def timed(record, work, *arguments):
    started_s = time.perf_counter()
    result = work(*arguments)
    record.times_ms.append((time.perf_counter() - started_s) * 1e3)
    return result


def compare(title, detector, scenes, classes, budgets, ask_sahi=None):
    """A scene with no labels is scored against what all tiles show when they are tracked."""
    records = defaultdict(Record)
    tracker = aeroedge.Tracker(CONFIDENCE, detector.class_names)
    focused = {f"--focus {passes}": aeroedge.Focus(detector, passes) for passes in budgets}

    def in_all_tiles(frame, regions):
        return merge(detector.search(frame, regions), regions, frame.size_hw, detector.max_detections)

    for number, scene in enumerate(scenes):
        frame = as_frame(scene.image)
        regions = detector.tiling.regions(frame.size_hw)
        if not number:
            rival = LateTiles(detector.class_names, frame.size_hw, regions[1:], round(len(regions) / PASSES))
        merged = timed(records[ALL_TILES], in_all_tiles, frame, regions)
        found = {ALL_TILES: merged.found[merged.found.confidence > CONFIDENCE]}
        found[TRACKED] = tracker(merged.found, number / FPS, frame)
        found |= {side: timed(records[side], focus, frame, number / FPS) for side, focus in focused.items()}
        found[LATE] = rival(number, frame, merged)
        if ask_sahi and number >= FIRST_SCORED and not number % SAHI_EVERY:
            answer = ask_sahi(scene.image)
            records[SAHI].times_ms.append(answer["total_ms"])
            found[SAHI] = detections_of(answer)
        if scene.xyxy is None:
            truth = classes.apply(found[TRACKED])
            scene = Scene(scene.image, truth.xyxy, truth.class_id, truth.tracker_id)
        for side, one in found.items():
            records[side].note(number, scene, classes.apply(one))
    print_table(title, records, focused, number)


def print_table(title, records, focused, last_frame):
    reference = records[ALL_TILES]
    objects = reference.tally[2] / (last_frame + 1 - FIRST_SCORED)
    print(f"\n| {title}, {objects:.0f} objects a frame | ms | Precision | Recall | F1 | Of all tiles' F1 ", end="")
    print("| Steady objects found in 0.5 s | All objects found in 0.5 s | Longest unseen, s |\n" + "|---" * 9 + "|")
    for side, record in records.items():
        right, boxes, labels = record.tally
        cells = [side, f"{np.median(record.times_ms):.0f}" if record.times_ms else ""]
        shares = [right / boxes, right / labels, record.f1, record.f1 / reference.f1]
        if side != SAHI:
            shares += [record.share_found(reference, last_frame, least) for least in (HALF_A_SECOND / 2, 1)]
        cells += [f"{100 * share:.1f}" for share in shares]
        cells += [f"{focused[side].longest_unseen_s:.2f}"] if side in focused else []
        print(f"| {' | '.join(cells)} |", flush=True)


def on_mosaics(arguments, scratch):
    engine = aeroedge.build_engine(arguments.model, scratch / "large", tile=True, **RUNS_ON["OpenVINO FP32"])
    dataset = aeroedge.read_dataset(arguments.data)
    samples, classes = large_samples(dataset, engine.manifest.contract.head.class_names)
    by_count = sorted(samples, key=lambda sample: len(sample.xyxy))
    third = len(by_count) // 3
    pools = {"Sparse": by_count[:third], "Crowded": by_count[-third:]}
    command = sahi_commands(arguments, samples[0].path.parent, scratch, ("fp32",))["OpenVINO FP32"]
    files = (scratch / f"{number}.bmp" for number in itertools.count())
    with (
        aeroedge.Detector(engine.path, confidence=WEAKEST) as detector,
        started([*command, samples[0].path]) as (ask, _),
    ):

        def ask_sahi(image):
            path = next(files)
            cv2.imwrite(str(path), image)
            return ask(path)

        for seed, (density, course) in enumerate(itertools.product(pools, COURSES), arguments.first_seed):
            pool = [pools[density][position] for position in np.random.default_rng(seed).permutation(third)]
            scenes = flight(itertools.cycle(pool), COURSES[course], FRAMES, seed)
            compare(f"{density}, {course}", detector, scenes, classes, [PASSES], ask_sahi)


def on_clips(arguments, scratch):
    small = aeroedge.ModelOptions(size_hw=(192, 320))
    engine = aeroedge.build_engine("starter", scratch / "small", tile=True, options=small, **RUNS_ON["OpenVINO FP32"])
    as_vehicle = np.where(np.isin(np.arange(len(engine.manifest.contract.head.class_names)), VEHICLES), 0, -1)
    classes = ClassMap(("vehicle",), as_vehicle, as_vehicle)
    video = arguments.clips

    def scenes(clip, labels):
        labels_in = labels and clip_labels(labels)
        for frame in aeroedge.open_source(clip):
            xyxy, ids = labels_in(frame) if labels else (None, ())
            yield Scene(aeroedge.annotate(frame, no_boxes, ()), xyxy, np.zeros(len(ids), np.int32), ids)

    with aeroedge.Detector(engine.path, confidence=WEAKEST) as detector:
        no_boxes = detector(np.zeros((64, 64, 3), np.uint8))[:0]
        for clip, labels in {"305": video / "uav0000305_tracks.txt", "339": None}.items():
            compare(
                f"Clip {clip}", detector, scenes(video / f"uav0000{clip}_overlay.mp4", labels), classes, [PASSES, 2]
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file exported by Ultralytics at 640x640")
    parser.add_argument("--data", type=Path, required=True, help="a labelled dataset, whose images are flown over")
    parser.add_argument("--clips", type=Path, help="a folder with VisDrone-MOT's clips 305 and 339")
    parser.add_argument("--first-seed", type=int, default=5, help="seeds 1 to 4 had a part in the choice of tiles")
    parser.add_argument("--peer-python", required=True, help="a Python that has SAHI, Ultralytics and OpenVINO")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        on_mosaics(arguments, Path(scratch))
        if arguments.clips:
            on_clips(arguments, Path(scratch))


if __name__ == "__main__":
    main()
