"""The table, the messages and the drawing."""

import csv
import json
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detections, annotate
from aeroedge.video.outputs import sender
from aeroedge.video.outputs.sender import Sender, UdpLink
from aeroedge.video.outputs.table import CsvWriter
from tests.support.datasets import random_boxes
from tests.support.results import photo_result


def test_text_stays_text_in_the_table():
    names = ["=SUM(A1)", "+1", " @x", 'a,"b"\nç']
    with closing(CsvWriter(Path("t.csv"))) as writer:
        writer.write(result := photo_result(names, 4, source="-photo.jpg"))
        writer.sync(), writer.finish()
    with Path("t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class_name"] for row in rows] == ["'=SUM(A1)", "'+1", "' @x", names[3]]
    assert rows[0]["source"] == "'-photo.jpg" and float(rows[0]["latitude"]) == round(result.objects[0].latitude, 7)


class Link:
    max_messages_per_s, is_up = 2, True

    def __init__(self):
        self.sent = []

    def send(self, one):
        self.sent += [one.id] * self.is_up
        return self.is_up


def test_objects_go_most_confident_first_within_the_rate_and_outlast_an_outage(monkeypatch):
    now_s, link, result = [0.0], Link(), photo_result(["car"], 6, placed=False)
    monkeypatch.setattr(sender.time, "monotonic", lambda: now_s[0])
    writer = Sender(link)
    for now_s[0], link.is_up, sent in [(0, True, 2), (0.4, True, 2), (0.5, True, 3), (9, False, 3), (99, True, 5)]:
        writer.write(result)
        assert link.sent == list(range(1, sent + 1)) and writer.unsent == 6 - sent
    result.objects[0].latitude, now_s[0] = 47.0, 199
    writer.write(result)
    assert link.sent[5:] == [1, 6]


def test_each_datagram_is_one_objects_json():
    with socket.socket(type=socket.SOCK_DGRAM) as ground:
        ground.bind(("127.0.0.1", 0)), ground.settimeout(5)
        with closing(UdpLink(f"udp://127.0.0.1:{ground.getsockname()[1]}", 50)) as link:
            Sender(link).write(result := photo_result(["car", "bus"], 2))
        heard = [json.loads(ground.recv(2000)) for _ in range(2)]
    assert [(one["id"], one["class_name"]) for one in heard] == [(1, "car"), (2, "bus")]
    assert heard[1]["longitude"] == pytest.approx(result.objects[1].longitude, abs=1e-7)


@pytest.mark.parametrize("size_hw", [(540, 960), (2160, 3840)])
def test_drawing_marks_every_small_object_and_covers_none(size_hw):
    rng, image = np.random.default_rng(0), np.full((*size_hw, 3), 7, np.uint8)
    small = np.vstack([random_boxes(rng, 300, size_hw, (3, 25)), [(100, 100, 106, 114), (0, 0, 5, 5)]])
    xyxy = np.vstack([small, random_boxes(rng, 30, size_hw, (100, 400))])
    found = Detections(xyxy, rng.random(len(xyxy)), rng.integers(0, 2, len(xyxy)))
    picture, margin = annotate(image, found, ["pedestrian", "car"], {0: 170, 1: 162}), size_hw[0] // 60
    for x1, y1, x2, y2 in small.astype(int):
        assert (picture[y1:y2, x1:x2] == 7).all()
        assert (picture[max(0, y1 - margin) : y2 + margin, max(0, x1 - margin) : x2 + margin] != 7).any()
