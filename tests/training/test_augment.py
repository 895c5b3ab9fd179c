from pathlib import Path

import cv2
import numpy as np
import pytest

from aeroedge.data.dataset import Sample
from aeroedge.training.augment import IGNORED, augment
from aeroedge.training.batches import Batches, phases_of
from aeroedge.training.class_balance import ClassBalance
from aeroedge.training.settings import settings_for
from tests.support.datasets import PLAIN, sample


def settings(**given):
    return settings_for("aerolight", PLAIN | given)


def red_boxes(name, size_hw=(120, 200)):
    image, xyxy = np.zeros((*size_hw, 3), np.uint8), [[10, 20, 40, 34], [90, 60, 104, 100], [170, 90, 200, 120]]
    for x1, y1, x2, y2 in xyxy:
        image[y1:y2, x1:x2, 2] = 255
    cv2.imwrite(name, image)
    return sample(xyxy, [0, 1, 1], [False, False, True], size_hw=size_hw, path=name)


def bright_xyxy(channel):
    x, y, width, height = cv2.boundingRect(np.uint8(channel > 127))
    return [x, y, x + width, y + height]


def one_shape(bgr, is_crowd=False):
    """A sample of this picture, labelled with the box around what is red or white in it."""
    cv2.imwrite("a.png", bgr)
    return sample([bright_xyxy(bgr[..., 2])], [0], [is_crowd], size_hw=bgr.shape[:2], path="a.png")


@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize("turn", [0, 1])
def test_labels_cover_exactly_their_objects_through_zoom_flip_turns_and_mosaic(mosaic, turn):
    samples = [red_boxes("a.png"), red_boxes("b.png", (300, 200))] * 10
    chosen = settings(size_hw=(192, 256), mosaic=mosaic, zoom=1.8, flip=0.5, turn=turn)
    images, labels = augment(samples, (96, 160), chosen, (0, 0, 0), np.random.default_rng(0))
    assert not images[..., 1:].any()
    assert set(np.vstack(labels)[:, 4]) == {0, 1, IGNORED}
    for image, rows in zip(images, labels, strict=True):
        expected = np.zeros((96, 160))
        for x1, y1, x2, y2, _ in rows:
            expected += np.outer(np.diff(np.arange(97).clip(y1, y2)), np.diff(np.arange(161).clip(x1, x2)))
        assert np.abs(image[..., 0] / 255 - expected).max() < 0.5  # zooming blurs a corner that much


def test_a_turned_picture_is_the_whole_image_after_one_to_three_quarter_turns():
    square = red_boxes("a.png", (224, 224))
    chosen = settings(size_hw=(224, 224), turn=0.5)
    images, _ = augment([square] * 60, (224, 224), chosen, (9, 9, 9), np.random.default_rng(0))
    counts = [sum(np.array_equal(image, np.rot90(square.read()[..., ::-1], k)) for image in images) for k in range(4)]
    assert sum(counts) == 60
    assert counts == pytest.approx([30, 10, 10, 10], abs=7)


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("size_wh", [(20, 20), (60, 20), (20, 60)])
def test_a_rotated_label_hugs_a_rounded_object_at_every_angle(size_wh, turn):
    image = np.zeros((224, 256, 3), np.uint8)
    centre, half_line = np.array([110, 120]), (np.array(size_wh) - 20) // 2
    cv2.line(image, centre - half_line, centre + half_line, (0, 0, 255), thickness=20)
    rounded = one_shape(image)

    chosen = settings(size_hw=(224, 256), rotate=1, turn=turn, flip=0.5, zoom=1.3)
    images, labels = augment([rounded] * 30, (320, 352), chosen, (0, 0, 0), np.random.default_rng(0))
    whole = [(image, rows[0]) for image, rows in zip(images, labels, strict=True) if (rows[0, :4] % 1).all()]
    assert len(whole) > 25  # a box that the window's edge cuts has a whole number in it
    for image, row in whole:
        assert row[:4] == pytest.approx(bright_xyxy(image[..., 0]), abs=1.5)


def test_a_rotated_crowd_is_ignored_right_into_its_corners():
    image = np.zeros((224, 224, 3), np.uint8)
    image[90:130, 80:140] = 255
    crowd = one_shape(image, is_crowd=True)
    chosen = settings(size_hw=(224, 224), rotate=1)
    images, labels = augment([crowd] * 20, (224, 224), chosen, (0, 0, 0), np.random.default_rng(0))
    for image, (row,) in zip(images, labels, strict=True):
        assert row == pytest.approx([*bright_xyxy(image[..., 0]), IGNORED], abs=1.5)


def test_rotation_takes_its_share_of_the_pictures_up_to_45_degrees_and_leaves_the_finish_alone():
    image = np.zeros((224, 224, 3), np.uint8)
    image[110:114, 40:184] = 255
    bar = one_shape(image)
    chosen = settings(size_hw=(224, 224), rotate=0.5)
    images, _ = augment([bar] * 100, (224, 224), chosen, (0, 0, 0), np.random.default_rng(0))
    slopes = [np.polyfit(*np.nonzero(image[..., 0].T), deg=1)[0] for image in images]
    angles_deg = np.degrees(np.arctan(slopes))
    assert np.mean(np.abs(angles_deg) > 0.01) == pytest.approx(0.5, abs=0.12)
    assert [angles_deg.min(), angles_deg.max()] == pytest.approx([-43, 43], abs=3)
    assert [phase.settings.rotate for phase in phases_of(chosen, processes=1)] == [0.5, 0]


