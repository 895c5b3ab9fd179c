"""Each real model run as its makers' code runs it: their preprocessing, decoding and NMS, with none of ours."""

import cv2
import numpy as np
import onnxruntime

from aeroedge.core.boxes import ious

CONFIDENCE = 0.25


class AsItsMakers:
    """Gives (n, 6): corners in the image's pixels, score and class."""

    def __init__(self, path):
        self._session = onnxruntime.InferenceSession(path)
        self._input = self._session.get_inputs()[0]
        self._detect = getattr(self, "_" + path.name.split("-")[0])

    def __call__(self, image):
        rows = self._detect(image)
        rows[:, :4] = rows[:, :4].clip(0, image.shape[1::-1] * 2)
        return rows[(rows[:, 4] > CONFIDENCE) & (rows[:, 2:4] > rows[:, :2]).all(axis=1)]

    def _run(self, pixels, **more):
        dtype = np.float16 if self._input.type == "tensor(float16)" else np.float32
        batch = pixels.transpose(2, 0, 1)[None].astype(dtype)
        return [output[0].astype(float) for output in self._session.run(None, {self._input.name: batch, **more})]

    def _letterboxed(self, image):
        """The output, and a function that takes rows back to the image."""
        side = self._input.shape[2]
        ratio = side / max(image.shape)
        height, width = (round(length * ratio) for length in image.shape[:2])
        top, left = (side - height) // 2, (side - width) // 2
        canvas = np.full((side, side, 3), 114, np.uint8)
        canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
        (output,) = self._run(canvas[..., ::-1] / 255)
        return output, lambda rows: (rows - (left, top, left, top, 0, 0)) / (ratio, ratio, ratio, ratio, 1, 1)

    def _yolo26n(self, image):
        rows, to_image = self._letterboxed(image)
        return to_image(rows)

    def _yolo11n(self, image):
        columns, to_image = self._letterboxed(image)
        return to_image(_suppressed(columns[:4].T, columns[4:].T, 0.7))

    def _yolov5n(self, image):
        rows, to_image = self._letterboxed(image)
        return to_image(_suppressed(rows[:, :4], rows[:, 4:5] * rows[:, 5:], 0.45))

    def _yolox(self, image):
        side = self._input.shape[2]
        ratio = side / max(image.shape)
        height, width = (int(length * ratio) for length in image.shape[:2])
        canvas = np.full((side, side, 3), 114, np.uint8)
        canvas[:height, :width] = cv2.resize(image, (width, height))
        (rows,) = self._run(canvas)
        cells = np.array([(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex((side // stride,) * 2)])
        xywh = np.hstack([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])]) * cells[:, 2:] / ratio
        return _suppressed(xywh, rows[:, 4:5] * rows[:, 5:], 0.45, across_classes=True)

    def _deimv2(self, image):
        stretched = cv2.resize(image, self._input.shape[2:])[..., ::-1] / 255
        class_id, xyxy, scores = self._run(stretched, orig_target_sizes=np.array([image.shape[1::-1]]))
        return np.column_stack([xyxy, scores, class_id])


def _suppressed(xywh, scores, iou, across_classes=False):
    corner, best, class_id = xywh[:, :2] - xywh[:, 2:] / 2, scores.max(axis=1), scores.argmax(axis=1)
    rows = np.column_stack([corner, corner + xywh[:, 2:], best, class_id])[best > CONFIDENCE]
    groups = np.zeros(len(rows), int) if across_classes else rows[:, 5].astype(int)
    ltwh = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    return rows[list(cv2.dnn.NMSBoxesBatched(ltwh.tolist(), rows[:, 4].tolist(), groups.tolist(), CONFIDENCE, iou))]


def count_matched(rows, found):
    """Of the makers' rows: those that we have too, with their class, an IoU of 0.9 and a score within 0.02."""
    is_same = (ious(rows[:, :4], found.xyxy) >= 0.9) & (rows[:, 5:] == found.class_id)
    return int((is_same & (np.abs(rows[:, 4:5] - found.confidence) <= 0.02)).any(axis=1).sum())
