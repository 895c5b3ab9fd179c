"""--size full and --tile: the size that is chosen, and engines that are measured as they will be used."""

import itertools
from math import prod

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from aeroedge import Detector, InputError, ModelError, ModelOptions, build_engine, evaluate, export, read_dataset
from aeroedge.compiler import full_size, graphs
from aeroedge.compiler.importing.source import load_source
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.rewrites.attention_windows import with_attention_windows
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.core.progress import silent
from aeroedge.data.dataset import Dataset
from aeroedge.runtime.backends.onnxruntime import open_session
from aeroedge.runtime.tiles import Tiling
from aeroedge.video.sources.opening import open_files
from tests.support import datasets, models
from tests.support.pictures import assert_close, scene

FULL = ModelOptions(full_size=True)


def test_the_fewest_tiles_that_cover_the_frame_are_chosen(onnx_file):
    source = load_source(onnx_file, None, None, silent)
    assert full_size.at_full_size(source, (1080, 1920), 64).size_hw == (1088, 1920)
    assert full_size.at_full_size(source, (2160, 3840), 64).size_hw == (1120, 1952)
    for *frame_hw, overlap_px in np.random.default_rng(0).integers((100, 100, 32), (9000, 9000, 257), (12, 3)).tolist():
        tile_hw = full_size.at_full_size(source, tuple(frame_hw), overlap_px).size_hw
        passes = len(Tiling(tile_hw, overlap_px).regions(tuple(frame_hw)))
        assert prod(tile_hw) <= full_size.MAX_INPUT_PIXELS and passes * prod(tile_hw) < 1.7 * prod(frame_hw)


def test_attention_that_would_outgrow_the_rest_makes_the_tiles_smaller(shared, monkeypatch):
    source = load_source(shared / "models/yolo26n-coco.onnx", None, None, silent)
    assert full_size.at_full_size(source, (1080, 1920), 64).size_hw == (1088, 1920)
    monkeypatch.setattr(full_size, "_MAX_ATTENTION_SHARE", 0.08)
    assert full_size.at_full_size(source, (1080, 1920), 64).size_hw == (1088, 992)


def with_attention(size_hw, position_embedding=False):
    """Each cell's output is what it attends to, so a window's result is that of the window by itself."""
    net, (height, width) = models.Net(0), size_hw
    images = gs.Variable("images", np.float32, (1, 3, height, width))
    query, key, value = net.Split(net.Reshape(net.conv(images, 3, 12), [1, 2, 6, -1]), [2, 2, 2], axis=2, outputs=3)
    scores = net.Mul(net.MatMul(net.Transpose(query, perm=[0, 1, 3, 2]), key), 0.7)
    scores = net.Add(scores, np.eye(height * width, dtype=np.float32)) if position_embedding else scores
    attended = net.MatMul(value, net.Transpose(net.Softmax(scores, axis=-1), perm=[0, 1, 3, 2]))
    output = net.Add(*(net.Reshape(x, [1, 4, height, width]) for x in (attended, value)))
    output.dtype = np.float32
    net.graph.inputs, net.graph.outputs = [images], [output]
    return graphs.to_model(net.graph), Contract(InputSpec(size_hw), Head(("car",), prod(size_hw), (1,), False))


def test_each_window_attends_to_itself_alone():
    def run(model, images):
        return open_session(model.SerializeToString(), "CPUExecutionProvider").run(None, {"images": images})[0]

    images = np.random.default_rng(0).normal(size=(1, 3, 10, 14)).astype(np.float32)
    model, contract = with_attention_windows(*with_attention((10, 14)), window_hw=(5, 5))
    assert contract.attention_window_hw == (5, 5)
    found, alone = run(model, images), with_attention((5, 5))[0]
    for top, (left, first_own) in itertools.product((0, 5), [(0, 0), (4, 1), (9, 0)]):  # the first two overlap
        window = np.s_[..., top : top + 5, left : left + 5]
        np.testing.assert_allclose(
            found[window][..., first_own:], run(alone, images[window])[..., first_own:], atol=1e-5
        )
    other = with_attention((10, 14), position_embedding=True)
    assert with_attention_windows(*other, window_hw=(5, 5)) == other


@pytest.mark.slow
def test_a_real_models_windows_survive_a_rebuild_a_batch_and_torch(shared):
    image = read_dataset(shared / "visdrone", "val").samples[0].read()[200:392, :1056]
    options = ModelOptions(full_size=True, frame_hw=image.shape[:2])
    folder = build_engine(shared / "models/yolo26n-coco.onnx", options=options, backend="onnxruntime").path
    expected = Detector(folder, confidence=0.05)(image)
    manifest = build_engine(folder, batch=2, precision="fp16").manifest
    assert [one.contract.attention_window_hw for one in manifest.preparations] == [(640, 640)]
    assert manifest.contract.attention_window_hw == (640, 640)
    assert_close(Detector(folder, confidence=0.05, backend="torch")(image), expected)


