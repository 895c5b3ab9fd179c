"""Adding the box decoding that an export leaves to its makers' code, here for NanoDet.

python examples/add_decoding.py nanodet-m.onnx decoded.onnx
aeroedge build-engine decoded.onnx --layout xyxy --class-names coco.names \\
    --channel-order bgr --scale 1 --mean 103.53,116.28,123.675 --std 57.375,57.12,58.395
"""

import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs

STRIDES = (8, 16, 32)


def with_decoding(model: onnx.ModelProto) -> onnx.ModelProto:
    """NanoDet returns each level's scores, and then each level's logits of four distributions of distances."""
    graph = gs.import_onnx(model)
    height, width = graph.inputs[0].shape[2:]
    all_scores, all_logits = graph.outputs[: len(STRIDES)], graph.outputs[len(STRIDES) :]

    def node(op: str, *inputs: object, **attrs: object) -> gs.Variable:
        return graph.layer(op=op, inputs=list(inputs), outputs=[op], attrs=attrs)[0]

    all_boxes = []
    for logits, stride in zip(all_logits, STRIDES, strict=True):
        bins = logits.shape[2] // 4
        shares = node("Softmax", node("Reshape", logits, [1, -1, 4, bins]), axis=3)
        distances = node("MatMul", shares, np.arange(bins, dtype=np.float32))  # (1, cells, 4), in strides
        y, x = np.indices((height // stride, width // stride), np.float32).reshape(2, -1) + 0.5
        outwards = np.array([-stride, -stride, stride, stride], np.float32)
        all_boxes.append(node("Add", node("Mul", distances, outwards), np.stack([x, y, x, y], axis=1) * stride))

    graph.outputs = [node("Concat", *all_boxes, axis=1), node("Concat", *all_scores, axis=1)]
    for output in graph.outputs:
        output.dtype, output.shape = np.float32, [None] * 3
    return gs.export_onnx(graph.cleanup().toposort())


if __name__ == "__main__":
    onnx.save(with_decoding(onnx.load(sys.argv[1])), sys.argv[2])
