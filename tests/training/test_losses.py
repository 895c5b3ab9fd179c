"""Assignment and losses against plain, dense versions of their definitions."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from aeroedge.core.boxes import ious
from aeroedge.core.contract import boxes_xyxy, grid_cells
from aeroedge.models.head import distances_of
from aeroedge.training.assignment import assign, make_targets
from aeroedge.training.augment import IGNORED
from aeroedge.training.box_losses import ciou_loss, shape_iou_loss
from aeroedge.training.loss import DetectionLoss, distribution_focal_loss
from aeroedge.training.optimizers import MuSGD, orthogonalize, rate_factor
from tests.support.datasets import random_boxes

SIZE_HW, STRIDES, CLASSES = (32, 64), (4, 8, 16), 3
CELLS = grid_cells(SIZE_HW, STRIDES)
CENTRES = (CELLS[:2] * CELLS[2]).T
LOSS = DetectionLoss(SIZE_HW, STRIDES, "ciou", torch.device("cpu"))


def random_case(seed, bins=1):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 9, 3)
    labels = [np.column_stack([random_boxes(rng, n, SIZE_HW, (2, 40)), rng.integers(-1, CLASSES, n)]) for n in counts]
    logits = torch.tensor(rng.normal(-2, 1, (3, len(CENTRES), CLASSES)), dtype=torch.float32)
    raw = torch.tensor(rng.uniform(0.5, 3, (3, len(CENTRES), 4 * bins)), dtype=torch.float32)
    distances = distances_of(raw.unflatten(2, (4, -1))).numpy()
    return labels, logits, raw, np.stack([boxes_xyxy(one.T, CELLS).T for one in distances])


def inside(xyxy):
    return ((xyxy[:, None, :2] <= CENTRES) & (xyxy[:, None, 2:] > CENTRES)).all(2)


def dense_weights(labels, logits, predicted, cells_per_object, small_target_aware):
    """(objects, cells) for one image."""
    xyxy, class_id = labels[labels[:, 4] >= 0, :4], labels[labels[:, 4] >= 0, 4].astype(int)
    centre, sides = (xyxy[:, :2] + xyxy[:, 2:]) / 2, np.maximum(xyxy[:, 2:] - xyxy[:, :2], 8 * small_target_aware)
    reached = inside(np.hstack([centre - sides / 2, centre + sides / 2]))
    overlap = ious(xyxy, predicted)
    alignment = logits.double().sigmoid().numpy().T[class_id] ** 0.5 * np.maximum(overlap, 1e-9) ** 6 * reached
    chosen = reached & ((-alignment).argsort(1).argsort(1) < 10)
    chosen &= overlap * chosen == (overlap * chosen).max(0, initial=0)
    chosen &= (-alignment * chosen).argsort(1).argsort(1) < cells_per_object
    best_alignment, best_overlap = ((values * chosen).max(1, keepdims=True) for values in (alignment, overlap))
    return alignment * chosen / np.maximum(best_alignment, 1e-300) * best_overlap


@pytest.mark.parametrize("small_target_aware", [False, True])
@pytest.mark.parametrize("cells_per_object", [1, 10])
def test_sparse_assignment_is_the_dense_one(cells_per_object, small_target_aware):
    for seed in range(25):
        labels, logits, _, predicted = random_case(seed)
        targets = make_targets(labels, SIZE_HW, STRIDES, small_target_aware)
        pair_xyxy = torch.tensor(predicted).flatten(0, 1)[targets.pair_cell]
        cell, weight = assign(targets, logits.flatten(0, 1), pair_xyxy, cells_per_object)
        found = torch.zeros(len(cell), len(CENTRES)).scatter_add_(1, cell % len(CENTRES), weight)
        images = zip(labels, logits, predicted, strict=True)
        expected = np.vstack([dense_weights(*image, cells_per_object, small_target_aware) for image in images])
        np.testing.assert_allclose(found[:-1], expected, atol=1e-4)
        assert not found[-1].any()


def test_an_object_between_the_cells_gets_four_of_them_only_if_small_target_aware():
    labels = [np.array([[15, 15, 17, 17, 0]])]
    assert make_targets(labels, SIZE_HW, STRIDES, False).pair_count[0] == 0
    cells = make_targets(labels, SIZE_HW, STRIDES, True).pair_cell[:4]
    assert CENTRES[cells].tolist() == [[14, 14], [18, 14], [14, 18], [18, 18]]


@pytest.mark.parametrize("bins", [1, 16])
def test_the_loss_of_a_head_is_its_dense_definition(bins):
    for seed in range(8):
        labels, logits, raw, predicted = random_case(seed, bins)
        sums, total = np.zeros(3), 0
        for rows, image_logits, image_raw, boxes in zip(labels, logits, raw, predicted, strict=True):
            objects, weights = rows[rows[:, 4] >= 0], dense_weights(rows, image_logits, boxes, 10, False)
            scores = torch.tensor(weights.T @ np.eye(CLASSES)[objects[:, 4].astype(int)])
            counted = ~inside(rows[rows[:, 4] == IGNORED, :4]).any(0) | weights.any(0)
            sums[1] += F.binary_cross_entropy_with_logits(image_logits.double(), scores, reduction="none")[
                counted
            ].sum()
            for one, cell in zip(*weights.nonzero(), strict=True):
                wanted, (x, y, stride) = torch.tensor(objects[one, :4]), CELLS[:, cell].tolist()
                sides = (wanted / stride - torch.tensor([x, y, x, y])) * torch.tensor([-1, -1, 1, 1])
                found = image_raw[cell].reshape(4, bins)
                l1 = (found[:, 0] - sides).abs() * stride / torch.tensor([64, 32, 64, 32])
                errors = distribution_focal_loss(found, sides) if bins > 1 else l1
                sums[::2] += weights[one, cell] * np.array(
                    [ciou_loss(torch.tensor(boxes[cell]), wanted), errors.mean()]
                )
            total += weights.sum()
        found = LOSS.of_head(logits, raw, make_targets(labels, SIZE_HW, STRIDES, False), 10)
        np.testing.assert_allclose(found, sums * (7.5, 0.5, 1.5) / max(total, 1), rtol=1e-3)


def test_a_batch_with_no_objects_teaches_only_background():
    _, logits, raw, _ = random_case(0)
    parts = LOSS(
        [logits.requires_grad_(), raw.requires_grad_()], make_targets([np.zeros((0, 5))] * 3, SIZE_HW, STRIDES, True), 0
    )
    parts.sum().backward()
    assert (logits.grad > 0).all()
    assert not raw.grad.any()


@pytest.mark.parametrize(("done", "share"), [(0, 0.8), (0.5, 0.45), (1, 0.1)])
def test_the_balance_moves_from_the_teacher_to_the_one_to_one_head(done, share):
    (labels, *head, _), (_, *teacher, _) = random_case(1), random_case(2)
    targets = make_targets(labels, SIZE_HW, STRIDES, True)
    expected = (1 - share) * LOSS.of_head(*head, targets, 1) + share * LOSS.of_head(*teacher, targets, 10)
    assert_close(LOSS([*head, *teacher], targets, done), expected)


def test_box_losses_on_an_example_worked_by_hand():
    found, wanted = torch.tensor([1.0, 2, 5, 6]), torch.tensor([0.0, 0, 2, 6])
    overlap, diagonal = 4 / (16 + 12 - 4), 5**2 + 6**2  # the centres are 2 apart in x, and 1 in y
    aspect = 4 / math.pi**2 * (math.atan(1) - math.atan(2 / 6)) ** 2
    ciou = 1 - overlap + 5 / diagonal + aspect**2 / (1 - overlap + aspect)
    assert ciou_loss(found, wanted).item() == pytest.approx(ciou, abs=1e-4)
    distance = (1.5 * 4 + 0.5 * 1) / diagonal
    shape = (1 - math.exp(-1.5 * 2 / 4)) ** 4 + (1 - math.exp(-0.5 * 2 / 6)) ** 4
    assert shape_iou_loss(found, wanted).item() == pytest.approx(1 - overlap + (distance + shape) / 2)


@pytest.mark.parametrize("loss", [ciou_loss, shape_iou_loss])
def test_box_losses_are_zero_on_the_label_and_finite_on_any_box(loss):
    rng = np.random.default_rng(0)
    wanted = torch.tensor(random_boxes(rng, 500, (50, 50)))
    found = torch.tensor(rng.integers(0, 4, (500, 4)), dtype=torch.float32, requires_grad=True)  # flat or inside out
    assert loss(wanted, wanted).abs().max() < 1e-4
    (values := loss(found, wanted)).sum().backward()
    assert (values > 0).all()
    assert found.grad.isfinite().all()


def test_dfl_shares_a_distance_between_the_two_bins_around_it():
    raw = torch.linspace(-1, 2, 16).sin()
    surprise = -raw.log_softmax(0)
    expected = torch.stack([0.75 * surprise[3] + 0.25 * surprise[4], surprise[0], surprise[15]])
    assert_close(distribution_focal_loss(raw.expand(3, -1), torch.tensor([3.25, -1, 40])), expected)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_their_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalize(matrix[None])[0] @ right.T
    assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


def test_musgd_is_nesterov_sgd_with_an_orthogonal_step_for_convolutions():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in [(5,), (4, 3, 3, 3), (4, 3, 3, 3), (8, 2, 1, 1)]]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    musgd = MuSGD([{"params": ours, "weight_decay": 0.01}], lr=0.1)
    sgd = torch.optim.SGD(theirs, 0.1, 0.937, weight_decay=0.01, nesterov=True)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        before = [weight.detach().clone() for weight in theirs]
        musgd.step(), sgd.step()
        for weight, old, tallness in zip(theirs[1:], before[1:], (1, 1, 2), strict=True):
            weight.data -= 0.1 * 0.2 * tallness * orthogonalize((old - weight.data).flatten(1)[None]).view_as(old)
        assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_rate_climbs_and_then_falls_to_a_hundredth():
    assert [rate_factor(done) for done in (0, 0.03, 0.5, 1)] == pytest.approx([0.02, 0.97, 0.505, 0.01], abs=1e-3)
