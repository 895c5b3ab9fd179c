"""Small datasets in each label format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from aeroedge.data.formats.visdrone import CLASS_NAMES

WIDTH, HEIGHT = 80, 40
LABELS = {
    "a": [("car", 8, 4, 24, 20), ("bus", 40, 10, 80, 40)],
    "b": [("bus", 0, 0, 10, 5)],
    "unlabelled": [],
}
FLAT = ("car", 5, 5, 5, 9)


def picture(path, size=(WIDTH, HEIGHT), orientation=1, pixels=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    (Image.new("RGB", size) if pixels is None else Image.fromarray(pixels)).save(path, exif=exif)


def write(path, lines, messy=False):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(("\ufeff" + "\r\n\r\n".join(lines) + "\r\n \r\n" if messy else "\n".join(lines)).encode())


def visdrone_lines(objects, end=""):
    return [f"{x},{y},{r - x},{b - y},1,{CLASS_NAMES.index(name) + 1},0,0{end}" for name, x, y, r, b in objects]


def yolo_lines(objects, gap=" ", size=(WIDTH, HEIGHT)):
    rows = [(name, np.array([(x + r) / 2, (y + b) / 2, r - x, b - y]) / (size * 2)) for name, x, y, r, b in objects]
    return [gap.join(map(str, [("car", "bus").index(name), *box])) for name, box in rows]


def voc_lines(objects, size=(WIDTH, HEIGHT)):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    return [
        '<?xml version="1.0"?>',
        "<annotation><filename>old.png</filename><path>C:\\Users\\x\\old.png</path>",
        "<size><width>{}</width><height>{}</height></size>".format(*size),
        *(f"<object><name> {name} </name>{corners.format(*box)}</object>" for name, *box in objects),
        "</annotation>",
    ]


def coco_lines(labels, name="{}.jpg", size=(WIDTH, HEIGHT)):
    ids = {"car": 3, "bus": 17}
    images = [{"id": stem, "file_name": name.format(stem), "width": size[0], "height": size[1]} for stem in labels]
    annotations = [
        {"image_id": stem, "category_id": ids[name], "bbox": [x, y, r - x, b - y], "segmentation": []}
        for stem, objects in labels.items()
        for name, x, y, r, b in objects
    ]
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories}, indent=1).splitlines()


def lay_out(layout, split, labels, messy):
    """Under d/. Both splits use the same file names."""
    images, files = {
        "visdrone": ("VisDrone2019-DET-{0}/images", "VisDrone2019-DET-{0}/annotations"),
        "ultralytics": ("images/{0}", "labels/{0}"),
        "roboflow-yolo": ("{1}/images", "{1}/labels"),
        "yolo-lists": ("{0}/images", "{0}/labels"),
        "labelimg-yolo": ("{0}", "{0}"),
        "labelimg-voc": ("{1}", "{1}"),
        "voc": ("{0}/JPEGImages", "{0}/Annotations"),
        "coco": ("{0}2017", "annotations"),
        "roboflow-coco": ("{1}", "{1}"),
    }[layout]
    images, files = (Path("d", part.format(split, split.replace("val", "valid"))) for part in (images, files))
    labels = {stem: [*objects, FLAT] if messy and objects else objects for stem, objects in labels.items()}
    for stem, objects in labels.items():
        picture(images / f"{stem}.{'JPG' if messy else 'jpg'}")
        write(images / f"._{stem}.jpg", ["a resource fork"])
        if not objects or "coco" in layout:
            continue
        if "voc" in layout:
            write(files / f"{stem}.{'XML' if messy else 'xml'}", voc_lines(objects), messy)
        elif layout == "visdrone":
            write(files / f"{stem}.txt", visdrone_lines(objects, "," * messy), messy)
        else:
            write(files / f"{stem}.{'TXT' if messy else 'txt'}", yolo_lines(objects, " \t" if messy else " "), messy)
    if layout == "coco":
        write(files / f"instances_{split}2017.json", coco_lines(labels), messy)
        write(files / f"captions_{split}2017.json", ['{"images": [], "annotations": []}'])
    elif layout == "roboflow-coco":
        write(files / "_annotations.coco.json", coco_lines(labels, "D:\\shots\\{}.jpg"), messy)
    elif layout == "labelimg-yolo":
        write(files / "classes.txt", ["car", "bus"], messy)
    elif layout == "ultralytics":
        described = [
            "path: /home/x/gone",
            "train: images/train",
            "val: images/val",
            "test:",
            "names:",
            "  0: car",
            "  1: bus",
        ]
        write("d/mine.yaml", described, messy)
    elif layout == "roboflow-yolo":
        write("d/data.yaml", ["train: ../train/images", "val: ../valid/images", "names: ['car', 'bus']"], messy)
    elif layout == "yolo-lists":
        write(f"d/{split}.txt", [f"C:\\data\\{split}\\images\\{path.name}" for path in images.glob("[!.]*")], messy)
        write("d/data.yaml", ["train: [train.txt]", "val: val.txt", "names: [car, bus]"], messy)


def objects_of(dataset):
    return {
        one.path.stem: [
            (dataset.class_names[class_id], *np.round(box, 2).tolist())
            for class_id, box in zip(one.class_id, one.xyxy, strict=True)
        ]
        for one in dataset.samples
    }
