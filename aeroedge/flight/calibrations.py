"""A lens's calibration, as OpenCV, ROS and Kalibr save it."""

from pathlib import Path
from typing import Any

from aeroedge.core.errors import InputError, first_line, require

SUFFIXES = (".yaml", ".yml", ".xml", ".json")
MAX_BYTES = 20_000_000  # generous, since OpenCV's own tool saves every corner that it found

# What ROS and Kalibr call OpenCV's two distortion models.
_FISHEYE_MODELS = ("equidistant", "equi", "fisheye")
_PLAIN_MODELS = ("plumb_bob", "rational_polynomial", "radtan", "none")


def read_calibration(path: Path, camera_name: str | None = None) -> dict[str, Any]:
    """The lens's fields of a Camera. `camera_name` chooses among the cameras of a Kalibr file."""
    yaml = require("yaml", "flight")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} has over {MAX_BYTES:,} bytes, so it is no calibration.")
        text = path.read_text(encoding="utf-8-sig").strip()
        if "opencv-matrix" in text:
            return _from_opencv(text)
        # Kalibr's files are often given OpenCV's first line, which is not valid YAML.
        document = yaml.safe_load(text.removeprefix("%YAML:1.0"))
        if "camera_matrix" in document:
            return _from_ros(document)
        return _from_kalibr(document, path, camera_name)
    except InputError:
        raise
    except Exception as error:  # from the file, from either parser, or from a field that is missing or of another type
        raise InputError(
            f"Cannot read the calibration {path}: {type(error).__name__}, {first_line(error)}. "
            "Give the file that OpenCV, ROS's camera_calibration or Kalibr saved, with the image's size in it."
        ) from error


def _from_opencv(text: str) -> dict[str, Any]:
    cv2 = require("cv2", "opencv")
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    matrix = storage.getNode("camera_matrix").mat().ravel()
    distortion = storage.getNode("distortion_coefficients").mat().ravel()
    width = storage.getNode("image_width")
    height = storage.getNode("image_height")
    if width.empty() or height.empty():
        raise KeyError("image_width or image_height")
    fisheye_flag = storage.getNode("fisheye_model")
    return _lens_fields(
        size_wh=(width.real(), height.real()),
        intrinsics=_intrinsics_of(matrix),
        distortion=distortion,
        is_fisheye=not fisheye_flag.empty() and bool(fisheye_flag.real()),
    )


def _from_ros(document: dict[str, Any]) -> dict[str, Any]:
    matrix = document["camera_matrix"]["data"]
    distortion = document["distortion_coefficients"]["data"]
    return _lens_fields(
        size_wh=(document["image_width"], document["image_height"]),
        intrinsics=_intrinsics_of(matrix),
        distortion=distortion,
        is_fisheye=_is_fisheye(document.get("distortion_model", "plumb_bob")),
    )


def _from_kalibr(document: dict[str, Any], path: Path, camera_name: str | None) -> dict[str, Any]:
    names = [key for key, value in document.items() if isinstance(value, dict) and "intrinsics" in value]
    if not names:
        raise KeyError("camera_matrix or intrinsics")
    if not camera_name and len(names) == 1:
        camera_name = names[0]
    if camera_name is None or camera_name not in names:
        raise InputError(
            f'{path} holds {", ".join(names)}. Name one in the camera file: calibration = "{path.name}#{names[0]}"'
        )

    camera = document[camera_name]
    projection = camera.get("camera_model", "pinhole")
    if projection != "pinhole":
        raise InputError(f"{path} has the camera model {projection}. Calibrate with pinhole-equi or pinhole-radtan.")
    is_fisheye = _is_fisheye(camera["distortion_model"])
    return _lens_fields(
        size_wh=camera["resolution"],
        intrinsics=camera["intrinsics"],
        distortion=camera.get("distortion_coeffs", ()),
        is_fisheye=is_fisheye,
    )


def _is_fisheye(model: str) -> bool:
    if model not in _FISHEYE_MODELS + _PLAIN_MODELS:
        raise InputError(
            f"The distortion model {model!r} is not known. Calibrate with OpenCV's plain or fisheye model."
        )
    return model in _FISHEYE_MODELS


def _intrinsics_of(matrix: Any) -> tuple[float, float, float, float]:
    """fx, fy, cx and cy, from the nine numbers of a camera matrix, row by row."""
    return matrix[0], matrix[4], matrix[2], matrix[5]


def _lens_fields(size_wh: Any, intrinsics: Any, distortion: Any, is_fisheye: bool) -> dict[str, Any]:
    focal_x, focal_y, centre_x, centre_y = map(float, intrinsics)
    width, height = map(int, size_wh)
    return {
        "size_wh": (width, height),
        "focal_xy_px": (focal_x, focal_y),
        "center_xy_px": (centre_x, centre_y),
        "distortion": tuple(map(float, distortion)),
        "fisheye": is_fisheye,
    }
