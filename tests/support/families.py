"""Small random detectors of the other families, with the operators and outputs that their makers' exports have."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from tests.support.models import SIZE_HW, STRIDES, Net, cell_centres, feature_maps

CLASSES, QUERIES = 3, 40
ANCHORS_PX = {8: [(10, 13), (16, 30)], 16: [(30, 61), (62, 45)]}
TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)


def family_onnx(family, ending=None, size_hw=SIZE_HW, classes=CLASSES, score_bias=-1.0, **options):
    """`family` and `ending` name functions below. An ending takes (1, cells, 5 + classes)."""
    net = Net(0)
    net.size_hw, net.classes, net.score_bias = size_hw, classes, score_bias
    net.graph.inputs = [gs.Variable("input", np.float32, (1, 3, *size_hw))]
    outputs = globals()[family](net, net.graph.inputs[0], **options)
    net.graph.outputs = globals()[ending](net, *outputs) if ending else outputs
    for output in net.graph.outputs:
        output.dtype = output.dtype or np.float32
    model = gs.export_onnx(net.graph.cleanup().toposort())
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def save(path, *args, **kwargs):
    onnx.save(family_onnx(*args, **kwargs), path)
    return path


def _floats(values):
    return np.array(values, np.float32)


def _corners(net, stride):
    """(height, width, 2): each cell's column and row."""
    return _floats(np.moveaxis(np.indices([side // stride for side in net.size_hw])[::-1], 0, -1))


def _by_cell(net, one_map, channels):
    return net.Transpose(net.Reshape(one_map, [1, channels, -1]), perm=[0, 2, 1])


def _mean_of_bins(net, one_map):
    """(1, cells, 4), from a map of 4 * 5 channels."""
    shares = net.Transpose(net.Softmax(net.Reshape(one_map, [1, 4, 5, -1]), axis=2), perm=[0, 3, 1, 2])
    return net.Reshape(net.MatMul(shares, _floats(np.arange(5))[:, None]), [1, -1, 4])


def yolov5(net, images, is_decoded=True, is_fused=True):
    """Unfused, it is YOLOv7's, which multiplies its last maps by what it has learnt."""
    levels, channels = [], 5 + net.classes
    for features, stride in zip(feature_maps(net, images, 1), STRIDES, strict=True):
        raw = net.conv(
            features, 16, 2 * channels, gain=3, bias=np.tile([0] * 4 + [net.score_bias] + [1] * net.classes, 2)
        )
        if not is_fused:
            raw = net.Mul(_floats(net.rng.uniform(0.8, 1.2, (1, 2 * channels, 1, 1))), raw)
        corners = _corners(net, stride)
        raw = net.Transpose(net.Reshape(raw, [1, 2, channels, *corners.shape[:2]]), perm=[0, 1, 3, 4, 2])
        xy, wh, scores = net.Split(net.Sigmoid(raw), [2, 2, channels - 4], axis=4, outputs=3)
        xy = net.Mul(net.Add(net.Mul(xy, 2.0), corners - 0.5), float(stride))
        wh = net.Mul(net.Pow(net.Mul(wh, 2.0), 2.0), _floats(ANCHORS_PX[stride]).reshape(1, 2, 1, 1, 2))
        levels.append(net.Reshape(net.Concat(xy, wh, scores, axis=4), [1, -1, channels]) if is_decoded else raw)
    return [net.Concat(*levels, axis=1)] if is_decoded else levels


def yolox(net, images, is_decoded=True):
    quarters = [net.Slice(images, [y, x], [2**62] * 2, [2, 3], [2, 2]) for y in (0, 1) for x in (0, 1)]
    stem = net.block(net.Mul(net.Concat(*quarters, axis=1), 1 / 255), 12, 8, gain=6)
    fine = net.block(net.block(stem, 8, 16, 2), 16, 16, 2)
    levels = []
    for features, stride in zip([fine, net.block(fine, 16, 16, 2)], STRIDES, strict=True):
        for_boxes = net.block(features, 16, 16)
        objectness = net.Sigmoid(net.conv(for_boxes, 16, 1, gain=4, bias=net.score_bias))
        scores = net.Sigmoid(net.conv(net.block(features, 16, 16), 16, net.classes, gain=3, bias=1))
        rows = _by_cell(
            net, net.Concat(net.conv(for_boxes, 16, 4, bias=0.5), objectness, scores, axis=1), 5 + net.classes
        )
        xy, wh, rest = net.Split(rows, [2, 2, 1 + net.classes], axis=2, outputs=3)
        xywh = net.Concat(net.Add(xy, _corners(net, stride).reshape(-1, 2)), net.Exp(wh), axis=2)
        levels.append(net.Concat(net.Mul(xywh, float(stride)), rest, axis=2) if is_decoded else rows)
    return [net.Concat(*levels, axis=1)]


def yolov6(net, images):
    levels = []
    for features, stride in zip(feature_maps(net, images, 1), STRIDES, strict=True):
        scores = net.Sigmoid(net.conv(net.block(features, 16, 16), 16, net.classes, gain=4, bias=net.score_bias))
        sides = _by_cell(net, net.conv(net.block(features, 16, 16), 16, 4, gain=0.5, bias=1.5), 4)
        near, far = net.Split(sides, [2, 2], axis=2, outputs=2)
        centres = _corners(net, stride).reshape(1, -1, 2) + 0.5
        low, high = net.Sub(centres, near), net.Add(centres, far)
        xywh = net.Mul(net.Concat(net.Div(net.Add(low, high), 2.0), net.Sub(high, low), axis=2), float(stride))
        levels.append(net.Concat(xywh, np.ones_like(centres[..., :1]), _by_cell(net, scores, net.classes), axis=2))
    return [net.Concat(*levels, axis=1)]


def damo(net, images, spare_classes=1):
    all_scores, all_boxes, channels = [], [], net.classes + spare_classes
    for features, stride in zip(feature_maps(net, net.Mul(images, 1 / 255), 1), STRIDES, strict=True):
        scores = net.Sigmoid(net.conv(features, 16, channels, 3, gain=4, bias=net.score_bias))
        all_scores.append(net.Slice(_by_cell(net, scores, channels), [0], [net.classes], [2]))
        sides = net.Mul(_mean_of_bins(net, net.Mul(net.conv(features, 16, 20, 3), 1.3)), float(stride))
        near, far = net.Split(sides, [2, 2], axis=2, outputs=2)
        corners = _corners(net, stride).reshape(1, -1, 2) * stride
        all_boxes.append(net.Concat(net.Sub(corners, near), net.Add(corners, far), axis=2))
    return [net.Concat(*all_scores, axis=1), net.Concat(*all_boxes, axis=1)]


def _yolov8(net, levels):
    centres, strides = cell_centres(net, levels, dynamic=True)
    near, far = net.Split(net.branch(levels, 4, gain=0.5, bias=1.5), [2, 2], axis=1, outputs=2)
    low, high = net.Sub(centres, near), net.Add(centres, far)
    xywh = net.Mul(net.Concat(net.Div(net.Add(low, high), 2.0), net.Sub(high, low), axis=1), strides)
    return net.Concat(xywh, net.Sigmoid(net.branch(levels, net.classes, gain=4, bias=net.score_bias)), axis=1)


def yolov8(net, images):
    """With a row of ones for objectness, so that the endings suit it."""
    rows = net.Transpose(_yolov8(net, feature_maps(net, images, 1)), perm=[0, 2, 1])
    xywh, scores = net.Split(rows, [4, net.classes], axis=2, outputs=2)
    cell_count = sum(_corners(net, stride).size // 2 for stride in STRIDES)
    return [net.Concat(xywh, np.ones((1, cell_count, 1), np.float32), scores, axis=2)]


def yolov9(net, images):
    return [_yolov8(net, feature_maps(net, images, 1)) for _ in ("auxiliary", "main")]


def grey(net, images):
    images.shape = (1, 1, *net.size_hw)
    fine = net.block(net.block(net.block(images, 1, 8, 2, gain=6), 8, 16, 2), 16, 16, 2)
    return [_yolov8(net, [fine, net.block(fine, 16, 16, 2)])]


def oriented(net, images, angle_is_logit=True):
    levels = feature_maps(net, images, 1)
    centres, strides = cell_centres(net, levels, dynamic=True)
    sides = net.Transpose(_mean_of_bins(net, net.branch(levels, 20, gain=6)), perm=[0, 2, 1])
    near, far = net.Split(sides, [2, 2], axis=1, outputs=2)
    angle = net.branch(levels, 1, gain=6)
    angle = net.Mul(net.Sub(net.Sigmoid(angle), 0.25), np.pi) if angle_is_logit else angle
    x, y = net.Split(net.Div(net.Sub(far, near), 2.0), [1, 1], axis=1, outputs=2)
    cos, sin = net.Cos(angle), net.Sin(angle)
    offset = net.Concat(net.Sub(net.Mul(x, cos), net.Mul(y, sin)), net.Add(net.Mul(x, sin), net.Mul(y, cos)), axis=1)
    xywh = net.Mul(net.Concat(net.Add(offset, centres), net.Add(near, far), axis=1), strides)
    return [net.Concat(xywh, net.Sigmoid(net.branch(levels, net.classes, gain=4, bias=net.score_bias)), angle, axis=1)]


def detr(net, images, has_postprocessor=False, picks_queries=True):
    def linear(x, outputs, gain=1.0, bias=0.0):
        weights = _floats(net.rng.normal(0, gain / 4, (16, outputs)))
        return net.Add(net.MatMul(x, weights), np.full(outputs, bias, np.float32))

    def picked(table, rows, width):
        return net.GatherElements(table, net.Tile(net.Unsqueeze(rows, [2]), [1, 1, width]), axis=1)

    features, _ = feature_maps(net, images, 1)
    memory, centres = _by_cell(net, features, 16), _corners(net, 8).reshape(1, -1, 2) + 0.5
    anchors = np.dstack([centres * 8 / net.size_hw[::-1], np.full_like(centres, 0.15)])
    anchors = _floats(np.log(anchors / (1 - anchors)))
    anchors[0, 0] = np.inf  # as at a real one's rim
    _, best = net.TopK(net.ReduceMax(linear(memory, 3), axes=[2], keepdims=0), [QUERIES], outputs=2)
    best = best if picks_queries else np.arange(1, QUERIES + 1)[None]
    references = net.Clip(picked(net.Add(linear(memory, 4, 0.2), anchors), best, 4), -9.0, 9.0)
    places = net.Unsqueeze(net.Sub(net.Mul(net.Slice(net.Sigmoid(references), [0], [2], [2]), 2.0), 1.0), [1])
    queries = net.Add(picked(memory, best, 16), _by_cell(net, net.GridSample(features, places), 16))
    shares = net.Sigmoid(references)  # each decoder layer turns its boxes back into logits
    references = net.Log(net.Div(net.Clip(shares, 1e-5), net.Clip(net.Sub(1.0, shares), 1e-5)))
    queries = net.Relu(linear(queries, 16, 2))
    logits, boxes = (
        linear(queries, net.classes, 2, net.score_bias),
        net.Sigmoid(net.Add(linear(queries, 4, 0.2), references)),
    )
    if not has_postprocessor:
        return [logits, boxes]
    net.graph.inputs.append(gs.Variable("orig_target_sizes", np.int64, ("batch", 2)))
    size = net.Cast(net.Tile(net.graph.inputs[1], [1, 2]), to=onnx.TensorProto.FLOAT)
    scores, index = net.TopK(net.Flatten(net.Sigmoid(logits)), [30], outputs=2)
    class_id = net.Mod(index, [net.classes])
    class_id.dtype = np.int64
    return [class_id, picked(net.Mul(net.MatMul(boxes, TO_XYXY), size), net.Div(index, [net.classes]), 4), scores]


def _boxes_and_best(net, rows):
    xywh, objectness, scores = net.Split(rows, [4, 1, net.classes], axis=2, outputs=3)
    class_id = net.Cast(net.ArgMax(scores, axis=2), to=onnx.TensorProto.FLOAT)
    return net.MatMul(xywh, TO_XYXY), net.Mul(net.ReduceMax(scores, axes=[2]), objectness), class_id


def deepstream(net, rows):
    return [net.Concat(*_boxes_and_best(net, rows), axis=2)]


def nms(net, rows, class_shift_px=640.0):
    xyxy, scores, class_id = _boxes_and_best(net, rows)
    shifted = net.Add(xyxy, net.Mul(class_id, class_shift_px))
    kept = net.NonMaxSuppression(shifted, net.Transpose(scores, perm=[0, 2, 1]), [1000], [0.3], [0.35])
    return [net.Gather(net.Concat(xyxy, scores, class_id, axis=2), net.Gather(kept, np.array(2), axis=1), axis=1)]


def class_blind_nms(net, rows):
    return nms(net, rows, class_shift_px=0.0)


def plugin(net, rows):
    xywh, objectness, scores = net.Split(rows, [4, 1, net.classes], axis=2, outputs=3)
    settings = {"iou_threshold": 0.3, "score_threshold": 0.35, "class_agnostic": 1}
    return net.EfficientNMS_TRT(xywh, net.Mul(scores, objectness), outputs=4, **settings)[1:2]
