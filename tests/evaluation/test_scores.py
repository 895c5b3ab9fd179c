import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from aeroedge import Detections, InputError
from aeroedge.data.formats.visdrone import CLASS_NAMES
from aeroedge.evaluation.classes import map_classes
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.scores import confusion_matrix, score
from aeroedge.evaluation.thresholds import at_recall
from tests.support.datasets import random_boxes, sample


def found(*rows):
    """Each row is a 10x10 box's left edge, its confidence and its class."""
    left, confidence, class_id = np.array(rows, np.float32).reshape(-1, 3).T
    return Detections(left[:, None] * [1, 0, 1, 0] + [0, 0, 10, 10], confidence, class_id.astype(np.int32))


def labelled(lefts, **more):
    return sample([[left, 0, left + 10, 10] for left in lefts], **more)


def by_pycocotools(pairs, class_count):
    """AP by (IoU limit, class, area range), -1 where there are no labels."""

    def entries(image_id, boxes, **columns):
        for row, (x1, y1, x2, y2) in enumerate(boxes.xyxy.tolist()):
            entry = {"image_id": image_id, "category_id": int(boxes.class_id[row]), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            yield (
                entry | {"area": (x2 - x1) * (y2 - y1)} | {name: values[row].item() for name, values in columns.items()}
            )

    labels = [entry for index, (one, _) in enumerate(pairs) for entry in entries(index, one, iscrowd=one.is_crowd)]
    truth = COCO()
    truth.dataset = {
        "images": [{"id": index} for index in range(len(pairs))],
        "categories": [{"id": index} for index in range(class_count)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(labels, 1)],
    }
    truth.createIndex()
    results = [entry for index, (_, one) in enumerate(pairs) for entry in entries(index, one, score=one.confidence)]
    judge = COCOeval(truth, truth.loadRes(results), "bbox")
    judge.params.maxDets = [500]
    judge.evaluate(), judge.accumulate()
    return judge.eval["precision"][..., 0].mean(axis=1)


@pytest.mark.parametrize("seed", range(6))
def test_ap_is_pycocotools(seed):
    """With crowds, near duplicates, tied scores, empty images, and a class with no labels."""
    rng, pairs = np.random.default_rng(seed), []
    for count in [0, *rng.integers(1, 60, 10)]:
        xyxy = random_boxes(rng, count, (260, 260), (8, 250)).round()
        labels = sample(xyxy, rng.integers(3, size=count), rng.random(count) < 0.1)
        copied = rng.integers(max(count, 1), size=rng.integers(3) * count)
        sides = np.tile(xyxy[copied, 2:] - xyxy[copied, :2], 2)
        guesses = np.vstack(
            [xyxy[copied] + (sides * rng.normal(0, 0.07, sides.shape)).round(), random_boxes(rng, 9, (260, 260))]
        )
        class_id = np.append(labels.class_id[copied], rng.integers(4, size=9))
        pairs.append((labels, Detections(guesses, rng.random(len(guesses)).round(2), class_id)))
    scores, ap = score([match(*pair) for pair in pairs], "abcd"), by_pycocotools(pairs, 4)
    for size, ours in enumerate([scores, *scores.by_size.values()]):
        theirs = ap[:, ap[0, :, size] >= 0, size]
        assert (ours.map50, ours.map50_95) == pytest.approx((theirs[0].mean(), theirs.mean()), abs=1e-9)
    assert [one.ap50_95 for one in scores.by_class] == pytest.approx(ap[:, :3, 0].mean(axis=0), abs=1e-9)
    assert 0.05 < scores.map50 < 0.9


def test_precision_recall_f1_and_confusion_worked_by_hand():
    labels = labelled([0, 20, 40, 60], class_id=[0, 0, 0, 1])
    matches = [match(labels, found((0, 0.9, 0), (1, 0.8, 0), (20, 0.7, 1), (40, 0.105, 0), (60, 0.6, 1)))]
    scores = score(matches, "ab")
    rates = [(one.precision, one.recall, one.f1) for one in scores.by_class]
    np.testing.assert_allclose(rates, [(1 / 2, 1 / 3, 2 / 5), (1 / 2, 1, 2 / 3)])
    assert (scores.f1, scores.best_f1) == pytest.approx((8 / 15, 2 / 3))
    assert scores.best_f1_confidence < 0.105
    assert confusion_matrix(matches, 2, 0.25).tolist() == [[1, 1, 1], [0, 1, 0], [1, 0, 0]]
    assert scores.by_size["large"].map50 is None


def test_nothing_found_scores_zero():
    matches = [match(labelled([0]), found()), match(labelled([]), found())]
    assert (score(matches, "a").map50, score(matches, "a").precision) == (0, 0)
    assert confusion_matrix(matches, 1, 0.25).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(("left", "map50"), [(95, 1), (94, 0.5)])
def test_a_detection_half_inside_an_ignored_region_does_not_count(left, map50):
    labels = labelled([0], ignored=[[100, 0, 200, 50]])
    assert score([match(labels, found((left, 0.9, 0), (0, 0.5, 0)))], "a").map50 == map50


@pytest.mark.parametrize(("others", "map50"), [(499, 1), (500, 0)])
def test_an_image_has_500_detections_across_classes(others, map50):
    assert score([match(labelled([0]), found((0, 0.5, 0), *[(50, 0.9, 1)] * others))], "ab").map50 == map50


def test_classes_go_by_name_or_by_group():
    assert map_classes(
        ["Bus", "x", "awning tricycle"], ["awning-tricycle", "bus"], None, ["bus"]
    ).from_model.tolist() == [1, -1, 0]
    coco = map_classes(
        ["person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck"], CLASS_NAMES, None, ()
    )
    assert coco.names == ("person", "car", "truck", "bus")
    assert coco.from_data.tolist() == [0, 0, -1, 1, 1, 2, -1, -1, 3, -1]
    assert coco.apply(found((0, 0.9, 1), (0, 0.8, 5))).class_id.tolist() == [3]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (None, "no class human.*`class_map`"),
        ([["car", "lorry"]], "'lorry', which is no class"),
        ([["car"], ["car", "van"]], "two groups"),
        ([["human"]], "'human' needs a class of the model"),
    ],
)
def test_a_mapping_that_cannot_be_meant_is_refused(groups, message):
    with pytest.raises(InputError, match=message):
        map_classes(["car", "van"], ["car", "human"], groups, ["car", "human"])


def test_the_threshold_for_a_recall_gives_that_recall_and_counts_its_false_finds():
    labels = np.array([(20 * at, 0, 20 * at + 10, 10) for at in range(6)], np.float32)
    xyxy = np.vstack([labels[:4], labels[:2] + 100, labels[5:]])
    found = Detections(xyxy, np.array([0.9, 0.7, 0.5, 0.2, 0.6, 0.3, 0.1], np.float32), np.array([0] * 6 + [1]))
    matches = [match(sample(labels, [0] * 5 + [1]), found)]
    car, bus, both = at_recall(matches, ["car", "bus"], 0.6)
    assert (car.confidence, car.recall, car.precision, car.false_per_image) == (0.4999, 0.6, 0.75, 1)
    assert (bus.recall, bus.false_per_image, both.name, both.recall, both.false_per_image) == (1, 0, None, 4 / 6, 2)
    car, *_ = at_recall(matches, ["car", "bus"], 0.9)
    assert (car.confidence, car.recall) == (None, 0.8)
