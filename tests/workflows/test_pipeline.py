import csv
import json
import shutil
import threading
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detector, EngineError, Frame, InputError, Pipeline, Writer, detect, open_source
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from aeroedge.workflows.pipeline import feed_runner
from tests.support.models import CLASS_NAMES
from tests.support.native import ROOT
from tests.support.pictures import scene
from tests.support.recordings import write_log, write_photo

LOW = 0.15  # so that the random model's boxes are strong ones


@pytest.fixture
def clip():
    write_video(Path("clip.mp4"), [scene()] * 12, Fraction(30))
    return "clip.mp4"


def rows_of(name):
    with Path(name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def boxes_in(name):
    return [json.loads(line)["detections"] for line in Path(name).read_text().splitlines()]


def test_the_summary_the_table_and_the_review_count_the_same_objects(cpu_engine, clip):
    summary = detect(cpu_engine, clip, confidence=LOW, csv="t.csv", review="r", jsonl="t.jsonl")
    ids, rows = {one["tracker_id"] for line in boxes_in("t.jsonl") for one in line}, rows_of("t.csv")
    assert Counter(row["class_name"] for row in rows) == summary.by_class and summary.detections > 5 * len(rows) > 10
    assert (
        sorted(int(row["id"]) for row in rows) == sorted(ids) == sorted(int(x.stem) for x in Path("r/crops").iterdir())
    )
    assert detect(cpu_engine, clip, confidence=LOW).by_class == summary.by_class
    detect(cpu_engine, clip, confidence=0.99, review="r")
    assert not list(Path("r").rglob("*.jpg"))


def test_without_track_each_line_holds_the_detectors_own_boxes(cpu_engine, clip):
    detect(cpu_engine, clip, jsonl="t.jsonl", confidence=0.27, max_detections=40)
    with Detector(cpu_engine, confidence=0.27, max_detections=40) as detector:
        expected = [detector(frame) for frame in open_source(clip)]
    for line, found in zip(map(json.loads, Path("t.jsonl").read_text().splitlines()), expected, strict=True):
        np.testing.assert_allclose([one["xyxy"] for one in line["detections"]], found.xyxy, atol=0.01)
        assert line["truncated"] == found.truncated and len(found)


def test_classes_and_thresholds_are_chosen_at_run_time(cpu_engine, frames_folder):
    detect(cpu_engine, frames_folder, jsonl="all.jsonl", confidence=0.2)
    every = [one for line in boxes_in("all.jsonl") for one in line]
    (first, _), (second, _) = Counter(one["class_name"] for one in every).most_common(2)
    least = {first: 0.265, second: 0.2}
    summary = detect(cpu_engine, frames_folder, classes=[first.upper(), second], confidence={first: 0.265, "*": 0.2})
    expected = Counter(one["class_name"] for one in every if one["confidence"] > least.get(one["class_name"], 1))
    assert summary.by_class.keys() == {first, second} and abs(summary.by_class.total() - expected.total()) < 3
    assert expected.total() < len(every) - 9
    for wrong in ({"classes": ["boat"]}, {"confidence": {"boat": 0.3}}):
        with pytest.raises(InputError, match=f"no class 'boat'. It has: {', '.join(CLASS_NAMES)}"):
            detect(cpu_engine, frames_folder, **wrong)


def test_callbacks_shape_the_outputs_and_a_writer_of_ones_own_gets_every_frame(cpu_engine, clip):
    class Own(Writer):
        needs_frame = True

        def write(self, result):
            written.append((result.frame.index, threading.current_thread() is threading.main_thread()))

        def finish(self):
            written.append("finished")

    pipeline, written, events = Pipeline(csv="t.csv", jsonl="t.jsonl"), [], []
    pipeline.add(cpu_engine, clip, confidence=LOW)
    pipeline.add_writer(Own())
    pipeline.on_frame(lambda result: result.found[result.found.xyxy[:, 0] > 160])
    pipeline.on_object(lambda one: events.append(("new", one.id, one.crop is not None)))
    pipeline.on_object_gone(lambda one: events.append(("gone", one.id, one.frames > 1)))
    pipeline.run()
    ids = [int(row["id"]) for row in rows_of("t.csv")]
    assert ids and sorted(events) == sorted((event, one, True) for event in ("new", "gone") for one in ids)
    assert min(one["xyxy"][0] for line in boxes_in("t.jsonl") for one in line) > 160
    assert written == [*((index, False) for index in range(12)), "finished"]


def test_an_error_in_a_callback_is_raised_and_the_results_so_far_are_kept(cpu_engine, clip):
    pipeline = Pipeline(csv="t.csv", review="r")
    pipeline.add(cpu_engine, clip, confidence=LOW)
    pipeline.on_frame(lambda result: 1 / (10 - result.frame.index))
    with pytest.raises(ZeroDivisionError):
        pipeline.run()
    assert rows_of("t.partial.csv") and Path("r/review.partial/index.html").exists()


def test_several_files_share_the_tables_and_each_gets_its_own_video(cpu_engine, clip):
    Path("card").mkdir()
    write_video(Path("card/clip.mp4"), [scene(1)] * 12, Fraction(30))
    write_photo("photo.jpg")
    sources = [clip, "card/clip.mp4", "photo.jpg"]
    summary = detect(cpu_engine, sources, confidence=LOW, csv="t.csv", video="out.mp4", images="drawn")
    rows = rows_of("t.csv")
    assert len({row["id"] for row in rows}) == len(rows) and {row["source"] for row in rows} == set(sources)
    assert all(bool(row["latitude"]) == (row["source"] == "photo.jpg") for row in rows)
    assert [len(open_source(f"out-{name}.mp4")) for name in summary.by_source] == [12, 12, 1]
    assert list(summary.by_source) == ["clip", "clip-2", "photo"] and len(open_source("drawn")) == 25


def test_a_video_keeps_to_its_bit_rate(cpu_engine):
    noise = np.random.default_rng(0).integers(0, 256, (30, 90, 160, 3), np.uint8)
    write_video(Path("noise.mp4"), noise, Fraction(15))
    detect(cpu_engine, "noise.mp4", video=["free.mp4", "held.mp4?kbps=150"], confidence=1)
    assert Path("held.mp4").stat().st_size * 8 / 2 < 250_000 < Path("free.mp4").stat().st_size * 8 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"send": "mavlink"}, "goes over the link of `pose`"),
        ({"send": "tcp://127.0.0.1:9"}, "Give udp://HOST:PORT or mavlink"),
        ({"send": "udp://:9"}, "Give udp://HOST:PORT"),
        ({"send": "udp://127.0.0.1:9?rate=fast"}, r"Its one setting is \?rate=N"),
        ({"video": "a.mp4?kbps=5"}, "from 100 to 200,000"),
        ({"classes": []}, "list of classes is empty"),
        ({"confidence": {"car": 30}}, "from 0 to 1"),
        ({"source": ["clip.mp4", "gst:videotestsrc"]}, "files and cameras together"),
        ({"source": []}, "has no source"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(cpu_engine, clip, options, message):
    with pytest.raises(InputError, match=message):
        detect(cpu_engine, **{"source": clip, "csv": "t.csv"} | options)
    assert list(map(str, Path().iterdir())) == [clip]


@pytest.mark.slow
def test_the_vehicles_in_a_real_clip_are_counted_to_within_a_fifth(shared):
    labels = np.loadtxt(shared / "video/uav0000305_tracks.txt", delimiter=",")
    true_count = len(np.unique(labels[np.isin(labels[:, 7], (4, 5, 6, 9)), 1]))
    detect("starter", shared / "video/uav0000305_overlay.mp4", classes=["car", "van", "truck", "bus"], csv="t.csv")
    assert len(rows_of("t.csv")) == pytest.approx(true_count, rel=0.2)


def test_a_callback_shapes_the_counts_also_where_tracks_are_not_shown(cpu_engine, clip):
    def objects_with(callback):
        pipeline = Pipeline()
        pipeline.add(cpu_engine, clip, confidence=LOW, track=False)
        pipeline.on_frame(callback)
        return pipeline.run().by_class.total()

    assert 0 < objects_with(lambda result: result.found[result.found.xyxy[:, 0] > 160]) < objects_with(lambda _: None)


def test_of_two_cameras_one_that_fails_ends_its_objects_and_a_callback_that_fails_ends_both(cpu_engine, monkeypatch):
    class FakeCamera:
        name, decoder, memory, gaps = "camera", None, "host memory", 0

        def __init__(self, address, **_):
            self.address = address

        def __iter__(self):
            yield from (Frame((scene(),), index=index, time_s=index / 30) for index in range(8))
            if "fails" in self.address:
                raise InputError("Its cable came off.")

    monkeypatch.setattr(feed_runner, "LiveSource", FakeCamera)
    pipeline, came, went = Pipeline(), [], []
    for address in ("gst:fails", "gst:holds"):
        pipeline.add(cpu_engine, address, confidence=LOW)
    pipeline.on_object(lambda one: came.append(one.id))
    pipeline.on_object_gone(lambda one: went.append(one.id))
    with pytest.raises(InputError, match=r"cable came off.\n16 frame"):
        pipeline.run()
    assert came and sorted(came) == sorted(went)

    pipeline.on_frame(lambda _: Detector("no such engine"))
    with pytest.raises(EngineError):
        pipeline.run()


def test_replace_does_not_free_the_camera_file(cpu_engine, clip):
    shutil.copy(ROOT / "examples/camera.toml", "lens.jsonl")
    write_log()
    with pytest.raises(InputError, match="would overwrite an input"):
        detect(
            cpu_engine, clip, camera="lens.jsonl", pose="flight.tlog", video_start=0, jsonl="lens.jsonl", replace=True
        )
