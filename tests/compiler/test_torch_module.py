"""PyTorch modules, through the real exporter."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from aeroedge import Detector, ModelError, ModelOptions, build_engine, export
from aeroedge.compiler.importing.torch_module import load_module
from aeroedge.core.contract import grid_cells
from aeroedge.runtime.backends.onnxruntime import open_session
from tests.support.pictures import scene

SIZE_HW = (64, 96)
OPTIONS = ModelOptions(size_hw=SIZE_HW)


class Raw(nn.Module):
    class_names, strides, needs_nms = ("car", "bus"), (8,), False

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.SiLU())
        self.classes, self.boxes = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 4, 1)

    def forward(self, images):
        features = self.body(images)
        return {"logits": self.classes(features).flatten(2), "distances": self.boxes(features).flatten(2).exp()}


def corners_and_scores(raw):
    centres = torch.from_numpy(grid_cells(SIZE_HW, (8,))[:2])
    near, far = raw["distances"].chunk(2, 1)
    return torch.cat([centres - near, centres + far], 1) * 8, raw["logits"].sigmoid()


class YoloStyle(Raw):
    """Decodes its own boxes, and also returns the maps that training needs."""

    def forward(self, images):
        raw = super().forward(images)
        return torch.cat(corners_and_scores(raw), 1), raw


class Selecting(Raw):
    def forward(self, images):
        boxes, scores = corners_and_scores(super().forward(images))
        best, index = scores[0].flatten().topk(20)
        return torch.cat([boxes[0].T[index % 96], best[:, None], (index // 96)[:, None].float()], 1)[None]


class BoxesAndScores(Raw):
    """Its grid is offset from YOLO's, so only its stated layout can say what its boxes are."""

    def forward(self, images):
        boxes, scores = corners_and_scores(super().forward(images))
        return (boxes * 0.9).transpose(1, 2), scores.transpose(1, 2)


class Drifting(Raw):
    calls = 0

    def forward(self, images):
        Drifting.calls += 1
        return super().forward(images + Drifting.calls)


class Branching(Raw):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


def classifier():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def factory(name):
    return f"{__name__}:{name}"


@pytest.fixture
def reference():
    torch.manual_seed(0)
    module = Raw().eval()
    module.body[1].running_mean.normal_()
    save_file(module.state_dict(), "weights.safetensors")
    return module


@pytest.mark.parametrize("name", ["Raw", "YoloStyle", "Selecting", "BoxesAndScores"])
def test_export_gives_pytorchs_boxes_in_yolos_layout(reference, name):
    options = ModelOptions(size_hw=SIZE_HW, layout="xyxy" if name == "BoxesAndScores" else None)
    contract = export(factory(name), "out.onnx", weights="weights.safetensors", options=options)
    assert (contract.head.class_names, contract.head.needs_nms) == (("car", "bus"), False)
    images = torch.rand(1, 3, *SIZE_HW)
    with torch.no_grad():
        boxes, scores = corners_and_scores(reference(images))
    low, high = (boxes * (0.9 if name == "BoxesAndScores" else 1)).chunk(2, 1)
    (found,) = open_session(Path("out.onnx").read_bytes()).run(["output0"], {"images": images.numpy()})
    np.testing.assert_allclose(found, torch.cat([(low + high) / 2, high - low, scores], 1), atol=1e-3)
    assert b"test_torch_module.py" not in Path("out.onnx").read_bytes()


def test_an_engine_applies_the_stated_preprocessing(reference):
    torch.save({"state_dict": reference.state_dict()}, "weights.pt")
    options = ModelOptions(size_hw=SIZE_HW, channel_order="bgr", scale=1.0, mean=(90, 100, 110), std=(50, 60, 70))
    folder = build_engine(factory("Raw"), weights="weights.pt", options=options)
    image = scene(size_hw=SIZE_HW)
    with torch.no_grad():
        normalised = (torch.from_numpy(image) - torch.tensor([90, 100, 110])) / torch.tensor([50, 60, 70])
        scores = reference(normalised.permute(2, 0, 1)[None])["logits"].sigmoid().flatten()
    found = Detector(folder.path, confidence=0)(image)
    np.testing.assert_allclose(found.confidence, scores.sort(descending=True).values, atol=1e-5)
    assert (
        build_engine(factory("Raw"), weights="weights.pt", options=options).manifest.model_sha256
        == folder.manifest.model_sha256
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (factory("Drifting"), "differs from PyTorch"),
        (factory("Branching"), "cannot export"),
        (factory("classifier"), "not a detector"),
        (factory("missing"), "AttributeError"),
        ("no_such_module:build", "No module named"),
        ("os:getcwd", "returned a str"),
    ],
)
def test_a_module_that_cannot_be_exported_says_why(model, message):
    with pytest.raises(ModelError, match=message):
        export(model, "out.onnx", options=OPTIONS)
    assert not list(Path().iterdir())


def test_two_files_of_one_name_are_two_models():
    for folder in ("first", "second"):
        Path(folder).mkdir()
        Path(folder, "model.py").write_text(f"import torch\nclass Net(torch.nn.Module):\n    origin = {folder!r}\n")
        assert load_module(f"{folder}/model.py", "Net", None).origin == folder


class _Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_weights_are_never_unpickled_and_must_fit():
    torch.save({"model": _Trap()}, "trap.pt")
    with pytest.raises(ModelError, match="holds Python objects"):
        export(factory("Raw"), "out.onnx", weights="trap.pt")
    assert not Path("unpickled").exists()
    torch.save(classifier().state_dict(), "other.pt")
    with pytest.raises(ModelError, match=r"does not fit the module.*Missing key"):
        export(factory("Raw"), "out.onnx", weights="other.pt")
