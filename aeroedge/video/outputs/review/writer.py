"""Writing the review folder: index.html, which holds the page and its data, and a crop of each object."""

import uuid
from importlib import resources
from pathlib import Path

import msgspec

from aeroedge.core.errors import require
from aeroedge.core.results import Crop, FoundObject
from aeroedge.video.outputs.draw import bgr_copy
from aeroedge.video.outputs.object_file import ObjectFile
from aeroedge.video.outputs.pictures import write_annotated
from aeroedge.video.outputs.table import ObjectRow

PAGE_FILE = "index.html"
CROPS_FOLDER = "crops"
_CROP_LONG_SIDE_PX = 320


class ReviewWriter(ObjectFile):
    def __init__(self, folder: Path) -> None:
        header, footer = _page_template().encode().split(b"%OBJECTS%")
        super().__init__(folder / PAGE_FILE, header=header, footer=footer, separator=b",")
        self._crops_folder = folder / CROPS_FOLDER
        self._saved_crops: dict[int, Crop] = {}  # by id, for the objects whose crop may still change

    def entry(self, obj: FoundObject) -> bytes:
        """A JSON array: the table's fields, and then those that page.js lists as EXTRA_FIELDS."""
        crop = obj.crop
        assert crop
        saved_crop = self._saved_crops.pop(obj.id, None)
        if crop is not saved_crop:
            self._save_crop(obj.id, crop)
        if not obj.has_gone:
            self._saved_crops[obj.id] = crop

        x1, y1, x2, y2 = obj.xyxy
        centre_xy = [round((x1 + x2) / 2), round((y1 + y2) / 2)]
        crop_height, crop_width = crop.frame.size_hw
        crop_aspect = round(crop_width / crop_height, 3)
        text = msgspec.json.encode([*ObjectRow.of(obj), _box_in_percent(crop), centre_xy, crop_aspect])
        return b"\n" + text.replace(b"<", b"\\u003c")  # so that no name can end the script element that holds it

    def _save_crop(self, object_id: int, crop: Crop) -> None:
        cv2 = require("cv2", "opencv")
        height, width = crop.frame.size_hw
        scale = _CROP_LONG_SIDE_PX / max(height, width)
        size_wh = (max(1, round(width * scale)), max(1, round(height * scale)))
        interpolation = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
        picture = cv2.resize(bgr_copy(crop.frame), size_wh, interpolation=interpolation)
        write_annotated(self._crops_folder / f"{object_id}.jpg", picture)


def _page_template() -> str:
    """The page with every placeholder filled in but %OBJECTS%.

    The objects must stay near the top of page.html, where `overwriting.REVIEW` looks for a live run's times.
    """
    values = {
        "%STYLE%": _read_resource("page.css"),
        "%SCRIPT%": _read_resource("page.js"),
        "%RUN%": uuid.uuid4().hex,  # the browser stores decisions under this id, so that another run's never apply
        "%FIELDS%": ",".join(ObjectRow._fields),
    }
    page = _read_resource("page.html")
    for placeholder, value in values.items():
        page = page.replace(placeholder, value)
    return page


def _read_resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _box_in_percent(crop: Crop) -> list[float]:
    """The object's left, top, right and bottom, as percentages of its crop's size."""
    height, width = crop.frame.size_hw
    left, top, right, bottom = crop.xyxy
    percentages = [100 * left / width, 100 * top / height, 100 * right / width, 100 * bottom / height]
    return [round(percentage, 1) for percentage in percentages]