def test_the_overlap_follows_the_labelled_objects():
    def overlap_px(sides):
        return full_size.overlap_for(Dataset("YOLO", ("car",), [datasets.sample([[0, 0, side, 5] for side in sides])]))

    assert [overlap_px(sides) for sides in ([100] * 19 + [900], [8], [900], [])] == [100, 32, 256, 64]


def test_a_full_size_folder_tiles_by_itself_until_it_is_given_another_size(onnx_file, val, monkeypatch):
    monkeypatch.setattr(full_size, "MAX_INPUT_PIXELS", 192 * 192)
    folder = build_engine(onnx_file, options=FULL, val=val, precision="fp16", head="dense")
    assert folder.manifest.contract.input.size_hw == (192, 192) and folder.manifest.gate.frames.endswith("in tiles")
    assert evaluate(folder.path, val).map50_95 == pytest.approx(folder.manifest.preparations[0].float_map50_95, rel=0.1)
    with Detector(build_engine(folder.path).path) as detector:
        assert detector.tile and len(detector.tiling.regions((180, 320))) == 3 and len(detector(scene()))
    assert not Detector(folder.path, tile=False).tile
    assert "not measured on whole frames" in build_engine(folder.path, "whole", tile=False).manifest.warnings[0]

    one_pass = build_engine(folder.path, options=ModelOptions(frame_hw=(100, 200))).manifest
    assert one_pass.contract.input.size_hw == (128, 224) and not one_pass.request.tile
    build_engine(folder.path, options=ModelOptions(frame_hw=(180, 320)))
    shrunk = build_engine(folder.path, options=ModelOptions(long_side=128)).manifest
    assert (shrunk.request.tile, shrunk.request.overlap_px) == (False, None)


def test_an_engine_for_tiles_is_gated_and_scored_on_what_its_tiles_find(onnx_file, cpu_engine, tmp_path):
    tiled = build_engine(onnx_file, "tiled", tile=True).path
    (tmp_path / "val").mkdir()
    val = datasets.write_own_detections(tmp_path / "val", tiled)
    assert len(read_dataset(val).samples[0].xyxy) > 3 * len(Detector(cpu_engine)(scene(50)))
    manifest = build_engine(tiled, val=val, head="dense", backend="onnxruntime").manifest
    assert manifest.contract.input.size_hw == models.SIZE_HW and manifest.preparations[0].float_map50_95 > 0.8
    assert (
        evaluate(tiled, val).map50 == evaluate(cpu_engine, val, tile=True).map50 > 0.8 > evaluate(cpu_engine, val).map50
    )


def test_calibration_for_tiles_sees_the_frames_own_pixels(frames_folder):
    frames, spec = open_files(frames_folder), InputSpec(models.SIZE_HW)
    whole, tiled = (CalibrationData(frames, frames_folder, spec, 40, x) for x in (None, Tiling(models.SIZE_HW, 16)))
    assert whole.sha256 != tiled.sha256 and sum(1 for _ in tiled.inputs()) > 2 * whole.count
    assert {image.shape[:2] for image in tiled.held_out()} == {models.SIZE_HW} != {whole.held_out()[0].shape[:2]}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"options": FULL}, "needs the camera's size"),
        ({"options": FULL, "fps": 30}, "do not shrink it"),
        ({"tile": True, "sizes": [128]}, "do not shrink it"),
        ({"options": FULL, "tile": True}, "Leave `tile` out"),
        ({"options": ModelOptions(full_size=True, long_side=64)}, "Give one of the three"),
        ({"options": ModelOptions(full_size=True, frame_hw=(40000, 9))}, "from 1 to 32768"),
        ({"options": ModelOptions(full_size=True, frame_hw=(0, 9))}, "under one pixel|from 1 to"),
    ],
)
def test_what_contradicts_full_size_is_refused(onnx_file, asked, message):
    with pytest.raises(InputError, match=message):
        build_engine(onnx_file, **asked)


def test_a_model_of_fixed_size_is_sent_to_tile_and_other_commands_to_an_exact_size(onnx_file):
    fixed = ModelOptions(full_size=True, frame_hw=(1080, 1920), layout="xywh")
    with pytest.raises(ModelError, match="use tile=True"):
        build_engine(models.save("custom.onnx", "custom"), options=fixed)
    with pytest.raises(InputError, match="only for building an engine"):
        export(onnx_file, "out.onnx", options=FULL)
