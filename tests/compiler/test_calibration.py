import os
import shutil
import struct
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest

from aeroedge import Detector, InputError, ModelError, ModelOptions, build_engine, calibrate
from aeroedge.compiler.int8.entropy import BINS, entropy_cut
from aeroedge.compiler.int8.ranges import Histogram, least_squares_cut, percentile_cut, widened_entropy_cut
from aeroedge.compiler.int8.table import read_cache
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support import models
from tests.support.pictures import assert_close, scene


def histogram_of(values):
    return np.histogram(np.abs(values), BINS, (0, np.abs(values).max()))[0]


def divergence_by_definition(histogram, cut):
    counts = np.r_[histogram[1], histogram[1:]].astype(float)
    p, filled, level = counts[:cut].copy(), counts[:cut] > 0, np.arange(cut) * 128 // cut
    q = (np.bincount(level, p) / np.maximum(np.bincount(level, filled), 1))[level] * filled
    p[-1] += counts[cut:].sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sum((p / p.sum() * np.log(p / p.sum() / (q / q.sum())))[p > 0])


@pytest.mark.parametrize("seed", range(6))
def test_the_cut_has_the_least_divergence(seed):
    rng = np.random.default_rng(seed)
    values = [rng.normal, rng.laplace, rng.lognormal][seed % 3](size=2000 * 10 ** (seed // 3 * 2))
    histogram = histogram_of(values)
    least = np.nanmin([divergence_by_definition(histogram, cut) for cut in range(128, BINS + 1)])
    assert divergence_by_definition(histogram, entropy_cut(histogram)) == pytest.approx(least, abs=1e-9)


def test_outliers_are_clipped_and_an_even_spread_is_not():
    rng = np.random.default_rng(0)
    assert 3.5 < widened_entropy_cut(histogram_of(np.r_[rng.normal(size=10**6), 40, -40])) * 40 / BINS < 6
    assert widened_entropy_cut(histogram_of(rng.uniform(size=10**6))) > 2030
    assert widened_entropy_cut(np.zeros(BINS)) == BINS


def test_silus_spike_does_not_clip_real_signal():
    x = np.random.default_rng(0).laplace(-1, 1, 10**6)
    values = np.r_[x / (1 + np.exp(-x)), np.full(10**6, 0.1)]  # the constant is what padding gives
    histogram = histogram_of(values)
    assert (
        histogram[entropy_cut(histogram) :].sum()
        > 1e-3 * len(values)
        > 10 * histogram[widened_entropy_cut(histogram) :].sum()
    )


@pytest.mark.parametrize("seed", range(4))
def test_one_pass_over_fp16_patterns_gives_the_even_histogram_and_each_method_its_cut(seed):
    values = (np.random.default_rng(seed).laplace(size=10**6) * 10.0 ** (seed - 2)).astype(np.float32)
    histogram, peak = Histogram(), np.abs(values).max()
    for part in np.split(values, 4):
        histogram.add(part.astype(np.float16))
    counts = histogram.binned(peak)
    np.testing.assert_allclose(counts.cumsum(), histogram_of(values).cumsum(), atol=60)
    assert percentile_cut(counts) * peak / BINS == pytest.approx(np.percentile(np.abs(values), 99.999), rel=0.02)

    def squared_error(cut):
        step = cut * peak / BINS / 127
        return ((np.clip(np.rint(values / step), -127, 127) * step - values) ** 2).mean()

    assert squared_error(least_squares_cut(counts)) < 1.01 * min(map(squared_error, range(1024, BINS + 1, 64)))


def test_the_method_with_the_least_output_error_is_taken_unless_one_is_named(onnx_file, frames_folder):
    table = calibrate(onnx_file, frames_folder, "auto.json")
    assert len(set(table.errors.values())) == 3 and table.errors[table.method] == min(table.errors.values())
    named = build_engine(onnx_file, "engine", precision="int8", calibration=frames_folder, method="entropy")
    assert named.manifest.calibration_method == "entropy"
    with pytest.raises(InputError, match="`method` is mse, but the table's ranges are by entropy"):
        build_engine("engine", precision="int8", method="mse")
    with pytest.raises(InputError, match="Unknown method 'max'"):
        calibrate(onnx_file, frames_folder, "max.json", method="max")


def test_frames_with_few_objects_decide_nothing(frames_folder):
    quiet = models.save("quiet.onnx", score_bias=-5)
    manifest = build_engine(quiet, precision="int8", calibration=frames_folder, head="dense").manifest
    assert (manifest.calibration_method, manifest.int8_convolutions) == ("percentile", 4)


def test_dark_frames_give_an_engine_that_works_by_day(onnx_file, cpu_engine):
    Path("dusk").mkdir()
    for seed in range(12):
        cv2.imwrite(f"dusk/{seed}.png", scene(seed) // 8)
    folder = build_engine(onnx_file, precision="int8", calibration="dusk")
    assert_close(Detector(folder.path)(scene(20)), Detector(cpu_engine)(scene(20)), share=0.7, iou=0.7)


def test_frames_go_through_the_runtimes_preprocessing(onnx_file, frames_folder):
    options = ModelOptions(scale=1.0, mean=(-45.0,) * 3, std=(2.0,) * 3, pad_color=(255,) * 3)
    table = calibrate(onnx_file, frames_folder, "table.json", options=options, max_frames=5)
    assert (table.peaks["images"], table.frames) == (150, 5)
    assert all(0 < limit <= table.peaks[name] for name, limit in table.ranges.items())


def test_memory_does_not_grow_with_the_number_of_frames(onnx_file):
    write_video(Path("flight.mp4"), (scene(seed % 10) for seed in range(200)))
    calibrate(onnx_file, "flight.mp4", "table.json", max_frames=1)
    peak_bytes = []
    for count in (10, 160):
        tracemalloc.start()
        assert calibrate(onnx_file, "flight.mp4", "table.json", max_frames=count).frames == count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 1e6  # one frame's input alone is 147 kB


@pytest.mark.parametrize("name", ["table.json", "table.cache"])
def test_a_table_stands_in_for_its_images_and_only_for_its_model(onnx_file, frames_folder, name):
    calibrate(onnx_file, frames_folder, name)
    from_table = build_engine(onnx_file, "a", precision="int8", calibration=name).manifest
    from_images = build_engine(onnx_file, "b", precision="int8", calibration=frames_folder).manifest
    if name == "table.json":
        assert from_table.sha256["model.onnx"] == from_images.sha256["model.onnx"]
    else:  # a cache ranks no layers, so the stem's 2, the head's 8 and DFL's 1 stay float
        assert (from_table.int8_convolutions, from_table.convolutions) == (4, 14)
    for model, options in [
        (models.save("retrained.onnx", seed=1), None),
        (onnx_file, ModelOptions(channel_order="bgr")),
    ]:
        with pytest.raises(InputError, match="made for other weights, or another input size or preprocessing"):
            build_engine(model, precision="int8", calibration=name, options=options)


def test_the_last_table_is_reused_only_while_the_frames_are_the_same(onnx_file, frames_folder):
    def calibrates():
        steps = []
        build_engine(
            onnx_file, "engine", precision="int8", calibration="frames", progress=lambda *s: steps.append(s[0])
        )
        return "Calibrating" in steps

    shutil.copytree(frames_folder, "frames")
    assert (calibrates(), calibrates()) == (True, False)
    before = Path("frames/frame0.png").stat()
    cv2.imwrite("frames/frame0.png", scene(99))
    os.utime("frames/frame0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert calibrates()


def test_tensorrts_cache_format_as_people_save_it():
    Path("t.cache").write_bytes(
        b"\xef\xbb\xbfTRT-100300-EntropyCalibration2\r\n\r\nonnx::Conv_1: 3C010204 \r\nb:3f800000"
    )
    assert read_cache(Path("t.cache")) == (
        "TRT-100300-EntropyCalibration2",
        {"onnx::Conv_1": pytest.approx(1 / 127), "b": 1},
    )
    for bad in ("x: 3c01", "x: 7fc00000", "x: bf800000", "3c010204"):
        Path("t.cache").write_text(f"TRT-8600-EntropyCalibration2\na: 3c010204\n{bad}\n")
        with pytest.raises(InputError, match="line 3"):
            read_cache(Path("t.cache"))


def test_real_caches_are_read_and_refused_for_another_model(shared, onnx_file):
    cache = shared / "trt-calibration" / "yolo_trt8401.cache"
    assert read_cache(cache)[1]["images"] == 31 / 4096
    assert len(read_cache(cache.with_name("yolov5_qat2ptq_trt8600.cache"))[1]) > 100
    with pytest.raises(InputError, match="does not fit this model"):
        build_engine(onnx_file, precision="int8", calibration=cache)


def test_an_untied_cache_with_wrong_ranges_is_caught_by_the_check(shared, frames_folder):
    model, options = shared / "models" / "yolo26n-coco.onnx", ModelOptions(size_hw=(128, 224))
    calibrate(model, frames_folder, "ours.cache", options=options, method="mse", max_frames=2)
    header, scales = read_cache(Path("ours.cache"))
    assert header.startswith("TRT-") and {"images", "logits", "distances"} < scales.keys()
    lines = [
        f"{name}: {struct.pack('>f', scale / 10).hex()}" for name, scale in scales.items() if "aeroedge-" not in name
    ]
    Path("theirs.cache").write_text("\n".join([header, *lines]))
    with pytest.raises(ModelError, match="int8 engine was not installed"):
        build_engine(model, precision="int8", calibration="theirs.cache", options=options)


def test_blank_frames_are_left_out(onnx_file, frames_folder):
    shutil.copytree(frames_folder, "frames")
    cv2.imwrite("frames/lens_cap.png", np.zeros((90, 160, 3), np.uint8))
    assert calibrate(onnx_file, "frames", "a.json").ranges == calibrate(onnx_file, frames_folder, "b.json").ranges
