import av
import cv2
import numpy as np
import pytest

from aeroedge import Frame
from aeroedge.core.contract import InputSpec
from aeroedge.runtime.preprocess import Preprocessor, RgbResizer
from tests.support.pictures import noise_frame


@pytest.mark.parametrize(
    ("size_hw", "content_hw"), [((108, 192), (36, 64)), ((320, 45), (64, 9)), ((51, 70), (47, 64))]
)
def test_it_is_a_bilinear_letterbox_whatever_came_before(size_hw, content_hw):
    rng = np.random.default_rng(0)
    preprocess, frame = Preprocessor(InputSpec((64, 64))), noise_frame(rng, "bgr", size_hw)
    for pixel_format, earlier_hw in [("bgr", (64, 64)), ("nv12", size_hw), ("bgrx", size_hw)]:
        preprocess(noise_frame(rng, pixel_format, earlier_hw))
    preprocess(frame)
    spare = [64 - side for side in content_hw]
    content = cv2.resize(frame.planes[0], content_hw[::-1])[..., ::-1]
    expected = np.pad(content, [*((n // 2, n - n // 2) for n in spare), (0, 0)], constant_values=114)
    np.testing.assert_allclose(preprocess.images[0].transpose(1, 2, 0), expected / 255, atol=1e-6)


def test_packed_formats_name_the_same_picture():
    (bgr,) = noise_frame(np.random.default_rng(0), "bgr", (30, 40)).planes
    expected = RgbResizer()(Frame((bgr,)), (20, 30))
    for frame in (Frame((bgr[..., ::-1],), "rgb"), Frame((cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA),), "bgrx")):
        np.testing.assert_array_equal(RgbResizer()(frame, (20, 30)), expected)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
def test_yuv_colours_agree_with_ffmpegs(matrix, full_range):
    for yuv in np.random.default_rng(0).integers(16, 236, (40, 3), np.uint8):
        luma, u, v = (np.full((side, side), value) for side, value in zip((16, 8, 8), yuv, strict=True))
        picture = av.VideoFrame.from_ndarray(np.full((3, 16, 16), yuv[:, None, None]), format="yuv444p")
        colours = {"src_colorspace": f"ITU{matrix[2:]}", "src_color_range": "JPEG" if full_range else "MPEG"}
        expected = picture.to_ndarray(format="rgb24", **colours)[0, 0]
        for frame in (
            Frame((luma, u, v), "i420", matrix, full_range),
            Frame((luma, np.dstack([u, v])), "nv12", matrix, full_range),
        ):
            assert np.abs(np.ravel(RgbResizer()(frame, (1, 1))).astype(int) - expected).max() <= 1
