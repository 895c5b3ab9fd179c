import numpy as np

from aeroedge.core.boxes import ious, share_inside
from tests.support.datasets import random_boxes


def mask(*boxes):
    pixels = np.zeros((40, 40), bool)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = True
    return pixels


def test_overlaps_agree_with_counting_pixels():
    rng = np.random.default_rng(0)
    for count in [0, 1, 2, 9] * 5:
        boxes, regions = (random_boxes(rng, n, (40, 40), (2, 30)).astype(int) for n in (6, count))
        shares = [mask(*regions)[mask(box)].mean() for box in boxes]
        np.testing.assert_allclose(share_inside(boxes, regions), shares)
        overlaps = [[(mask(a) & mask(b)).sum() / mask(a, b).sum() for b in regions] for a in boxes]
        np.testing.assert_allclose(ious(boxes, regions), overlaps)
