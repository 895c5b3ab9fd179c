"""Our own architectures and checkpoints, through the compiler."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from aeroedge import InputError, ModelError, ModelOptions, build_engine, read_dataset
from aeroedge.compiler.graphs import probe_inputs
from aeroedge.compiler.importing.source import load_source, name_of
from aeroedge.compiler.rewrites.raw_head import with_raw_head
from aeroedge.compiler.rewrites.sparse_head import cells_to_keep
from aeroedge.core.progress import silent
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.scores import score
from aeroedge.models.catalog import CATALOG, STARTER_FILE
from aeroedge.models.checkpoint import Checkpoint, read_tensors
from aeroedge.models.detector import host_network
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.workflows.scored_model import open_for_scoring
from tests.support.rewrites import assert_sparse_is_dense


@pytest.mark.parametrize("name", CATALOG)
@pytest.mark.slow
def test_each_architecture_builds_in_fp16_and_int8_with_tensorrt_rtx(name, frames_folder):
    pytest.importorskip("tensorrt_rtx")
    half = build_engine(name, backend="tensorrt", precision="fp16", options=ModelOptions(size_hw=(96, 160)))
    int8 = build_engine(
        half.path, "int8", backend="tensorrt", precision="int8", calibration=frames_folder, max_frames=2
    )
    for folder in (half, int8):
        assert (folder.path / "model.engine").read_bytes().startswith(b"vtrt")
        assert not folder.manifest.fp32_for_range
    assert int8.manifest.int8_share > 1 / 3
    head = int8.manifest.contract.head
    assert (head.strides, head.needs_nms) == ((4, 8, 16), name == "aerolight")


@pytest.fixture(scope="module")
def starter():
    return load_source("starter", None, ModelOptions(size_hw=(256, 256)), silent)


def test_reshaping_area_attention_gives_what_pytorch_does_at_that_size(starter):
    reshaped = starter.at_size((160, 320))
    images = next(probe_inputs(reshaped.contract.input))
    expected = host_network(Checkpoint.load(STARTER_FILE), torch.device("cpu"))(images)
    torch.testing.assert_close(cpu_network(reshaped.model.SerializeToString())(images), expected, atol=2e-3, rtol=0)


def test_the_starters_two_layer_box_branch_is_the_same_sparse_at_the_borders_too(starter):
    assert cells_to_keep(*with_raw_head(starter.model, starter.contract), (0, 0, 0)) == (256, 1024, 256)
    assert_sparse_is_dense(starter, (3000, 1000, 255))


def test_the_starter_is_small_and_saves_back_to_the_same_tensors():
    assert STARTER_FILE.stat().st_size < 5e6
    Checkpoint.load(STARTER_FILE).save(Path("copy.safetensors"))
    torch.testing.assert_close(read_tensors(Path("copy.safetensors"))[0], read_tensors(STARTER_FILE)[0], rtol=0, atol=0)


def test_the_thermal_starter_is_found_by_name_and_finds_people_and_cars_in_real_pictures(shared):
    dataset = read_dataset(shared / "hit-uav")
    with open_for_scoring("starter-thermal", None, "cpu", None, None) as subject:
        scores = score([match(one, subject.detect(one.read())) for one in dataset.samples[::30]], dataset.class_names)
    ap50 = {one.name: one.ap50 for one in scores.by_class}
    assert ap50["person"] > 0.7 and ap50["car"] > 0.7


def test_a_runs_checkpoint_is_named_after_its_run():
    assert [name_of(path) for path in ("runs/farm/best.safetensors", "a/field.safetensors")] == ["farm", "field"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "Give a whole"),
        (lambda data: data.replace(b'format_version\\":1', b'format_version\\":3'), "version 3.*Upgrade"),
        (lambda data: data.replace(b"neck.shrink.0.conv", b"neck.shrink.9.conv"), "are not aerolight's"),
        (lambda _: safetensors.torch.save({"x": torch.ones(1)}), "architecture is needed.*`weights`"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused(change, message):
    Path("model.safetensors").write_bytes(change(STARTER_FILE.read_bytes()))
    with pytest.raises(ModelError, match=message):
        build_engine("model.safetensors")


def test_a_size_that_the_pyramid_cannot_take_is_refused_with_one_that_it_can():
    with pytest.raises(InputError, match=r"size_hw=\(1088, 1920\)"):
        build_engine("starter", options=ModelOptions(size_hw=(1080, 1920)))
