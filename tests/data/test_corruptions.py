import cv2
import numpy as np
import pytest

from aeroedge.data.corruptions import CORRUPTIONS
from tests.support.pictures import scene


def sharpness(image):
    return cv2.Laplacian(image, cv2.CV_32F).std()


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("low_light", lambda before, after: after.mean() / before.mean() == pytest.approx(16 ** (-1 / 2.2), abs=0.02)),
        ("glare", lambda before, after: (after >= before).all() and (after == 255).all(axis=2).mean() > 0.02),
        ("motion_blur", lambda before, after: sharpness(after) < 0.7 * sharpness(before)),
        ("rain", lambda before, after: 0.03 < (after > 0.75 * before + 35).mean() < 0.4),
        ("fog", lambda before, after: 0.2 < sharpness(after) / sharpness(before) < 0.55),
    ],
)
def test_each_does_what_it_says_repeatably_and_moves_nothing(name, holds):
    image = scene(0, (360, 640))
    after, again = (CORRUPTIONS[name](image, np.random.default_rng(0)) for _ in range(2))
    assert holds(image, after)
    np.testing.assert_array_equal(after, again)
    np.testing.assert_array_equal(image, scene(0, (360, 640)))
    grey = [cv2.blur(one[..., 1], (9, 9)) for one in (image[8:-8, 8:-8], after)]
    assert cv2.matchTemplate(grey[1], grey[0], cv2.TM_CCOEFF).argmax() == 8 * 17 + 8
    assert CORRUPTIONS[name](image[:1, :2], np.random.default_rng(0)).shape == (1, 2, 3)
