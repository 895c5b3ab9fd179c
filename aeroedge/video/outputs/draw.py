"""Drawing detections on a frame, without covering any pixel of a small object."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import require
from aeroedge.core.frame import Frame, as_frame
from aeroedge.runtime.preprocess import RgbResizer, host_size_hw

# These sizes are in pixels for a picture whose long side is up to _REFERENCE_SIDE, and grow with a larger one.
_REFERENCE_SIDE = 1200
_SMALL_OBJECT_SIDE = 32  # nothing is drawn over an object below this
_LARGE_OBJECT_SIDE = 128  # a label may cover part of an object from this size on
_MIN_OUTLINE_SIDE = 12  # a smaller outline is hard to see

_FONT_SCALE = 0.34
_LEGEND_TEXT_SIZE = 1.75  # relative to a label's
_BASELINE_SHARE = 0.78  # of a label's height, from its top
_MAX_LEGEND_ENTRIES = 12
_DARK_BGR = (24, 20, 16)

_Box = Sequence[int]  # left, top, right, bottom
_Colour = Sequence[int]  # blue, green, red
_Region = tuple[slice, slice] | tuple[np.ndarray, np.ndarray]  # rows and columns, as an index into an image


def bgr_copy(frame: Frame) -> np.ndarray:
    is_on_gpu = hasattr(frame.planes[0], "copy_to_host")
    if is_on_gpu:
        frame = frame.copied()
    red, green, blue = RgbResizer()(frame, host_size_hw(frame))
    return require("cv2", "opencv").merge([blue, green, red])


def annotate(
    image: Frame | np.ndarray, found: Detections, class_names: Sequence[str], counts: Mapping[int, int] | None = None
) -> np.ndarray:
    """A BGR copy of the frame with its boxes. Where labels do not all fit, the least confident are left out.

    With `counts`, by class id, a legend names the colours, and the labels of small objects leave their class out.
    """
    canvas = _Canvas(bgr_copy(as_frame(image)))
    boxes = _whole_pixel_boxes(found.xyxy)
    corners = found.xyxyxyxy  # None unless the boxes are oriented
    class_ids = found.class_id.tolist()
    colours = [_class_colour(class_id) for class_id in class_ids]
    is_small = [canvas.is_small(box) for box in boxes]

    # A neighbour's outline or the legend may cross a small object, so its pixels are put back at the end.
    saved_pixels = []
    for row in np.flatnonzero(is_small).tolist():
        region = _region_of(boxes[row]) if corners is None else canvas.region_within(corners[row])
        saved_pixels.append((region, canvas.pixels[region].copy()))

    if corners is None:
        outlines = [canvas.draw_box(box, colour) for box, colour in zip(boxes, colours, strict=True)]
    else:
        outlines = [canvas.draw_oriented_box(box, colour) for box, colour in zip(corners, colours, strict=True)]
    if counts:
        canvas.draw_legend(counts, class_names)

    for row, short_label in enumerate(_short_labels(found)):
        if counts and is_small[row]:
            texts = [short_label]
        else:
            texts = [f"{class_names[class_ids[row]]} {short_label}", short_label]
        canvas.draw_label(outlines[row], texts, colours[row])

    for region, pixels in saved_pixels:
        canvas.pixels[region] = pixels
    return canvas.pixels


def _whole_pixel_boxes(xyxy: np.ndarray) -> list[_Box]:
    """Rounded outwards."""
    rounded = np.hstack([np.floor(xyxy[:, :2]), np.ceil(xyxy[:, 2:])])
    return rounded.clip(min=0).astype(int).tolist()


def _short_labels(found: Detections) -> list[str]:
    if found.tracker_id is None:
        return [f"{confidence:.2f}" for confidence in found.confidence]
    return [f"#{tracker_id}" for tracker_id in found.tracker_id]


class _Canvas:
    """A BGR picture, with a mask of the pixels that a label may not cover."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self._cv2 = require("cv2", "opencv")
        self._height, self._width = pixels.shape[:2]
        self._scale = max(1, max(self._height, self._width) / _REFERENCE_SIDE)
        self._line_px = round(self._scale)
        self._occupied = np.zeros((self._height, self._width), bool)

    def is_small(self, box: _Box) -> bool:
        left, top, right, bottom = box
        return max(right - left, bottom - top) < _SMALL_OBJECT_SIDE * self._scale

    def region_within(self, corners: np.ndarray) -> _Region:
        """The rows and columns of the picture's pixels that lie within (4, 2) corners."""
        left, top = np.floor(corners.min(axis=0)).clip(min=0).astype(int)
        right, bottom = np.ceil(corners.max(axis=0)).astype(int)
        width = min(right, self._width) - left
        height = min(bottom, self._height) - top
        if width <= 0 or height <= 0:
            return np.empty(0, int), np.empty(0, int)

        mask = np.zeros((height, width), np.uint8)
        polygon = np.rint(corners - (left, top) - 0.5).astype(np.int32)  # OpenCV's coordinates are pixel centres
        self._cv2.fillConvexPoly(mask, polygon, 1)
        rows, columns = mask.nonzero()
        return rows + top, columns + left

    def draw_box(self, box: _Box, colour: _Colour) -> _Box:
        """Draw an outline just outside the box, and return the outline's extent."""
        x1, y1, x2, y2 = box
        width = x2 - x1
        height = y2 - y1
        margin_x = self._margin_px(width)
        margin_y = self._margin_px(height)
        outline = (x1 - margin_x, y1 - margin_y, x2 + margin_x, y2 + margin_y)

        left, top, right, bottom = outline
        self._cv2.rectangle(self.pixels, (left, top), (right - 1, bottom - 1), colour, self._line_px)
        self._keep_labels_off(outline, object_side=max(width, height))
        return outline

    def draw_oriented_box(self, corners: np.ndarray, colour: _Colour) -> _Box:
        """The same for (4, 2) corners. Returns the upright box that holds the outline."""
        pixel_centres = corners - np.float32(0.5)
        centre, size_wh, degrees = self._cv2.minAreaRect(pixel_centres)
        outline_wh = [max(side, _MIN_OUTLINE_SIDE * self._scale) + 3 * self._line_px for side in size_wh]
        polygon = np.rint(self._cv2.boxPoints((centre, outline_wh, degrees))).astype(np.int32)
        self._cv2.polylines(
            self.pixels, [polygon], isClosed=True, color=colour, thickness=self._line_px, lineType=self._cv2.LINE_AA
        )

        left, top = polygon.min(axis=0).tolist()
        right, bottom = polygon.max(axis=0).tolist()
        outline = (left, top, right + 1, bottom + 1)
        self._keep_labels_off(outline, object_side=max(size_wh))
        return outline

    def draw_label(self, outline: _Box, texts: Sequence[str], colour: _Colour) -> None:
        """Draw the first of the texts that has free room by the outline, if any has."""
        x1, y1, x2, y2 = outline
        for text in texts:
            width, height = self._text_size_wh(text, size=1)
            aligned_x = min(max(x1, 0), self._width - width)  # with the outline's left edge, but within the picture
            positions = (
                (aligned_x, y1 - height),  # above
                (aligned_x, y2),  # below
                (x2, y1),  # to the right
                (x1 - width, y1),  # to the left
                (aligned_x, max(y1, 0)),  # inside, which only a large object allows
            )
            for left, top in positions:
                if self._is_free((left, top, left + width, top + height)):
                    self._draw_text(text, left, top, size=1, foreground=_DARK_BGR, background=colour)
                    return

    def draw_legend(self, counts: Mapping[int, int], class_names: Sequence[str]) -> None:
        """Along the bottom edge."""
        class_ids = [class_id for class_id in sorted(counts) if counts[class_id]]
        left = 0
        for class_id in class_ids[:_MAX_LEGEND_ENTRIES]:
            text = f" {class_names[class_id]} {counts[class_id]} "
            width, height = self._text_size_wh(text, _LEGEND_TEXT_SIZE)
            top = max(0, self._height - height)
            colour = _class_colour(class_id)
            self._draw_text(text, left, top, size=_LEGEND_TEXT_SIZE, foreground=colour, background=_DARK_BGR)
            left += width

    def _margin_px(self, side: int) -> int:
        """From a box to the outside of its outline: a gap and the line, and more around a tiny box."""
        shortfall = _MIN_OUTLINE_SIDE * self._scale - side
        return 2 * self._line_px + max(0, round(shortfall / 2))

    def _keep_labels_off(self, outline: _Box, object_side: float) -> None:
        if object_side < _LARGE_OBJECT_SIDE * self._scale:
            left, top, right, bottom = outline
            self._occupied[max(top, 0) : bottom, max(left, 0) : right] = True

    def _is_free(self, box: _Box) -> bool:
        left, top, right, bottom = box
        is_in_picture = left >= 0 and top >= 0 and right <= self._width and bottom <= self._height
        return is_in_picture and not self._occupied[top:bottom, left:right].any()

    def _font_scale(self, size: float) -> float:
        return _FONT_SCALE * size * self._scale

    def _text_size_wh(self, text: str, size: float) -> tuple[int, int]:
        """With its padding."""
        font = self._cv2.FONT_HERSHEY_SIMPLEX
        (width, height), descent = self._cv2.getTextSize(text, font, self._font_scale(size), self._line_px)
        return width + 2 * self._line_px, height + descent + self._line_px

    def _draw_text(
        self, text: str, left: int, top: int, *, size: float, foreground: _Colour, background: _Colour
    ) -> None:
        width, height = self._text_size_wh(text, size)
        region = _region_of((left, top, left + width, top + height))
        self._occupied[region] = True
        self.pixels[region] = background
        self._cv2.putText(
            self.pixels,
            text,
            org=(left + self._line_px, top + round(_BASELINE_SHARE * height)),
            fontFace=self._cv2.FONT_HERSHEY_SIMPLEX,
            fontScale=self._font_scale(size),
            color=foreground,
            thickness=self._line_px,
            lineType=self._cv2.LINE_AA,
        )


def _region_of(box: _Box) -> _Region:
    left, top, right, bottom = box
    return slice(top, bottom), slice(left, right)


def _class_colour(class_id: int) -> _Colour:
    """Light enough to bear dark text. Ten hues, with neighbouring classes far apart; each further ten is paler."""
    tens, ones = divmod(class_id, 10)
    hue = (0.15 + 0.3 * ones + 0.037 * tens) % 1
    saturation = 0.55 - 0.15 * (tens % 3)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1)
    return round(255 * blue), round(255 * green), round(255 * red)