def test_mixup_blends_two_pictures_and_keeps_the_labels_of_both():
    chosen = settings(size_hw=(128, 224), mixup=1, flip=0.5)
    images, labels = augment([red_boxes("a.png")] * 8, (128, 224), chosen, (0, 0, 0), np.random.default_rng(0))
    assert [len(rows) for rows in labels] == [6] * 8
    assert (np.abs(images[..., 0] - 128.0) < 40).mean() > 0.03


def test_colour_jitter_varies_the_colour_and_leaves_grey_grey():
    chosen = settings(size_hw=(224, 224), color_jitter=0.4)
    images, labels = augment([red_boxes("a.png")] * 8, (224, 224), chosen, (114,) * 3, np.random.default_rng(0))
    reds = {tuple(image[int(rows[0, 1]) + 5, int(rows[0, 0]) + 5]) for image, rows in zip(images, labels, strict=True)}
    assert len(reds) > 5 and all(np.argmax(red) == 0 for red in reds)
    assert (np.ptp(images, axis=3) == 0).mean() > 0.9


def test_crops_of_a_survey_image_keep_its_scale_find_its_objects_and_decode_it_once(monkeypatch):
    survey, reads = sample([[4000, 3000, 4020, 3010]], size_hw=(3956, 5280)), []
    monkeypatch.setattr(Sample, "read", lambda one: reads.append(one) or np.zeros((*one.size_hw, 3), np.uint8))
    crops, finish = phases_of(settings(size_hw=(3968, 5280), crop=320, batch=16), 1)
    xyxy = Batches([survey], crops, (4,), (0, 0, 0)).at(0).targets.xyxy[:-1]
    assert len(reads) == 1 and len(xyxy) >= 8
    assert (xyxy[:, 2:] - xyxy[:, :2]).median(0).values.tolist() == pytest.approx([20, 10], abs=0.01)
    assert finish[1:3] == ((1088, 1472), 1) and finish.frozen_norms


def test_each_epoch_shows_every_image_once_in_a_new_order(monkeypatch):
    order = []
    monkeypatch.setattr(Sample, "read", lambda one: order.append(one.path) or np.zeros((9, 9, 3), np.uint8))
    samples = [sample([], size_hw=(9, 9), path=str(number)) for number in range(7)]
    batches = Batches(samples, phases_of(settings(size_hw=(64, 64), batch=1), 1)[0], (4,), (0, 0, 0))
    for start in range(14):
        batches.at(start)
    assert sorted(order[:7]) == sorted(order[7:]) == [Path(str(number)) for number in range(7)]
    assert order[:7] != order[7:]


def test_a_rare_class_is_shown_more_often_and_with_no_balance_each_image_once():
    samples = [sample([[0, 0, 9, 9]], [0])] * 96 + [sample([[0, 0, 9, 9]] * 2, [0, 2])] * 4 + [sample([])] * 12
    rng = np.random.default_rng(0)
    assert sorted(ClassBalance.of(samples, balance=0).epoch_order(rng)) == list(range(112))
    balance = ClassBalance.of(samples, balance=0.5)
    assert balance.class_weights[[0, 2]].tolist() == [1, 5]
    times_shown = np.bincount(balance.epoch_order(rng), minlength=112)
    assert times_shown.sum() == 112 and set(times_shown[96:100]) <= {4, 5} and times_shown[:96].max() == 1


def test_each_window_shows_its_image_at_one_of_the_scales(monkeypatch):
    one = sample([(50, 50, 60, 60)], size_hw=(128, 128))
    monkeypatch.setattr(Sample, "read", lambda _: np.zeros((128, 128, 3), np.uint8))
    chosen = settings(size_hw=(128, 128), scales="0.5, 1,2", zoom=1, mosaic=0, mixup=0)
    _, labels = augment([one] * 40, (128, 128), chosen, (0, 0, 0), np.random.default_rng(0))
    widths = [round(x2 - x1) for table in labels for x1, _, x2, _, _ in table]
    assert min(widths.count(width) for width in (5, 10, 20)) >= 5
    assert [chosen.size_at(scale) for scale in chosen.scales] == [(64, 64), (128, 128), (256, 256)]


def test_windows_are_placed_over_the_objects_that_weigh_most():
    red_boxes("a.png", (600, 1000))
    samples = [sample([[10, 10, 30, 30], [900, 500, 920, 520]], [0, 1], size_hw=(600, 1000), path="a.png")] * 40
    chosen = settings(size_hw=(608, 1024))
    _, labels = augment(samples, (96, 96), chosen, (0, 0, 0), np.random.default_rng(0), np.array([1, 9]))
    assert (np.vstack(labels)[:, 4] == 1).sum() > 3 * (np.vstack(labels)[:, 4] == 0).sum()
