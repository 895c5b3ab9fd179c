"""Writing the review folder: index.html, which holds the page and its data, and a crop of each object."""

import uuid
from importlib import resources
from pathlib import Path

import msgspec

from aeroedge.core.errors import require
from aeroedge.core.results import Crop, FoundObject
from aeroedge.video.outputs.draw import bgr_copy
from aeroedge.video.outputs.object_file import ObjectFile
from aeroedge.video.outputs.pictures import write_drawn
from aeroedge.video.outputs.table import Row

PAGE, CROPS = "index.html", "crops"
_CROP_PX = 320


class ReviewWriter(ObjectFile):
    def __init__(self, folder: Path) -> None:
        page, style, script = (
            resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
            for name in ("page.html", "page.css", "page.js")
        )
        # The browser files a person's decisions under the run's id, so that another run's never apply.
        for mark, text in {
            "STYLE": style,
            "SCRIPT": script,
            "RUN": uuid.uuid4().hex,
            "FIELDS": ",".join(Row._fields),
        }.items():
            page = page.replace(f"%{mark}%", text)
        head, tail = page.encode().split(b"%OBJECTS%")
        super().__init__(folder / PAGE, head, tail, b",")
        self._crops = folder / CROPS
        self._saved: dict[int, Crop] = {}

    def entry(self, one: FoundObject) -> bytes:
        crop = one.crop
        assert crop
        if self._saved.pop(one.id, None) is not crop:
            self._save_crop(one.id, crop)
        if not one.has_gone:
            self._saved[one.id] = crop
        height, width = crop.frame.size_hw
        box = [round(100 * side / length, 1) for side, length in zip(crop.xyxy, (width, height) * 2, strict=True)]
        centre = [round((one.xyxy[axis] + one.xyxy[axis + 2]) / 2) for axis in (0, 1)]
        text = msgspec.json.encode([*Row.of(one), box, centre, round(width / height, 3)])
        return b"\n" + text.replace(b"<", b"\\u003c")  # so that no name can end the script that holds it

    def _save_crop(self, object_id: int, crop: Crop) -> None:
        cv2, scale = require("cv2", "opencv"), _CROP_PX / max(crop.frame.size_hw)
        height, width = (max(1, round(side * scale)) for side in crop.frame.size_hw)
        picture = cv2.resize(
            bgr_copy(crop.frame), (width, height), interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
        )
        write_drawn(self._crops / f"{object_id}.jpg", picture)
