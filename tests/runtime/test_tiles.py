import itertools
import threading
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from aeroedge import Detections, Detector, InputError, build_engine
from aeroedge.core.boxes import ious
from aeroedge.runtime.backends.base import RegionBoxes
from aeroedge.runtime.preprocess import RgbResizer
from aeroedge.runtime.tiles import USUAL_OVERLAP, Tiling, detect_in_tiles, merge, without_small_in_whole_frame
from tests.support.pictures import assert_close, assert_same, noise_frame, scene


def merged(parts, regions, limit):
    return merge(RegionBoxes.of(parts), regions, tuple(regions.max(axis=0)[:1:-1]), limit).found


@pytest.mark.parametrize("overlap_px", [None, 8])
def test_tiles_cover_any_frame_with_overlap_and_start_on_even_pixels(overlap_px):
    rng = np.random.default_rng(0)
    assert len(Tiling((640, 640)).regions((2160, 3840))) == 1 + 32 and len(Tiling((640, 640)).regions((500, 640))) == 1
    for frame_hw in rng.integers((1, 130), 900, (200, 2)).tolist():
        whole, tiles = [0, 0, *frame_hw[::-1]], Tiling((96, 128), overlap_px).regions(tuple(frame_hw)).tolist()
        assert whole not in tiles if overlap_px else tiles.pop(0) == whole
        for axis, side in enumerate((128, 96)):
            spans, least = sorted({(tile[axis], tile[axis + 2]) for tile in tiles}), overlap_px or side * USUAL_OVERLAP
            assert (spans[0][0], spans[-1][1]) == (0, whole[axis + 2])
            assert all(start % 2 == 0 and min(side - 1, spans[-1][1]) <= end - start <= side for start, end in spans)
            assert all(end - start >= least - 2 for (_, end), (start, _) in itertools.pairwise(spans))


def seen_in(region, xyxy, rng):
    """Exact boxes, pieces included, with any score and class."""
    pieces = xyxy.clip(np.tile(region[:2], 2), np.tile(region[2:], 2)) - np.tile(region[:2], 2)
    shown = (pieces[:, 2:] - pieces[:, :2]).min(axis=1) > 0
    return Detections(pieces.astype(np.float32), rng.uniform(0.3, 1, len(xyxy)), rng.integers(3, size=len(xyxy)))[shown]


@pytest.mark.parametrize(("overlap_px", "whole_pass_sees_them"), [(None, False), (None, True), (24, True)])
def test_an_object_on_any_seam_comes_out_once_and_whole(overlap_px, whole_pass_sees_them):
    rng, regions = np.random.default_rng(0), Tiling((320, 320), overlap_px).regions((1200, 1500))
    for pitch in [40, 150, 600] * 8:  # smaller than the overlap, larger, and larger than a tile
        cells = np.array(list(itertools.product(range(0, 1500 - pitch + 1, pitch), range(0, 1200 - pitch + 1, pitch))))
        xyxy = np.tile(cells, 2) + pitch * rng.uniform([0.02, 0.02, 0.6, 0.6], [0.4, 0.4, 0.98, 0.98], (len(cells), 4))
        parts = [seen_in(region, xyxy, rng) for region in regions]
        parts[0] = parts[0] if whole_pass_sees_them else parts[0][:0]
        found = merged(parts, regions, 4096)
        assert len(found) == len(xyxy) and ious(xyxy, found.xyxy).max(axis=1).min() > 0.99
        assert (np.diff(found.confidence) <= 0).all() and not found.truncated
    assert merged(parts, regions, 3).truncated and len(merged(parts, regions, 3)) <= 3
    assert len(merged([part[:0] for part in parts], regions, 3)) == 0


@pytest.mark.parametrize("overlap_px", [None, 24])
def test_the_whole_frames_pass_adds_only_objects_too_large_for_the_overlap(overlap_px):
    loose, false, tight = [98, 97, 134, 131], [10, 10, 70, 30], [100, 100, 130, 130]
    wide, tall = [10, 200, 80, 210], [200, 10, 210, 60]  # tiles overlap by 64 across and 48 down
    in_first = Detections(np.float32([loose, false, wide, tall]), np.float32([0.9, 0.8, 0.7, 0.6]), np.zeros(4, int))
    in_second = Detections(np.float32([tight]), np.float32([0.5]), np.zeros(1, int))

    def search(frame, regions):
        return RegionBoxes.of([in_first, in_second, *[in_second[:0]] * (len(regions) - 2)])

    pipeline = SimpleNamespace(size_hw=lambda frame: (600, 900), search=search)
    found = detect_in_tiles(pipeline, Tiling((240, 320), overlap_px), 100, None).xyxy.tolist()
    if overlap_px is None:
        assert found == [wide, tall, tight]
    else:  # the first region is then a tile like any other
        assert found[:4] == [loose, false, wide, tall]


@pytest.mark.parametrize("pixel_format", ["bgr", "nv12", "i420"])
def test_a_crop_shows_the_pixels_of_its_place(pixel_format):
    frame = noise_frame(np.random.default_rng(0), pixel_format, (45, 61))
    for plane in frame.planes[1:]:
        plane[:] = cv2.blur(plane, (15, 15))
    whole, part = (np.array(RgbResizer()(one, one.size_hw), int) for one in (frame, frame.cropped(20, 10, 61, 45)))
    assert np.abs(whole[:, 10:, 20:] - part).mean() < 1


def test_openvino_shares_the_tiles_among_threads_that_end_with_it(cpu_engine, with_openvino):
    image, threads = scene(0, (300, 500)), set(threading.enumerate())
    with Detector(cpu_engine, tile=True, backend="openvino") as detector:
        assert_close(detector(image), Detector(cpu_engine, tile=True)(image), share=0.99, iou=0.99)
        started = set(threading.enumerate()) - threads
    for thread in started:
        thread.join(5)
    assert started and not any(thread.is_alive() for thread in started)


def test_a_tiled_detector_merges_each_regions_own_result_whatever_its_batch(cpu_engine, onnx_file):
    image, regions = scene(0, (200, 300)), Tiling((96, 128)).regions((200, 300))
    plain, tiled = Detector(cpu_engine), Detector(cpu_engine, tile=True)
    boxes = RegionBoxes.of([plain(image[top:bottom, left:right]) for left, top, right, bottom in regions])
    expected = merge(without_small_in_whole_frame(boxes, (96, 128)), regions, (200, 300), 4096).found
    assert len(expected) > 3 * len(plain(image))
    assert_same(next(tiled.stream([image]))[1], expected)
    assert_same(tiled(image[:90, :100]), plain(image[:90, :100]))
    assert_close(Detector(build_engine(onnx_file, "batched", batch=4).path, tile=True)(image), expected, share=0.99)
    with pytest.raises(InputError, match="needs uint8"):
        tiled(image.astype(float))
