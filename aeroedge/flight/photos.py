"""A DJI photo's pose and lens, from its own tags."""

import re
from math import hypot, isfinite, radians
from pathlib import Path
from typing import Any

from aeroedge.core.errors import InputError
from aeroedge.flight.aircraft import HEIGHT_DEVIATION_M, USUAL_FIX_DEVIATION_M
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import Altitude, Deviations, NoPose, Pose, from_angles
from aeroedge.video.sources.images import HEADER_ERRORS, opened

_EXIF, _GPS = 0x8769, 0x8825
_MODEL, _ORIENTATION, _SOFTWARE, _FOCAL_MM, _ZOOM, _FOCAL_35_MM = 0x0110, 0x0112, 0x0131, 0x920A, 0xA404, 0xA405
_FILM_DIAGONAL_MM = hypot(36, 24)
_FIRMWARE = re.compile(r"v?\d.*|.*dji.*|", re.IGNORECASE)  # as a camera writes its Software tag
_RTK_FIXED, _RTK_DEVIATION_M = "50", 0.1
# The XT and XT2 state a focal length alone. Their sensors have pixels of 17 micrometres.
_FLIR_MODELS, _FLIR_SIZES_WH, _FLIR_PIXEL_MM = ("FLIR", "XT2"), ((640, 512), (336, 256)), 0.017
# DJI's one-inch sensor is 3:2, and its other shapes are crops. For each, the whole sensor's size in its pixels.
_SENSORS_WH = {(5472, 3078): (5472, 3648), (5464, 3070): (5464, 3640), (4864, 3648): (5472, 3648)}
# How far off the focal length may be: in whole millimetres of film; if the sensor's shape is assumed; with zoom.
_ROUNDED_FOCAL_ERROR, _CROPPED_FOCAL_ERROR, _ZOOMED_FOCAL_ERROR = 0.04, 0.06, 0.2
_ON_A_GIMBAL = Camera(mount="gimbal", tilt_error_deg=1.0)


def _dji_tags(image: Any) -> dict[str, str]:
    xmp = image.info.get("xmp", b"")
    text = xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp)
    # Attributes as the camera writes them, or elements as editors save them.
    return dict(re.findall(r"(?<!/)drone-dji:(\w+)(?:=[\"']|>)([^\"'<]*)", text))


