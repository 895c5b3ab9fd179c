"""Drawing detections on a frame."""

import colorsys
from collections.abc import Sequence

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import require
from aeroedge.core.frame import Frame, as_frame
from aeroedge.runtime.preprocess import RgbResizer, host_size_hw


def annotate(image: Frame | np.ndarray, found: Detections, class_names: Sequence[str]) -> np.ndarray:
    """A BGR copy of the frame with its boxes. A label that would cover another is left out, the less sure first."""
    cv2 = require("cv2", "opencv")
    frame = as_frame(image)
    frame = frame.copied() if hasattr(frame.planes[0], "copy_to_host") else frame
    height, width = host_size_hw(frame)
    canvas = cv2.merge(RgbResizer()(frame, (height, width))[::-1])
    thickness = max(1, round(max(height, width) / 1200))
    font = (cv2.FONT_HERSHEY_SIMPLEX, 0.36 * thickness)
    corners = np.rint(found.xyxy).astype(int).tolist()
    colours = [_colour_bgr(class_id) for class_id in found.class_id.tolist()]
    for (x1, y1, x2, y2), colour in zip(corners, colours, strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, thickness)
    labelled = np.zeros((height, width), bool)
    notes = map("{:.2f}".format, found.confidence) if found.tracker_id is None else map("#{}".format, found.tracker_id)
    for (x, y, _, _), colour, class_id, note in zip(corners, colours, found.class_id, notes, strict=True):
        text = f"{class_names[class_id]} {note}"
        (text_w, text_h), descent = cv2.getTextSize(text, *font, thickness)
        left, top = max(0, min(x, width - text_w)), max(0, y - text_h - descent)
        place = np.s_[top : top + text_h + descent, left : left + text_w]
        if not labelled[place].any():
            labelled[place] = True
            canvas[place] = colour
            cv2.putText(canvas, text, (left, top + text_h), *font, (0, 0, 0), thickness, cv2.LINE_AA)
    return canvas


def _colour_bgr(class_id: int) -> list[int]:
    """Bright hues a golden angle apart, so that neighbouring classes differ."""
    return [round(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.55, 1)]
