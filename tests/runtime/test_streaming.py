import itertools
import os
import warnings

import numpy as np
import pytest

import aeroedge
from aeroedge import Detector, EngineError, Frame, InputError, Locator, build_engine
from aeroedge.runtime.streaming import streamed
from tests.support.pictures import assert_same, scene


class OnGpu:
    """It cannot be copied, and is read when the GPU gets to it."""

    def __init__(self, pixels):
        self.pixels, self.shape = pixels, pixels.shape
        self.__cuda_array_interface__ = pixels.__array_interface__


def number_in(image):
    plane = image.planes[0] if isinstance(image, Frame) else image
    return int(getattr(plane, "pixels", plane)[0, 0, 0])


def submit_lazily(*frames):
    return lambda: list(map(number_in, frames))


@pytest.mark.parametrize("wrap", [np.asarray, OnGpu, lambda pixels: Frame((pixels,))])
def test_each_result_and_its_image_are_its_own_frames_however_few_buffers_the_source_has(wrap):
    def capture(buffers):
        for number, buffer in zip(range(23), itertools.cycle(buffers), strict=False):
            buffer[:] = number
            yield wrap(buffer)

    for batch, depth, buffer_count in itertools.product((1, 2, 4), (1, 2), range(1, 10)):
        results = streamed(capture(np.zeros((buffer_count, 2, 2, 3), np.uint8)), submit_lazily, batch, depth)
        pairs = [(number_in(image), found) for image, found in results]
        assert pairs == [(number, number) for number in range(23)], (batch, depth, buffer_count)


@pytest.mark.parametrize(("clock_s", "lead"), [(None, 7), (1.0, 0)])
def test_fresh_frames_are_read_ahead_unless_they_are_live_even_when_wrapped(clock_s, lead):
    taken = []

    def camera():
        while True:
            taken.append(Frame((np.zeros((2, 2, 3), np.uint8),), clock_s=clock_s))
            yield taken[-1]

    results = streamed(itertools.islice(camera(), 20), submit_lazily, batch=4, depth=2)
    assert max(len(taken) - 1 - taken.index(frame) for frame, _ in results) == lead


def test_a_batched_engine_fed_from_one_buffer(onnx_file):
    buffer, images = np.empty_like(scene()), [scene(seed) for seed in range(5)]
    with Detector(build_engine(onnx_file, batch=2).path) as detector:
        refilled = (np.copyto(buffer, image) or buffer for image in images)
        for image, (seen, found) in zip(images, detector.stream(refilled), strict=True):
            assert_same(found, detector(image))
            np.testing.assert_array_equal(seen, image)
            seen[:] = 0


def test_options_take_effect_or_raise(cpu_engine):
    detector = Detector(cpu_engine, max_detections=3e0)
    assert len(detector(scene())) == detector.max_detections == 3
    with pytest.raises(InputError, match=r"Detector\(\.\.\., confidence=0\.9\)"):
        detector.confidence = 0.9
    with pytest.raises(InputError, match="fixed when it is made"):
        Locator().ground_height_m = 5
    for wrong in ({"max_detections": 2.5}, {"max_detections": None}, {"confidence": "0.5"}):
        with pytest.raises(InputError, match="It must be a"):
            Detector(cpu_engine, **wrong)
    assert {"Tracker", "build_engine", "train"} < set(dir(aeroedge))


def test_a_detector_used_after_fork_says_so(cpu_engine):
    with Detector(cpu_engine, tile=True) as detector, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            status = 1
            try:
                detector(scene())
            except EngineError as error:
                detector.close()
                status = 0 if "forked" in str(error) else 2
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0 and len(detector(scene()))


def test_frames_that_the_engine_suits_badly_are_named_once_with_the_remedy(onnx_file, caplog):
    engine = build_engine(onnx_file, options=aeroedge.ModelOptions(size_hw=(96, 160))).path
    for size_hw, tile, said in [
        ((180, 320), False, ""),
        ((90, 60), False, ""),
        ((320, 180), True, ""),
        ((320, 180), False, "--frame 180x320"),
        ((240, 320), False, "--frame 320x240"),
        ((540, 960), False, "Detect with tile=True, or with focus=4"),
    ]:
        caplog.clear()
        detector = Detector(engine, tile=tile)
        for grown in (0, 2):
            detector(np.zeros((size_hw[0] + grown, size_hw[1], 3), np.uint8))
        assert len(caplog.records) == bool(said) and said in caplog.text
