"""Ultralytics tuned by hand, in its own environment.

tune_peer.py MODEL.onnx HEIGHT WIDTH IMAGES FOLDER fp32,int8 HEAD_NODE...

It writes FOLDER/PRECISION_openvino_model for each precision. A model of Ultralytics' gets its weights back
from the ONNX file and goes through its exporter. Any other goes through the same tools, with its head left in float.
"""

import ast
import json
import shutil
import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None  # or it reports to Intel

import cv2  # noqa: E402
import nncf  # noqa: E402
import numpy as np  # noqa: E402
import onnx  # noqa: E402
import openvino  # noqa: E402
import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402
from ultralytics.data.augment import LetterBox  # noqa: E402

model_path, height, width, images, folder, precisions, *head_nodes = sys.argv[1:]
size_hw = (int(height), int(width))
folder = Path(folder)
graph = onnx.load(model_path)
metadata = {entry.key: entry.value for entry in graph.metadata_props}
names = ast.literal_eval(metadata["names"])


def through_its_exporter(int8):
    model = YOLO(metadata["description"].split()[1].lower() + ".yaml")
    model.model.names = names
    weights = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in graph.graph.initializer}
    for name, layer in model.model.named_modules():  # the file's weights have their batch norms folded in
        if f"{name}.conv.bias" in weights and hasattr(layer, "bn"):
            layer.bn.reset_parameters()
            layer.bn.running_var -= layer.bn.eps
            weights[f"{name}.bn.bias"] = weights.pop(f"{name}.conv.bias")
    model.model.load_state_dict(weights, strict=False)  # the AP beside its time shows whether all were found
    data = folder / "data.yaml"
    data.write_text(json.dumps({"train": images, "val": images, "names": [*names.values()]}))
    settings = {"imgsz": size_hw, "nms": ast.literal_eval(metadata["args"])["nms"]}
    if int8:
        settings |= {"quantize": 8, "data": data}
    # A head with no NMS has its limit built in, and a large input may hold over 300 objects.
    if max(size_hw) > 1024:
        settings["max_det"] = 1000
    return model.export(format="openvino", **settings)


def through_the_same_tools(int8):
    def as_input(path):
        return LetterBox(size_hw)(image=cv2.imread(str(path))).transpose(2, 0, 1)[None, ::-1].astype(np.float32) / 255

    model = openvino.convert_model(model_path)
    if int8:
        frames = nncf.Dataset(sorted(Path(images).iterdir()), as_input)
        head = nncf.IgnoredScope(names=head_nodes, validate=False)
        model = nncf.quantize(model, frames, preset=nncf.QuantizationPreset.MIXED, ignored_scope=head)
    written = folder / "written"
    openvino.save_model(model, written / "model.xml", compress_to_fp16=False)
    described = {"task": "detect", "stride": 32, "batch": 1, "imgsz": size_hw, "names": names}
    (written / "metadata.yaml").write_text(json.dumps(described))
    return written


for precision in precisions.split(","):
    export = through_its_exporter if metadata.get("author") == "Ultralytics" else through_the_same_tools
    shutil.move(export(precision == "int8"), folder / f"{precision}_openvino_model")