class Photo:
    def __init__(self, path: Path) -> None:
        with opened(path) as image:
            self._xmp, tags = _dji_tags(image), image.getexif()
            self._exif, self._gps, self._size_wh = dict(tags) | tags.get_ifd(_EXIF), tags.get_ifd(_GPS), image.size

    def pose(self, camera: Camera) -> Pose:
        roll, pitch, yaw = (radians(self._number(f"Gimbal{axis}Degree")) for axis in ("Roll", "Pitch", "Yaw"))
        if roll == pitch == yaw == 0:
            raise NoPose("the photo's gimbal angles are all zero, as cameras write them when they do not know")
        if self._exif.get(_ORIENTATION, 1) > 1:
            raise NoPose("the photo has been turned or mirrored, so its gimbal angles may not fit; use the original")
        # Windows Photo Viewer, for one, turns the pixels and leaves the orientation as it was.
        if not (_FIRMWARE.fullmatch(self._text(_SOFTWARE)) or camera.edited_photos_are_upright):
            raise NoPose(
                "the photo was saved by another program than the camera, which may have turned it; use the original, "
                "or set edited_photos_are_upright = true in a camera file"
            )
        latitude, longitude = self._degrees(1, "S"), self._degrees(3, "W")
        if latitude == longitude == 0 or not (abs(latitude) <= 90 and abs(longitude) <= 180):
            raise NoPose("the photo was taken without a position fix")
        has_rtk = self._xmp.get("RtkFlag") == _RTK_FIXED
        fix_m = _RTK_DEVIATION_M if has_rtk else USUAL_FIX_DEVIATION_M
        return Pose(
            latitude,
            longitude,
            self._number("RelativeAltitude"),
            from_angles(roll, pitch, yaw),
            Deviations(fix_m, HEIGHT_DEVIATION_M, camera.tilt_deviation_rad, camera.heading_deviation_rad),
            # Without RTK, the absolute altitude may be a barometer's, and tens of metres off.
            altitude=Altitude(self._number("AbsoluteAltitude"), "ellipsoid", _RTK_DEVIATION_M) if has_rtk else None,
            laser_range_m=self._number("LRFTargetDistance") if self._xmp.get("LRFStatus") == "Normal" else None,
        )

    def lens(self) -> dict[str, Any]:
        """Fields of a Camera."""
        width, height = self._size_wh
        # Zoom is cut from the sensor, yet the tags stay those of all of it. Thermal cameras state it reliably.
        zoom = float(self._exif.get(_ZOOM, 1))
        zoom = zoom if zoom > 1 else 1.0  # some write NaN or 0
        is_thermal = self._has_shape(5 / 4) or self._size_wh in _FLIR_SIZES_WH
        if (zoom > 1 and not is_thermal) or not (is_thermal or self._has_shape(4 / 3, 3 / 2, 16 / 9)):
            raise NoPose("the photo is cropped or zoomed, so its tags do not give its field of view; add --camera")
        lens = re.findall(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?", self._xmp.get("DewarpData", "").rpartition(";")[2])
        scale = width / 2 / (float(self._xmp.get("CalibratedOpticalCenterX", 0)) or width / 2)  # if it was shrunk
        is_whole = not self._has_shape(16 / 9)
        if len(lens) == 9 and self._xmp.get("DewarpFlag") == "0":  # the lens's distortion is still in the picture
            focal_x, focal_y, right, down = (float(number) * scale for number in lens[:4])
            return {
                "size_wh": (width, height),
                "focal_xy_px": (focal_x, focal_y),
                "center_xy_px": (width / 2 + right, height / 2 + down),
                "distortion": tuple(map(float, lens[4:])),
            }
        focal_px, error = float(self._xmp.get("CalibratedFocalLength", 0)) * scale, None
        if not focal_px:
            focal_px, error = self._focal_px(), _ROUNDED_FOCAL_ERROR if is_whole else _CROPPED_FOCAL_ERROR
        error = _ZOOMED_FOCAL_ERROR if zoom > 1 else error
        return {"size_wh": (width, height), "focal_xy_px": (focal_px * zoom,) * 2, "focal_error": error}

    def _focal_px(self) -> float:
        width, height = self._size_wh
        if self._text(_MODEL) in _FLIR_MODELS and self._size_wh in _FLIR_SIZES_WH and self._exif.get(_FOCAL_MM):
            return float(self._exif[_FOCAL_MM]) / _FLIR_PIXEL_MM
        if not self._exif.get(_FOCAL_35_MM):
            raise NoPose("the photo states no focal length; add --camera")
        # The 35 mm figure is for the whole sensor's diagonal. A 16:9 photo has its whole width.
        sensor_wh = _SENSORS_WH.get(self._size_wh, (width, width * 3 / 4 if self._has_shape(16 / 9) else height))
        return float(self._exif[_FOCAL_35_MM]) * hypot(*sensor_wh) / _FILM_DIAGONAL_MM

    def _has_shape(self, *shapes: float) -> bool:
        return any(abs(self._size_wh[0] / self._size_wh[1] - shape) < 0.02 for shape in shapes)

    def _text(self, tag: int) -> str:
        return str(self._exif.get(tag, "")).strip("\0 ")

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
    try:
        with opened(path) as image:
            return bool(_dji_tags(image))
    except (*HEADER_ERRORS, InputError):
        return False


def read_photo(path: Path, camera: Camera | None) -> tuple[Pose, Camera]:
    """`camera`, if it has a lens, stands in for the lens's tags."""
    camera = camera or _ON_A_GIMBAL
    try:
        photo = Photo(path)
        pose = photo.pose(camera)
        return pose, camera if camera.has_lens else camera.with_lens(photo.lens())
    except (*HEADER_ERRORS, InputError) as error:
        raise NoPose("the photo's tags are damaged") from error
