import cv2
import numpy as np
import pytest

from aeroedge.core import oriented
from tests.support.pictures import turned_box


def random_boxes(rng, count):
    return np.array([turned_box(*row) for row in rng.uniform((0, 0, 1, 1, -180), (30, 30, 40, 20, 180), (count, 5))])


def test_intersections_are_opencvs_whichever_way_the_corners_run():
    rng = np.random.default_rng(0)
    a, b = random_boxes(rng, 500), random_boxes(rng, 500)
    expected = [cv2.intersectConvexConvex(one, other)[0] for one, other in zip(a, b, strict=True)]
    assert 100 < np.count_nonzero(expected) < 450
    np.testing.assert_allclose(oriented.paired_intersections(a, b), expected, atol=0.01)
    np.testing.assert_allclose(oriented.paired_intersections(a[:, ::-1] + 4000, b + 4000), expected, atol=0.05)


@pytest.mark.parametrize(
    ("other", "area"),
    [
        ((0, 0, 10, 4), 40),  # the same
        ((10, 0, 20, 4), 0),  # they touch
        ((5, 0, 15, 4), 20),  # two sides in line
        ((0, 0, 5, 2), 10),  # inside, in a corner
        ((3, 1, 3, 3), 0),  # no width
        ((3, 1, 3, 1), 0),  # a point
    ],
)
def test_boxes_that_share_sides_or_have_no_area(other, area):
    a, b = oriented.corners_of(np.array([(0, 0, 10, 4)], float)), oriented.corners_of(np.array([other], float))
    assert oriented.paired_intersections(a, b) == pytest.approx(area, abs=1e-5)
    assert oriented.paired_intersections(b, a) == pytest.approx(area, abs=1e-5)


def test_probiou_is_one_less_the_hellinger_distance_of_the_two_gaussians():
    rng = np.random.default_rng(1)
    a, b = random_boxes(rng, 20), random_boxes(rng, 20)
    points = np.mgrid[-60:90:0.25, -60:90:0.25].reshape(2, -1).T

    def density(box):
        covariance = np.cov(box.T, bias=True) / 3  # that of the box's whole area, from that of its corners
        offsets = points - box.mean(axis=0)
        values = np.exp(-0.5 * ((offsets @ np.linalg.inv(covariance)) * offsets).sum(axis=1))
        return values / values.sum()

    expected = [1 - np.sqrt(1 - np.sqrt(density(one) * density(other)).sum()) for one, other in zip(a, b, strict=True)]
    np.testing.assert_allclose(oriented.paired_probious(a, b), expected, atol=2e-3)
    assert oriented.paired_probious(a, a).min() > 0.99


def test_corners_in_any_order_make_the_same_outline():
    rng = np.random.default_rng(2)
    boxes = random_boxes(rng, 50)
    np.testing.assert_allclose(oriented.paired_ious(oriented.in_order(boxes[:, [0, 2, 1, 3]]), boxes), 1, atol=1e-4)
