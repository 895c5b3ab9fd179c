"""A DJI photo's pose and lens, from its own tags."""

import re
from math import hypot, isfinite, radians
from pathlib import Path
from typing import Any

from aeroedge.core.errors import InputError
from aeroedge.core.option_names import option
from aeroedge.flight.aircraft import HEIGHT_DEVIATION_M, USUAL_FIX_DEVIATION_M
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import Altitude, Deviations, NoPose, Pose, from_angles
from aeroedge.video.sources.images import HEADER_ERRORS, open_header

# EXIF tags
_EXIF_IFD = 0x8769
_GPS_IFD = 0x8825
_MODEL = 0x0110
_ORIENTATION = 0x0112  # 1 is upright
_SOFTWARE = 0x0131
_FOCAL_LENGTH_MM = 0x920A
_DIGITAL_ZOOM_RATIO = 0xA404
_FOCAL_LENGTH_IN_35_MM_FILM = 0xA405
_GPS_LATITUDE_REF = 1
_GPS_LATITUDE = 2
_GPS_LONGITUDE_REF = 3
_GPS_LONGITUDE = 4

# DJI's XMP tags are attributes as the camera writes them, or elements as editors save them.
_DJI_TAG = re.compile(r"(?<!/)drone-dji:(\w+)(?:=[\"']|>)([^\"'<]*)")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?")
_DEWARP_NUMBER_COUNT = 9  # fx and fy, the principal point from the image's centre, and five coefficients of distortion
_CAMERA_SOFTWARE = re.compile(r"v?\d.*|.*dji.*|", re.IGNORECASE)  # a version number, DJI's name, or nothing
_RTK_FIXED = "50"  # as RtkFlag has it
_RTK_DEVIATION_M = 0.1

# The XT and XT2 state only a true focal length, so the size of their pixels is needed.
_FLIR_MODELS = ("FLIR", "XT2")
_FLIR_SIZES_WH = ((640, 512), (336, 256))
_FLIR_PIXEL_MM = 0.017

_FILM_DIAGONAL_MM = hypot(36, 24)
_ASPECT_TOLERANCE = 0.02  # of width over height, since sensors have only roughly their nominal shapes
# DJI's one-inch sensor is 3:2, and its other shapes are crops. From each crop's size to the whole sensor's.
_WHOLE_SENSOR_WH = {(5472, 3078): (5472, 3648), (5464, 3070): (5464, 3640), (4864, 3648): (5472, 3648)}

# Errors of the focal length, as shares of it.
_ROUNDED_FOCAL_ERROR = 0.04  # it is given in whole millimetres
_CROPPED_FOCAL_ERROR = 0.06  # and the sensor's shape is assumed too
_ZOOMED_FOCAL_ERROR = 0.2

_DEFAULT_CAMERA = Camera(mount="gimbal", tilt_error_deg=1.0)


