"""The same labels, written in each format and layout as tools and people really save them, must read the same."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from aeroedge import InputError, read_dataset
from aeroedge.data.folder import read_for_training
from tests.support.label_files import (
    FLAT,
    HEIGHT,
    LABELS,
    WIDTH,
    coco_lines,
    lay_out,
    objects_of,
    picture,
    voc_lines,
    write,
)


@pytest.mark.parametrize("messy", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        *("visdrone", "ultralytics", "roboflow-yolo", "yolo-lists", "labelimg-yolo"),
        *("labelimg-voc", "voc", "coco", "roboflow-coco"),
    ],
)
def test_every_layout_gives_the_same_labels(layout, messy):
    val_labels = {"a": [("bus", 2, 2, 30, 30)]}
    lay_out(layout, "train", LABELS, messy)
    lay_out(layout, "val", val_labels, messy)
    train, val, _ = read_for_training("d")
    assert (objects_of(train), objects_of(val)) == (LABELS, val_labels)
    assert train.class_names == val.class_names
    assert objects_of(read_dataset("d")) == val_labels


def test_voc_image_sets_and_a_tail_held_out_without_them():
    labels = {f"frame{number}": [("car", number, 0, 50, 9)] for number in range(1, 21)}
    lay_out("voc", "VOC2012", labels, False)
    assert list(objects_of(read_for_training("d")[1])) == ["frame19", "frame20"]
    write("d/VOC2012/ImageSets/Main/train.txt", ["frame3", "frame4"])
    write("d/VOC2012/ImageSets/Main/val.txt", ["frame1"])
    assert [list(objects_of(part)) for part in read_for_training("d")[:2]] == [["frame3", "frame4"], ["frame1"]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("labelled_upright", [True, False])
@pytest.mark.parametrize("kind", ["voc", "coco"])
def test_boxes_stay_on_their_objects_under_exif_rotation(kind, labelled_upright, orientation):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[8:16, 16:40] = 255
    picture("d/a.jpg", orientation=orientation, pixels=pixels)
    write("d/a.txt", ["0 .5 .5 .1 .1"]), write("d/classes.txt", ["car"])
    rows, columns = (read_dataset("d").samples[0].read()[..., 0] > 128).nonzero()
    upright = ("car", columns.min().item(), rows.min().item(), columns.max().item() + 1, rows.max().item() + 1)
    size = (HEIGHT, WIDTH) if orientation > 4 and labelled_upright else (WIDTH, HEIGHT)
    objects = [upright if labelled_upright or orientation <= 4 else ("car", 16, 8, 40, 16)]
    if kind == "voc":
        write("d/a.xml", voc_lines(objects, size))
    else:
        write("d/labels.json", coco_lines({"a": objects}, size=size))
    assert objects_of(read_dataset("d")) == {"a": [upright]}


@pytest.mark.parametrize(("stated", "box"), [((160, 80), (16, 8, 48, 40)), ((0, 0), (24, 20, 8, 4))])
def test_an_image_resized_since_and_a_size_of_zero(stated, box):
    picture("d/a.png")
    write("d/a.xml", voc_lines([("Car", *box), ("car", 70, -9, 999, 10)], stated))
    dataset = read_dataset("d")
    assert dataset.class_names == ("car",)
    assert objects_of(dataset)["a"][0] == ("car", 8, 4, 24, 20)
    assert dataset.samples[0].xyxy[1, [1, 2]].tolist() == [0, WIDTH]


def test_visdrones_ignored_regions_and_others():
    picture("d/images/a.jpg")
    regions = ["0,0,10,40,0,0,0,0", "5,0,10,40,0,0,0,0"]
    write("d/annotations/a.txt", [*regions, "5,0,20,9,1,4,0,0", '"6";"0";20;9;1;4;0;0', "50,0,9,9,1,11,0,0"])
    dataset = read_dataset("d")
    assert objects_of(dataset) == {"a": [("car", 6, 0, 26, 9)]}
    assert dataset.samples[0].ignored_xyxy.tolist() == [[0, 0, 10, 40], [5, 0, 15, 40]]


def test_yolo_outlines_repeats_and_labels_kept_in_a_folder_called_annotations():
    picture("d/images/a.jpg")
    write("d/annotations/a.txt", ["1 .1 .1 .5 .2 .3 .9", "1 .1 .1 .5 .2 .3 .9"])
    write("d/data.yaml", ["names: [yes, no]"])
    assert objects_of(read_dataset("d/data.yaml")) == objects_of(read_dataset("d")) == {"a": [("no", 8, 4, 40, 36)]}


@pytest.mark.parametrize(
    ("layout", "file", "lines", "message"),
    [
        ("visdrone", "VisDrone2019-DET-val/annotations/b.txt", ["", "1,2,3"], r"b.txt, line 2, is 1,2,3\. It must"),
        ("visdrone", "VisDrone2019-DET-val/annotations/b.txt", ["1,2,3,4,1,12,0,0"], "line 1.*category from 0 to 11"),
        ("visdrone", "VisDrone2019-DET-val/annotations/b.txt", ["1,2,,3,4,1,2,0,0"], "b.txt, line 1"),
        ("ultralytics", "labels/val/b.txt", ["0 .1 .1 .1 .1", "2 .1 .1 .1 .1"], "b.txt, line 2, has class 2"),
        ("ultralytics", "labels/val/b.txt", ["0 40 20 9 9"], "line 1, has 40, which is no fraction"),
        ("ultralytics", "labels/val/b.txt", ["0 .1 nan .1 .1"], "b.txt, line 1, is '0 .1 nan"),
        ("ultralytics", "labels/val/b.txt", ["0 .1 .1 .1 .1 .93"], "line 1, has 6 numbers"),
        ("ultralytics", "labels/val/b.txt", ["0 0,5 0,5 0,1 0,1"], "b.txt, line 1"),
        ("ultralytics", "mine.yaml", ["names: [car", "val: x: y"], "mine.yaml is not valid YAML.*line 2"),
        ("ultralytics", "mine.yaml", ["names: [car]", "val: elsewhere"], "names elsewhere, which does not exist"),
        ("ultralytics", "mine.yaml", ["names: {1: car}"], "a name for each class id from 0"),
        ("ultralytics", "mine.yaml", [], "no class names"),
        ("ultralytics", "images/val/b.jpg", ["text"], "Cannot read .*b.jpg"),
        ("voc", "val/Annotations/b.xml", ["<annotation>", "<object></annotation>"], "b.xml is not valid XML.*line 2"),
        ("voc", "val/Annotations/b.xml", voc_lines([FLAT, ("car", 1, 2, "x", 4)]), "b.xml, line 5, starts an object"),
        ("voc", "val/Annotations/b.xml", voc_lines([FLAT], (50, 50)), "as 50x50, and the image is 80x40"),
        ("coco", "annotations/instances_val2017.json", ['{"images": [', "{]}"], r"\.json, line 2, is not valid"),
        ("coco", "annotations/instances_val2017.json", coco_lines({"lost": []}), "lists lost.jpg, which is not"),
        ("coco", "annotations/instances_val2017.json", coco_lines({"a": [("car", 9, 9, 1, 1)]}), r"annotations\[0\]"),
        ("coco", "annotations/instances_val2017.json", coco_lines({"a": []}), "1 images and no labelled object"),
    ],
)
def test_a_real_error_names_its_place(layout, file, lines, message):
    lay_out(layout, "val", LABELS, False)
    write(Path("d", file), lines)
    with pytest.raises(InputError, match=message):
        read_dataset("d")


def test_damaged_label_files_never_give_a_traceback():
    rng, outcomes = np.random.default_rng(0), set()
    for layout in ("visdrone", "ultralytics", "voc", "coco"):
        shutil.rmtree("d", ignore_errors=True)
        lay_out(layout, "val", LABELS, False)
        files = [path for path in sorted(Path("d").rglob("*.*")) if path.suffix != ".jpg"]
        for path in rng.choice(files, 120):
            original = path.read_bytes()
            at = rng.integers(len(original))
            path.write_bytes(
                original[:at] + rng.choice([b"", b"-", b"9e9", b"\n", b"\xff", b":", b'"']) + original[at + 1 :]
            )
            try:
                for one in read_dataset("d").samples:
                    assert ((one.xyxy >= 0) & (one.xyxy <= (WIDTH, HEIGHT) * 2)).all()
                outcomes.add("read")
            except InputError:
                outcomes.add("refused")
            path.write_bytes(original)
    assert outcomes == {"read", "refused"}


def test_the_real_datasets(shared):
    train, val, _ = read_for_training(shared / "visdrone")
    assert (len(train.samples), len(val.samples), val.object_counts.sum()) == (1000, 137, 10094)
    raccoons = read_dataset(shared / "labelimg-voc")
    assert (len(raccoons.samples), objects_of(raccoons)["raccoon-1"]) == (12, [("raccoon", 81, 88, 522, 408)])
