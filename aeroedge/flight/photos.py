"""A DJI photo's pose and lens, from its own tags."""

import re
from math import hypot, isfinite, radians
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import NoPose, Pose, from_angles
from aeroedge.video.sources.images import HEADER_ERRORS, opened

_XMP_WITHIN_BYTES = 1 << 20
_EXIF, _GPS = 0x8769, 0x8825
_ORIENTATION, _ZOOM, _FOCAL_35_MM = 0x0112, 0xA404, 0xA405
_FILM_DIAGONAL_MM = hypot(36, 24)


class Photo:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            head = file.read(_XMP_WITHIN_BYTES).decode("latin-1")
        # Attributes as the camera writes them, or elements as editors save them.
        self._xmp: dict[str, str] = dict(re.findall(r"(?<!/)drone-dji:(\w+)(?:=[\"']|>)([^\"'<]*)", head))
        with opened(path) as image:
            tags = image.getexif()
            self._exif, self._gps, self._size_wh = dict(tags) | tags.get_ifd(_EXIF), tags.get_ifd(_GPS), image.size

    def pose(self) -> Pose:
        roll, pitch, yaw = (radians(self._number(f"Gimbal{axis}Degree")) for axis in ("Roll", "Pitch", "Yaw"))
        if roll == pitch == yaw == 0:
            raise NoPose("the photo's gimbal angles are all zero, as cameras write them when they do not know")
        if self._exif.get(_ORIENTATION, 1) > 1:
            raise NoPose("the photo has been turned or mirrored, so its gimbal angles may not fit; use the original")
        latitude, longitude = self._degrees(1, "S"), self._degrees(3, "W")
        if latitude == longitude == 0 or not (abs(latitude) <= 90 and abs(longitude) <= 180):
            raise NoPose("the photo was taken without a position fix")
        return Pose(latitude, longitude, self._number("RelativeAltitude"), from_angles(roll, pitch, yaw))

    def camera(self) -> Camera:
        width, height = self._size_wh
        # A 16:9 photo is a crop, and a zoomed one too, yet both keep the whole sensor's tags.
        if min(abs(width / height - shape) for shape in (4 / 3, 3 / 2)) > 0.02 or self._exif.get(_ZOOM, 1) > 1:
            raise NoPose("the photo is cropped or zoomed, so its tags do not give its field of view; add --camera")
        lens = re.findall(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?", self._xmp.get("DewarpData", "").rpartition(";")[2])
        scale = width / 2 / (float(self._xmp.get("CalibratedOpticalCenterX", 0)) or width / 2)  # if it was shrunk
        if len(lens) == 9 and self._xmp.get("DewarpFlag") == "0":  # the lens's distortion is still in the picture
            focal_x, focal_y, right, down = (float(number) * scale for number in lens[:4])
            return Camera(
                mount="gimbal",
                size_wh=(width, height),
                focal_xy_px=(focal_x, focal_y),
                center_xy_px=(width / 2 + right, height / 2 + down),
                distortion=tuple(map(float, lens[4:])),
            )
        focal_px = float(self._xmp.get("CalibratedFocalLength", 0)) * scale
        focal_px = focal_px or self._exif.get(_FOCAL_35_MM, 0) * hypot(width, height) / _FILM_DIAGONAL_MM
        if not focal_px:
            raise NoPose("the photo states no focal length; add --camera")
        return Camera(mount="gimbal", size_wh=(width, height), focal_xy_px=(focal_px, focal_px))

    def _number(self, name: str) -> float:
        if name not in self._xmp or not isfinite(value := float(self._xmp[name])):
            raise NoPose(f"the photo has no drone-dji:{name} tag; use the DJI camera's own file")
        return value

    def _degrees(self, side_tag: int, negative: str) -> float:
        if side_tag not in self._gps or side_tag + 1 not in self._gps:
            raise NoPose("the photo has no GPS tags; use the DJI camera's own file")
        degrees, minutes, seconds = map(float, self._gps[side_tag + 1])
        return (degrees + minutes / 60 + seconds / 3600) * (-1 if str(self._gps[side_tag]).startswith(negative) else 1)


def is_dji_photo(path: Path) -> bool:
    with path.open("rb") as file:
        return b"drone-dji:" in file.read(_XMP_WITHIN_BYTES)


def read_photo(path: Path, camera: Camera | None) -> tuple[Pose, Camera]:
    """`camera`, if given, stands in for the lens's tags."""
    try:
        photo = Photo(path)
        return photo.pose(), camera or photo.camera()
    except (*HEADER_ERRORS, InputError) as error:
        raise NoPose("the photo's tags are damaged") from error
