"""No split, image or label is left out or stood in for in silence."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from aeroedge import InputError, read_dataset
from aeroedge.data.folder import read_for_training
from tests.support.label_files import LABELS, coco_lines, lay_out, objects_of, picture, voc_lines, write, yolo_lines

CAR = [("car", 8, 4, 24, 20)]


def both_splits(layout):
    for split in ("train", "val"):
        lay_out(layout, split, LABELS, False)


def test_a_missing_val_folder_is_never_stood_in_for():
    lay_out("labelimg-yolo", "images", LABELS, False)
    for val in ("valid/images", "../val/images", "/data/val/images", "images/val"):
        write("d/data.yaml", ["train: images", f"val: {val}", "names: [car, bus]"])
        with pytest.raises(InputError, match="which does not exist"):
            read_dataset("d")
    write("d/val.txt", ["/data/val/images/a.jpg"])
    write("d/data.yaml", ["train: images", "val: val.txt", "names: [car, bus]"])
    with pytest.raises(InputError, match="which does not exist"):
        read_dataset("d")


@pytest.mark.parametrize("gone", ["a.jpg", "*"])
def test_a_missing_coco_image_is_never_stood_in_for(gone):
    both_splits("coco")
    for path in Path("d/val2017").glob(gone):
        path.unlink()
    with pytest.raises(InputError, match=r"lists a\.jpg, which is not among the val images"):
        read_dataset("d")


def test_coco_splits_may_be_drawn_from_one_folder():
    lay_out("coco", "train", LABELS, False)
    write("d/annotations/instances_train2017.json", coco_lines({"a": CAR}))
    write("d/annotations/instances_val2017.json", coco_lines({"b": CAR}))
    assert objects_of(read_dataset("d")) == {"b": CAR}


def test_a_label_never_goes_with_another_splits_image(caplog):
    lay_out("voc", "train", {"a": CAR, "b": []}, False)
    lay_out("voc", "val", {"a": CAR, "b": CAR}, False)
    Path("d/val/JPEGImages/b.jpg").unlink()
    assert objects_of(read_for_training("d")[0]) == {"a": CAR, "b": []} and "1 label file" in caplog.text


def test_training_never_validates_on_what_it_trains_on(caplog):
    lay_out("ultralytics", "train", {f"f{number}": CAR for number in range(10)}, False)
    write("d/some.txt", ["images/train/f1.jpg"])
    for val, held_out in [("images/train", "f9"), ("some.txt", "f1")]:
        write("d/mine.yaml", ["train: images/train", f"val: {val}", "names: [car, bus]"])
        train, val, _ = read_for_training("d")
        assert (
            list(objects_of(val)) == [held_out]
            and len(objects_of(train).keys() - {held_out}) == len(train.samples) == 9
        )
    assert caplog.text.count("also in the val split") == 2


@pytest.mark.parametrize(
    ("folders", "trained", "scored"),
    [
        (["harbour", "motorway", "train_station"], 27, 30),
        (["harbour", "test_site", "validation_flights"], 10, 10),
        (["harbour", "freight_train", "motorway"], 27, 30),
        (["harbour", "test_site", "motorway"], 27, 30),
        (["train_day", "train_night", "val_day"], 20, 10),
        (["harbour", "train", "val"], 20, 10),
    ],
)
def test_folders_are_splits_only_when_they_are_named_as_such(folders, trained, scored):
    for folder in folders:
        for number in range(10):
            picture(f"d/{folder}/{number}.jpg"), write(f"d/{folder}/{number}.xml", voc_lines(CAR))
    assert (len(read_for_training("d")[0].samples), len(read_dataset("d").samples)) == (trained, scored)


@pytest.mark.parametrize("layout", ["visdrone", "ultralytics", "labelimg-yolo", "voc"])
def test_a_label_file_with_no_image_is_named(layout, caplog):
    lay_out(layout, "val", {"a": CAR, "b": CAR}, False)
    (labels,) = (path for path in Path("d").rglob("b.*") if path.suffix != ".jpg")
    labels = labels.rename(labels.with_stem("b.jpg"))
    assert objects_of(read_dataset("d")) == {"a": CAR, "b": CAR} and not caplog.text
    labels.rename(labels.with_stem("b (1)"))
    with pytest.raises(InputError, match=r"1 label file .*b \(1\).*1 image .*b\.jpg.* background"):
        read_dataset("d")
    next(Path("d").rglob("b.jpg")).unlink()
    assert objects_of(read_dataset("d")) == {"a": CAR} and "b (1)" in caplog.text


def test_a_folder_with_no_labels_and_boxes_outside_their_images_are_named(caplog):
    lay_out("visdrone", "train", LABELS, False)
    picture("d/VisDrone2019-DET-val/images/z.jpg")
    assert len(read_dataset("d").samples) == 3 and "z.jpg" in caplog.text
    write("d/VisDrone2019-DET-train/annotations/b.txt", ["500,9,9,9,1,4,0,0", "600,9,9,9,1,4,0,0"])
    with pytest.raises(InputError, match=r"2 label.* wholly outside"):
        read_dataset("d")


@pytest.mark.parametrize("described", [False, True])
@pytest.mark.parametrize(("points", "flags"), [(2, False), (2, True), (4, True), (17, False), (17, True)])
def test_pose_labels_give_their_boxes_and_outlines_their_bounds(points, flags, described):
    rng, lines, outlines, boxes = np.random.default_rng(points), [], [], []
    for _ in range(20):
        low = rng.integers(0, (60, 25))
        boxes.append(("car", *low.tolist(), *(low + rng.integers(4, 15, 2)).tolist()))
        inside = rng.uniform(boxes[-1][1:3], boxes[-1][3:], (points, 2)) / (80, 40)
        keypoints = np.column_stack([inside, rng.integers(1, 3, points)]) if flags else inside
        lines.append(" ".join([*yolo_lines(boxes[-1:]), *map(str, keypoints.ravel())]))
        outlines.append(" ".join(map(str, [0, *np.divide(boxes[-1][1:], (80, 40) * 2), *inside.ravel()])))
    picture("d/a.jpg")
    for rows, says_so in [(lines, described), (outlines, False)]:
        write("d/a.txt", rows)
        write("d/data.yaml", ["names: [car]", f"kpt_shape: [{points}, {2 + flags}]" * says_so])
        assert objects_of(read_dataset("d")) == {"a": boxes}


def test_cvat_and_dota_are_read(caplog):
    picture("d/images/a.jpg"), picture("d/images/b.jpg")
    shapes = [
        '<box label="car" xtl="8" ytl="4" xbr="24" ybr="20"/>',
        '<box label="bus" xtl="40" ytl="15" xbr="60" ybr="25" rotation="90.00"/>',
        '<polygon label="car" points="1.0,2.0;9.0,3.0;4.0,8.0"/>',
    ]
    images = ['<image name="a.jpg" width="80" height="40">', *shapes, '<points label="car" points="1,2"/></image>']
    write("d/annotations.xml", ["<annotations><version>1.1</version>", *images, '<image name="b.jpg"/></annotations>'])
    expected = {"a": [*CAR, ("bus", 45, 10, 55, 30), ("car", 1, 2, 9, 8)], "b": []}
    assert objects_of(read_dataset("d")) == expected and "1 points" in caplog.text
    Path("d/annotations.xml").unlink()
    lines = ["8 4 24 4 24 20 8 20 car 0", "50.0 10.0 55.0 20.0 50.0 30.0 45.0 20.0 bus 1", "1 2 9 2 9 8 1 8 car"]
    write("d/labelTxt/a.txt", ["imagesource:GoogleEarth", "gsd:0.146", *lines], messy=True)
    dataset = read_dataset("d")
    assert objects_of(dataset) == expected and dataset.samples[0].is_crowd.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("file", "line", "named"),
    [
        ("seq/gt/gt.txt", "1,1,912,484,97,109,0,7,1", "MOT tracks"),
        ("annotations/img1.txt", "1,0,593,43,174,190,0,0,0,0", "MOT tracks"),
        ("annotations.xml", '<annotations><version>1.1</version><track id="0"/></annotations>', "CVAT for video"),
        ("seq/img1/1.json", '{"version": "5.2", "shapes": []}', "LabelMe JSON"),
        ("seq/img1/1.xml", "<HRSC_Image></HRSC_Image>", "opens with <HRSC_Image>"),
        ("_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax", "a CSV table"),
    ],
)
def test_a_format_that_is_not_read_is_named(file, line, named):
    picture("d/seq/img1/1.jpg"), write(f"d/{file}", [line])
    with pytest.raises(InputError, match=named):
        read_dataset("d")


def test_a_coco_copy_with_odd_keys_gives_way_to_a_good_voc_copy(caplog):
    lay_out("voc", "val", LABELS, False)
    write("d/copy.json", [json.dumps({"images": [{"ID": 1, "name": "a.jpg"}], "annotations": []})])
    assert objects_of(read_dataset("d")) == LABELS and "copy.json is not COCO" in caplog.text
    shutil.rmtree("d/val/Annotations")
    with pytest.raises(InputError, match=r"copy\.json is not COCO"):
        read_dataset("d")


def test_a_yaml_file_with_other_line_ends_and_letter_case():
    lay_out("ultralytics", "val", LABELS, False)
    Path("d/mine.yaml").write_bytes(b"val: Images/VAL\rnames: [car, bus]\r")
    assert objects_of(read_dataset("d")) == LABELS
