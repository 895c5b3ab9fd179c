"""Odd pictures, odd paths, full disks, and files that point elsewhere."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from aeroedge import Detector, EngineError, InputError, ModelError, build_engine, detect, evaluate, open_source
from aeroedge.compiler.importing import onnx_file
from aeroedge.core.files import sha256_of
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support.disks import room_for
from tests.support.pictures import scene


def test_every_kind_of_picture_gives_the_upright_8_bit_one():
    bgr = scene()
    grey, rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), Image.fromarray(bgr[..., ::-1])
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, save, expected in [
        ("grey.png", lambda name: cv2.imwrite(name, grey), np.dstack([grey] * 3)),
        ("deep.png", lambda name: cv2.imwrite(name, bgr * np.uint16(257)), bgr),
        ("deep.tif", lambda name: cv2.imwrite(name, bgr * np.uint16(257)), bgr),
        ("alpha.png", rgb.convert("RGBA").save, bgr),
        ("palette.png", rgb.quantize(dither=Image.Dither.NONE).save, bgr),
        ("print.jpg", lambda name: rgb.convert("CMYK").save(name, quality=98), bgr),
        ("side.jpg", lambda name: rgb.rotate(90, expand=True).save(name, exif=exif, quality=98, subsampling=0), bgr),
        ("dot.bmp", lambda name: cv2.imwrite(name, bgr[:1, :1]), bgr[:1, :1]),
    ]:
        save(name)
        (frame,) = open_source(name)
        assert frame.planes[0].shape == expected.shape and np.abs(frame.planes[0] - expected.astype(int)).mean() < 3, (
            name
        )


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 5000), (5000, 2)])
def test_a_sliver_of_a_picture_goes_through_everything(cpu_engine, size_hw):
    cv2.imwrite("a.png", np.full((*size_hw, 3), 200, np.uint8))
    summary = detect(cpu_engine, "a.png", tile=True, track=True, jsonl="a.jsonl", video="a.mp4", images="drawn")
    assert summary.frames == 1 and cv2.imread("drawn/a.png").shape[:2] == size_hw


@pytest.mark.parametrize("size_wh", [(14000, 14000), (40000, 10), (2**31 - 1, 2**31 - 1)])
def test_a_picture_past_the_limit_is_refused_by_its_header_and_the_others_are_kept(cpu_engine, frames_folder, size_wh):
    data = (shutil.copytree(frames_folder, Path("frames")) / "frame1.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size_wh) + data[24:29]
    Path("frames/frame1.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match=r"frame1\.png has over 178,000,000 pixels, or 32,768 a side"):
        detect(cpu_engine, "frames", jsonl="out.jsonl")
    assert len(Path("out.jsonl").read_text().splitlines()) == 11


def test_spaces_and_other_scripts_in_every_path(onnx_file, val):
    (folder := Path("vol 3 – 飞行: 100% [é]")).mkdir()  # noqa: RUF001
    model, data = shutil.copy(onnx_file, folder / "modèle 1.onnx"), shutil.copytree(val, folder / "données")
    engine = build_engine(model, folder / "moteur é", precision="int8", calibration=data).path
    write_video(folder / "a: 片 %d.mp4", [scene()])
    detect(engine, folder / "a: 片 %d.mp4", video=folder / "b: 片.mp4", jsonl=folder / "é.jsonl", images=folder / "图")
    assert json.loads((folder / "é.jsonl").read_text())["source"] == str(folder / "a: 片 %d.mp4")
    assert len(open_source(folder / "b: 片.mp4")) == len(open_source(folder / "图")) == 1
    assert evaluate(engine, data).map50 > 0.5


def test_a_full_disk_is_named_and_leaves_what_was_there(cpu_engine, onnx_file, frames_folder):
    shutil.copytree(cpu_engine, "engine")
    detect("engine", frames_folder / "frame1.png", jsonl="out.jsonl", video="out.mp4")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    for job in (
        lambda: build_engine(onnx_file, "engine"),
        lambda: detect("engine", frames_folder, jsonl="out.jsonl"),
        lambda: detect("engine", frames_folder, video="out.mp4"),
    ):
        with pytest.raises(InputError, match=r"Cannot write .*(engine|out\.\w+): File too large"), room_for(3000):
            job()
    after = [path for path in Path().rglob("*") if ".partial." not in path.name]
    assert {path: path.is_file() and path.read_bytes() for path in after} == before


def with_weights_in(model_path, place):
    model = onnx.load(model_path)
    tensor = max(model.graph.initializer, key=lambda one: len(one.raw_data))
    Path("secret").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, place)
    tensor.ClearField("raw_data")
    return model.SerializeToString()


def test_a_model_reads_weights_from_its_own_folder_alone(onnx_file):
    Path("m").mkdir()
    Path("m/link").symlink_to("../secret")
    for place in ("../secret", str(Path("secret").resolve()), "link"):
        Path("m/a.onnx").write_bytes(with_weights_in(onnx_file, place))
        with pytest.raises(ModelError, match="outside its folder"):
            build_engine("m/a.onnx")
    Path("m/a.onnx").write_bytes(with_weights_in(onnx_file, "weights"))
    Path("secret").rename("m/weights")
    assert len(Detector(build_engine("m/a.onnx").path)(scene()))


def test_an_engine_folder_reaches_nothing_outside_it(cpu_engine):
    folder = shutil.copytree(cpu_engine, Path("engine"))
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "model.onnx").write_bytes(with_weights_in(folder / "model.onnx", "secret"))
    manifest["name"] = "../../elsewhere"
    manifest["sha256"] |= {"model.onnx": sha256_of(folder / "model.onnx"), "../secret": sha256_of(Path("secret"))}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(EngineError, match="takes weights from secret"):
        Detector(folder)
    assert build_engine(folder).path == folder and sorted(map(str, Path().iterdir())) == ["engine", "secret"]


def test_a_model_past_the_limit_is_refused_unread():
    with Path("big.onnx").open("wb") as file:
        file.truncate(onnx_file.MAX_MODEL_BYTES + 10**6)
    with pytest.raises(ModelError, match="holds 1,001 MB, and the limit is 1,000"):
        build_engine("big.onnx")
