"""Small random detectors in the shapes that exporters really produce, written straight in ONNX."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

SIZE_HW, STRIDES, CLASS_NAMES = (96, 128), (8, 16), ("car", "van", "bus")


class Net:
    def __init__(self, seed):
        self.graph, self.rng = gs.Graph(opset=17, ir_version=8), np.random.default_rng(seed)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attrs):
            inputs = [np.array(x, np.float32) if isinstance(x, float) else x for x in inputs]
            made = self.graph.layer(op=op, inputs=inputs, outputs=[op] * outputs, attrs=attrs)
            return made[0] if outputs == 1 else made

        return add

    def conv(self, x, inputs, outputs, kernel=1, stride=1, gain=1.6, bias=0.0):
        weights = self.rng.normal(0, gain / (inputs * kernel**2) ** 0.5, (outputs, inputs, kernel, kernel))
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
        biases = np.full(outputs, bias, np.float32)
        return self.Conv(x, weights.astype(np.float32), biases, strides=[stride] * 2, pads=[kernel // 2] * 4)

    def block(self, x, inputs, outputs, stride=1, gain=1.6):
        x = self.conv(x, inputs, outputs, 3, stride, gain)
        return self.Mul(x, self.Sigmoid(x))

    def branch(self, levels, channels, **last):
        """(1, channels, cells)"""
        maps = [self.conv(self.block(level, 16, 16), 16, channels, **last) for level in levels]
        return self.Concat(*(self.Reshape(x, [1, channels, -1]) for x in maps), axis=2)


def feature_maps(net, images, boost):
    x = net.block(net.block(images, 3, 8, 2, gain=6), 8, 16, 2)
    if boost != 1:  # one layer's values are huge, and the next scales them back
        x = net.conv(net.Relu(net.conv(x, 16, 16, gain=boost)), 16, 16, gain=2 / boost)
    fine = net.block(x, 16, 16, 2)
    coarse = net.block(net.Add(fine, net.block(fine, 16, 16)), 16, 16, 2)
    upsampled = net.Resize(
        coarse,
        gs.Variable.empty(),
        [1.0, 1.0, 2.0, 2.0],
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    return [net.block(net.Concat(fine, upsampled, axis=1), 32, 16), coarse]


def cell_centres(net, levels, dynamic):
    """(1, 2, cells) centres and (1, cells) strides, computed from the maps' shapes as a dynamic export does."""
    centres, strides = [], []
    for level, stride in zip(levels, STRIDES, strict=True):
        size = net.Shape(level, start=2) if dynamic else [side // stride for side in SIZE_HW]
        ones = net.Expand(1.0, size)
        xy = [net.Reshape(net.Sub(net.CumSum(ones, np.array(axis)), 0.5), [1, 1, -1]) for axis in (1, 0)]
        centres.append(net.Concat(*xy, axis=1))
        strides.append(net.Reshape(net.Mul(ones, float(stride)), [1, -1]))
    return net.Concat(*centres, axis=2), net.Concat(*strides, axis=1)


def _top_k(net, xyxy, scores):
    """YOLO26's tail: the 30 best (cell, class) pairs as (1, 30, 6)."""
    best, index = net.TopK(net.Reshape(net.Transpose(scores, perm=[0, 2, 1]), [1, -1]), [30], outputs=2)
    boxes = net.Gather(net.Transpose(xyxy, perm=[0, 2, 1]), net.Reshape(net.Div(index, [3]), [-1]), axis=1)
    class_id = net.Cast(net.Mod(index, [3]), to=onnx.TensorProto.FLOAT)
    return net.Concat(boxes, net.Unsqueeze(best, [2]), net.Unsqueeze(class_id, [2]), axis=2)


def yolo_onnx(head="dfl", *, dynamic=False, names=True, boost=1, seed=0, score_bias=-1.7):
    """`head` is dfl (YOLOv8, 11), top_k (YOLO26), nms, plugin, custom, objectness, pose, obb or segment."""
    net = Net(seed)
    images = gs.Variable("input", np.float32, ("batch", 3, "height", "width") if dynamic else (1, 3, *SIZE_HW))
    levels = feature_maps(net, images, boost)
    centres, strides = cell_centres(net, levels, dynamic)
    if head == "top_k":
        distances = net.branch(levels, 4, gain=0.5, bias=1.5)
    else:
        bins = net.Softmax(net.Transpose(net.Reshape(net.branch(levels, 16), [1, 4, 4, -1]), perm=[0, 2, 1, 3]), axis=1)
        distances = net.Reshape(net.Conv(bins, np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)), [1, 4, -1])
    near, far = net.Split(distances, [2, 2], axis=1, outputs=2)
    scores = net.Sigmoid(net.branch(levels, 3, gain=4, bias=score_bias))
    if head in ("custom", "objectness"):
        xywh = net.Mul(net.Concat(net.Add(net.Tanh(near), centres), net.Exp(far), axis=1), strides)
    else:
        low, high = net.Sub(centres, near), net.Add(centres, far)
        xyxy = net.Mul(net.Concat(low, high, axis=1), strides)
        xywh = net.Mul(net.Concat(net.Div(net.Add(low, high), 2.0), net.Sub(high, low), axis=1), strides)

    def rows(*parts):
        return net.Concat(*parts, axis=1)

    def plugin():
        boxes, by_cell = (net.Transpose(x, perm=[0, 2, 1]) for x in (xyxy, scores))
        if head == "batched_plugin":
            return net.BatchedNMS_TRT(net.Unsqueeze(boxes, [2]), by_cell, outputs=4)[1:2]
        return net.EfficientNMS_TRT(boxes, by_cell, outputs=4)[1:2]

    def nms():
        boxes = net.Transpose(xyxy, perm=[0, 2, 1])
        picked = net.NonMaxSuppression(boxes, scores, [100], [0.7], [0.25])
        return [net.Gather(boxes, net.Gather(picked, np.array(2), axis=1), axis=1)]

    def obb():
        angle = net.branch(levels, 1)
        return [rows(net.Add(xywh, net.Mul(net.Sin(angle), net.Cos(angle))), scores, angle)]

    outputs = {
        "top_k": lambda: [_top_k(net, xyxy, scores)],
        "nms": nms,
        "plugin": plugin,
        "batched_plugin": plugin,
        "objectness": lambda: [
            net.Transpose(rows(xywh, net.Sigmoid(net.branch(levels, 1, bias=2.0)), scores), perm=[0, 2, 1])
        ],
        "pose": lambda: [rows(xywh, scores, net.branch(levels, 6))],
        "pose_with_visibility": lambda: [rows(xywh, scores, net.Sigmoid(net.branch(levels, 6)))],
        "weighted": lambda: [rows(xywh, net.Mul(scores, net.Sigmoid(net.branch(levels, 1))))],
        "obb": obb,
        "segment": lambda: [rows(xywh, scores, net.branch(levels, 8)), net.conv(levels[0], 16, 8)],
    }.get(head, lambda: [rows(xywh, scores)])()
    for index, output in enumerate(outputs):
        output.dtype, output.shape = np.float32, [None] * (3 + index)
    net.graph.inputs, net.graph.outputs = [images], outputs
    model = gs.export_onnx(net.graph.cleanup().toposort())
    if names:
        onnx.helper.set_model_props(model, {"names": repr(dict(enumerate(CLASS_NAMES)))})
    return model


def save(path, *args, **kwargs):
    onnx.save(yolo_onnx(*args, **kwargs), path)
    return path