class Photo:
    """The tags of one photo. Its pixels are not read."""

    def __init__(self, path: Path) -> None:
        with open_header(path) as image:
            self._xmp = _dji_tags(image)
            tags = image.getexif()
            self._exif = dict(tags) | tags.get_ifd(_EXIF_IFD)
            self._gps = tags.get_ifd(_GPS_IFD)
            self._size_wh: tuple[int, int] = image.size

    def pose(self, camera: Camera) -> Pose:
        roll_rad = radians(self._dji_number("GimbalRollDegree"))
        pitch_rad = radians(self._dji_number("GimbalPitchDegree"))
        yaw_rad = radians(self._dji_number("GimbalYawDegree"))
        if roll_rad == pitch_rad == yaw_rad == 0:
            raise NoPose("the photo's gimbal angles are all zero, as cameras write them when they do not know")
        self._check_upright(camera)
        latitude, longitude = self._position()
        height_m = self._dji_number("RelativeAltitude")

        # Without RTK, the absolute altitude may be a barometer's, and tens of metres off.
        has_rtk = self._xmp.get("RtkFlag") == _RTK_FIXED
        altitude = Altitude(self._dji_number("AbsoluteAltitude"), "ellipsoid", _RTK_DEVIATION_M) if has_rtk else None
        has_laser_range = self._xmp.get("LRFStatus") == "Normal"
        return Pose(
            latitude=latitude,
            longitude=longitude,
            height_m=height_m,
            rotation=from_angles(roll_rad, pitch_rad, yaw_rad),
            deviations=Deviations(
                horizontal_m=_RTK_DEVIATION_M if has_rtk else USUAL_FIX_DEVIATION_M,
                height_m=HEIGHT_DEVIATION_M,
                tilt_rad=camera.tilt_deviation_rad,
                heading_rad=camera.heading_deviation_rad,
            ),
            altitude=altitude,
            laser_range_m=self._dji_number("LRFTargetDistance") if has_laser_range else None,
        )

    def lens_fields(self) -> dict[str, Any]:
        """The lens's fields of a Camera: from DewarpData, else CalibratedFocalLength, else the EXIF focal length."""
        zoom = self._checked_zoom()
        scale = self._scale_from_original()
        dewarp_numbers = _NUMBER.findall(self._xmp.get("DewarpData", "").rpartition(";")[2])  # they follow a date
        is_still_distorted = self._xmp.get("DewarpFlag") == "0"
        if is_still_distorted and len(dewarp_numbers) == _DEWARP_NUMBER_COUNT:
            return self._distorted_lens_fields([float(number) for number in dewarp_numbers], scale)

        focal_px = float(self._xmp.get("CalibratedFocalLength", 0)) * scale
        focal_error = None
        if not focal_px:
            focal_px = self._exif_focal_px()
            focal_error = _CROPPED_FOCAL_ERROR if self._has_aspect(16 / 9) else _ROUNDED_FOCAL_ERROR
        if zoom > 1:
            focal_px *= zoom
            focal_error = _ZOOMED_FOCAL_ERROR
        return {"size_wh": self._size_wh, "focal_xy_px": (focal_px, focal_px), "focal_error": focal_error}

    def _check_upright(self, camera: Camera) -> None:
        if self._exif.get(_ORIENTATION, 1) > 1:
            raise NoPose("the photo has been turned or mirrored, so its gimbal angles may not fit; use the original")
        # Windows Photo Viewer, for one, turns the pixels and leaves the orientation as it was.
        is_edited = not _CAMERA_SOFTWARE.fullmatch(self._exif_text(_SOFTWARE))
        if is_edited and not camera.edited_photos_are_upright:
            raise NoPose(
                "the photo was saved by another program than the camera, which may have turned it; use the original, "
                "or set edited_photos_are_upright = true in a camera file"
            )

    def _position(self) -> tuple[float, float]:
        latitude = self._gps_degrees(_GPS_LATITUDE, _GPS_LATITUDE_REF, negative_ref="S")
        longitude = self._gps_degrees(_GPS_LONGITUDE, _GPS_LONGITUDE_REF, negative_ref="W")
        is_on_earth = abs(latitude) <= 90 and abs(longitude) <= 180  # False for NaN
        if latitude == longitude == 0 or not is_on_earth:
            raise NoPose("the photo was taken without a position fix")
        return latitude, longitude

    def _checked_zoom(self) -> float:
        """The digital zoom, or 1.

        Zoom crops the sensor, yet the other tags still describe all of it. Only thermal cameras state it reliably.
        """
        zoom = float(self._exif.get(_DIGITAL_ZOOM_RATIO, 1))
        is_zoomed = zoom > 1  # some cameras write NaN or 0
        is_thermal = self._has_aspect(5 / 4) or self._size_wh in _FLIR_SIZES_WH
        is_cropped = not any(self._has_aspect(aspect) for aspect in (4 / 3, 3 / 2, 16 / 9))
        if not is_thermal and (is_zoomed or is_cropped):
            raise NoPose(
                f"the photo is cropped or zoomed, so its tags do not give its field of view; add {option('camera')}"
            )
        return zoom if is_zoomed else 1.0

    def _scale_from_original(self) -> float:
        """Under 1 if the photo has been shrunk. The calibration's tags are then still in the original's pixels."""
        original_centre_x = float(self._xmp.get("CalibratedOpticalCenterX", 0))
        if not original_centre_x:
            return 1.0
        return self._size_wh[0] / 2 / original_centre_x

    def _distorted_lens_fields(self, dewarp_numbers: list[float], scale: float) -> dict[str, Any]:
        width, height = self._size_wh
        focal_x, focal_y, offset_x, offset_y = (number * scale for number in dewarp_numbers[:4])
        return {
            "size_wh": (width, height),
            "focal_xy_px": (focal_x, focal_y),
            "center_xy_px": (width / 2 + offset_x, height / 2 + offset_y),
            "distortion": tuple(dewarp_numbers[4:]),
        }

    def _exif_focal_px(self) -> float:
        is_flir = self._exif_text(_MODEL) in _FLIR_MODELS and self._size_wh in _FLIR_SIZES_WH
        if is_flir and self._exif.get(_FOCAL_LENGTH_MM):
            return float(self._exif[_FOCAL_LENGTH_MM]) / _FLIR_PIXEL_MM
        if not self._exif.get(_FOCAL_LENGTH_IN_35_MM_FILM):
            raise NoPose(f"the photo states no focal length; add {option('camera')}")
        # The 35 mm figure is for the whole sensor's diagonal.
        sensor_width, sensor_height = self._whole_sensor_wh()
        return float(self._exif[_FOCAL_LENGTH_IN_35_MM_FILM]) * hypot(sensor_width, sensor_height) / _FILM_DIAGONAL_MM

    def _whole_sensor_wh(self) -> tuple[float, float]:
        """In the photo's pixels. A 16:9 photo of an unknown sensor is taken to have the whole width of a 4:3 one."""
        if self._size_wh in _WHOLE_SENSOR_WH:
            return _WHOLE_SENSOR_WH[self._size_wh]
        width, height = self._size_wh
        if self._has_aspect(16 / 9):
            return width, width * 3 / 4
        return width, height

    def _has_aspect(self, aspect: float) -> bool:
        width, height = self._size_wh
        return abs(width / height - aspect) < _ASPECT_TOLERANCE

    def _exif_text(self, tag: int) -> str:
        return str(self._exif.get(tag, "")).strip("\0 ")

    def _dji_number(self, name: str) -> float:
        value = float(self._xmp.get(name, "nan"))
        if not isfinite(value):
            raise NoPose(f"the photo has no drone-dji:{name} tag; use the DJI camera's own file")
        return value

    def _gps_degrees(self, tag: int, ref_tag: int, negative_ref: str) -> float:
        if tag not in self._gps or ref_tag not in self._gps:
            raise NoPose("the photo has no GPS tags; use the DJI camera's own file")
        degrees, minutes, seconds = map(float, self._gps[tag])
        magnitude = degrees + minutes / 60 + seconds / 3600
        return -magnitude if str(self._gps[ref_tag]).startswith(negative_ref) else magnitude


def is_dji_photo(path: Path) -> bool:
    try:
        with open_header(path) as image:
            return bool(_dji_tags(image))
    except (*HEADER_ERRORS, InputError):
        return False


def read_photo(path: Path, camera: Camera | None) -> tuple[Pose, Camera]:
    """The photo's pose, and `camera` with the photo's lens. If `camera` has a lens of its own, that one stays."""
    if camera is None:
        camera = _DEFAULT_CAMERA
    try:
        photo = Photo(path)
        pose = photo.pose(camera)
        if not camera.has_lens:
            camera = camera.with_lens(photo.lens_fields())
    except (*HEADER_ERRORS, InputError) as error:
        raise NoPose("the photo's tags are damaged") from error
    return pose, camera


def _dji_tags(image: Any) -> dict[str, str]:
    xmp = image.info.get("xmp", b"")
    text = xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp)
    return dict(_DJI_TAG.findall(text))
