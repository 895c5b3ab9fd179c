"""Drawing detections on a frame, so that every small object stays as the camera saw it."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import require
from aeroedge.core.frame import Frame, as_frame
from aeroedge.runtime.preprocess import RgbResizer, host_size_hw

# In units, of which a picture's long side has about a thousand.
_SMALL_SIDE, _LEAST_MARKED_SIDE, _LEGEND_TEXT = 32, 12, 1.25
_MOST_LEGEND_ROWS = 12
_DARK = (24, 20, 16)
_Box = Sequence[int]  # left, top, right, bottom


def bgr_copy(frame: Frame) -> np.ndarray:
    frame = frame.copied() if hasattr(frame.planes[0], "copy_to_host") else frame
    return require("cv2", "opencv").merge(RgbResizer()(frame, host_size_hw(frame))[::-1])


def annotate(
    image: Frame | np.ndarray, found: Detections, class_names: Sequence[str], counts: Mapping[int, int] | None = None
) -> np.ndarray:
    """A BGR copy of the frame with its boxes. A label with no free place is left out, the less sure first.

    With `counts`, by class id, a legend names the colours, and the labels of small objects leave their class out.
    """
    canvas = _Canvas(bgr_copy(as_frame(image)))
    boxes = np.hstack([np.floor(found.xyxy[:, :2]), np.ceil(found.xyxy[:, 2:])]).clip(0).astype(int).tolist()
    are_small = [max(x2 - x1, y2 - y1) < _SMALL_SIDE * canvas.unit for x1, y1, x2, y2 in boxes]
    class_ids = found.class_id.tolist()
    colours = list(map(_colour_bgr, class_ids))
    corners = found.xyxyxyxy
    small_areas = [
        _area(boxes[row]) if corners is None else canvas.area_within(corners[row]) for row in np.flatnonzero(are_small)
    ]
    originals = [(area, canvas.pixels[area].copy()) for area in small_areas]
    marks = list(map(canvas.mark, boxes, colours) if corners is None else map(canvas.mark_oriented, corners, colours))
    if counts:
        canvas.legend(
            [(f"{class_names[one]} {count}", _colour_bgr(one)) for one, count in sorted(counts.items()) if count]
        )
    notes = map("{:.2f}".format, found.confidence) if found.tracker_id is None else map("#{}".format, found.tracker_id)
    for mark, class_id, note, is_small in zip(marks, class_ids, notes, are_small, strict=True):
        texts = [note] if is_small and counts else [f"{class_names[class_id]} {note}", note]
        canvas.label(mark, texts, _colour_bgr(class_id))
    for area, pixels in originals:  # a neighbour's line, or the legend, may have crossed it
        canvas.pixels[area] = pixels
    return canvas.pixels


class _Canvas:
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels, self.unit = pixels, max(1, max(pixels.shape) / 1200)
        self._cv2, self._line_px = require("cv2", "opencv"), round(self.unit)
        self._taken = np.zeros(pixels.shape[:2], bool)

    def mark(self, box: _Box, colour: Sequence[int]) -> _Box:
        """A frame around the box, and no smaller than can be seen. Gives its outer corners."""
        x1, y1, x2, y2 = box
        wider, higher = (
            2 * self._line_px + max(0, round((_LEAST_MARKED_SIDE * self.unit - side) / 2))
            for side in (x2 - x1, y2 - y1)
        )
        left, top, right, bottom = x1 - wider, y1 - higher, x2 + wider, y2 + higher
        self._cv2.rectangle(self.pixels, (left, top), (right - 1, bottom - 1), colour, self._line_px)
        return self._take((left, top, right, bottom), max(x2 - x1, y2 - y1))

    def mark_oriented(self, corners: np.ndarray, colour: Sequence[int]) -> _Box:
        """The same around (4, 2) corners. Gives the upright box that holds the frame."""
        centre, (width, height), degrees = self._cv2.minAreaRect(corners - np.float32(0.5))  # OpenCV's pixel centres
        size = [max(side, _LEAST_MARKED_SIDE * self.unit) + 3 * self._line_px for side in (width, height)]
        outline = np.rint(self._cv2.boxPoints((centre, size, degrees))).astype(np.int32)
        self._cv2.polylines(self.pixels, [outline], True, colour, self._line_px, self._cv2.LINE_AA)
        return self._take((*outline.min(axis=0).tolist(), *(outline.max(axis=0) + 1).tolist()), max(width, height))

    def area_within(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of the pixels within (4, 2) corners."""
        origin = np.floor(corners.min(axis=0)).clip(min=0).astype(int)
        end = np.minimum(np.ceil(corners.max(axis=0)).astype(int), self.pixels.shape[1::-1])
        mask = np.zeros((end - origin).clip(min=1)[::-1], np.uint8)
        self._cv2.fillConvexPoly(mask, np.rint(corners - origin - 0.5).astype(np.int32), 1)
        rows, columns = mask[: max(end[1] - origin[1], 0), : max(end[0] - origin[0], 0)].nonzero()
        return rows + origin[1], columns + origin[0]

    def _take(self, mark: _Box, long_side: float) -> _Box:
        """Keep labels off it. A large object can spare a corner."""
        left, top, right, bottom = mark
        if long_side < 4 * _SMALL_SIDE * self.unit:
            self._taken[_area((max(left, 0), max(top, 0), right, bottom))] = True
        return mark

    def label(self, mark: _Box, texts: Sequence[str], colour: Sequence[int]) -> None:
        """The first of the texts that finds a free place: above, below, or to either side."""
        x1, y1, x2, y2 = mark
        for text in texts:
            width, height = self._size_of(text, 1)
            inside = min(max(x1, 0), self.pixels.shape[1] - width)
            for left, top in ((inside, y1 - height), (inside, y2), (x2, y1), (x1 - width, y1), (inside, max(y1, 0))):
                place = self._taken[_area((left, top, left + width, top + height))]
                if min(left, top) >= 0 and place.shape == (height, width) and not place.any():
                    self._write(text, left, top, 1, _DARK, colour)
                    return

    def legend(self, rows: Sequence[tuple[str, Sequence[int]]]) -> None:
        """Along the bottom edge."""
        left = 0
        for text, colour in rows[:_MOST_LEGEND_ROWS]:
            width, height = self._size_of(f" {text} ", _LEGEND_TEXT)
            self._write(f" {text} ", left, max(0, len(self.pixels) - height), _LEGEND_TEXT, colour, _DARK)
            left += width

    def _font(self, size: float) -> tuple[int, float]:
        return self._cv2.FONT_HERSHEY_SIMPLEX, 0.34 * size * self.unit

    def _size_of(self, text: str, size: float) -> tuple[int, int]:
        (width, height), descent = self._cv2.getTextSize(text, *self._font(size), self._line_px)
        return width + 2 * self._line_px, height + descent + self._line_px

    def _write(self, text: str, left: int, top: int, size: float, ink: Sequence[int], paper: Sequence[int]) -> None:
        width, height = self._size_of(text, size)
        area = _area((left, top, left + width, top + height))
        self._taken[area], self.pixels[area] = True, paper
        baseline = left + self._line_px, top + round(0.78 * height)
        self._cv2.putText(self.pixels, text, baseline, *self._font(size), ink, self._line_px, self._cv2.LINE_AA)


def _area(box: _Box) -> tuple[slice, slice]:
    left, top, right, bottom = box
    return np.s_[top:bottom, left:right]


def _colour_bgr(class_id: int) -> list[int]:
    """Light enough to bear dark text. Ten hues, with neighbouring classes far apart; each further ten is paler."""
    tens, ones = divmod(class_id, 10)
    rgb = colorsys.hsv_to_rgb((0.15 + 0.3 * ones + 0.037 * tens) % 1, 0.55 - 0.15 * (tens % 3), 1)
    return [round(255 * part) for part in rgb[::-1]]
