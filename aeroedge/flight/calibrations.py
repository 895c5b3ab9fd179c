"""A lens's calibration, as OpenCV, ROS and Kalibr save it."""

from pathlib import Path
from typing import Any

from aeroedge.core.errors import InputError, first_line, require

SUFFIXES = (".yaml", ".yml", ".xml", ".json")
MAX_BYTES = 20_000_000  # OpenCV's own tool saves every corner that it found
_FISHEYE_MODELS, _PLAIN_MODELS = (
    ("equidistant", "equi", "fisheye"),
    ("plumb_bob", "rational_polynomial", "radtan", "none"),
)


def read_calibration(path: Path, name: str | None = None) -> dict[str, Any]:
    """Fields of a Camera. `name` chooses among the cameras of a Kalibr file."""
    yaml = require("yaml", "flight")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} has over {MAX_BYTES:,} bytes, so it is no calibration.")
        text = path.read_text(encoding="utf-8-sig").strip()
        if "opencv-matrix" in text:
            return _of_opencv(text)
        # Kalibr's files are often given OpenCV's first line, which is not valid YAML.
        written = yaml.safe_load(text.removeprefix("%YAML:1.0"))
        return _of_ros(written) if "camera_matrix" in written else _of_kalibr(written, path, name)
    except InputError:
        raise
    except Exception as error:  # of the file, of two parsers, or of a field that is missing or of another kind
        raise InputError(
            f"Cannot read the calibration {path}: {type(error).__name__}, {first_line(error)}. "
            "Give the file that OpenCV, ROS's camera_calibration or Kalibr saved, with the image's size in it."
        ) from error


def _of_opencv(text: str) -> dict[str, Any]:
    cv2 = require("cv2", "opencv")
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    matrix, distortion = (storage.getNode(key).mat().ravel() for key in ("camera_matrix", "distortion_coefficients"))
    width, height, is_fisheye = (storage.getNode(key) for key in ("image_width", "image_height", "fisheye_model"))
    if width.empty() or height.empty():
        raise KeyError("image_width or image_height")
    return _lens(
        (width.real(), height.real()),
        matrix[[0, 4, 2, 5]],
        distortion,
        not is_fisheye.empty() and bool(is_fisheye.real()),
    )


def _of_ros(written: dict[str, Any]) -> dict[str, Any]:
    matrix, distortion = (written[key]["data"] for key in ("camera_matrix", "distortion_coefficients"))
    size_wh, model = (written["image_width"], written["image_height"]), written.get("distortion_model", "plumb_bob")
    return _lens(size_wh, [matrix[index] for index in (0, 4, 2, 5)], distortion, _is_fisheye(model))


def _of_kalibr(written: dict[str, Any], path: Path, name: str | None) -> dict[str, Any]:
    names = [key for key, value in written.items() if isinstance(value, dict) and "intrinsics" in value]
    if not names:
        raise KeyError("camera_matrix or intrinsics")
    if name not in names and (name or len(names) > 1):
        raise InputError(
            f'{path} holds {", ".join(names)}. Name one in the camera file: calibration = "{path.name}#{names[0]}"'
        )
    camera = written[name or names[0]]
    if (projection := camera.get("camera_model", "pinhole")) != "pinhole":
        raise InputError(f"{path} has the camera model {projection}. Calibrate with pinhole-equi or pinhole-radtan.")
    is_fisheye = _is_fisheye(camera["distortion_model"])
    return _lens(camera["resolution"], camera["intrinsics"], camera.get("distortion_coeffs", ()), is_fisheye)


def _is_fisheye(model: str) -> bool:
    if model not in (*_FISHEYE_MODELS, *_PLAIN_MODELS):
        raise InputError(
            f"The distortion model {model!r} is not known. Calibrate with OpenCV's plain or fisheye model."
        )
    return model in _FISHEYE_MODELS


def _lens(size_wh: Any, intrinsics: Any, distortion: Any, is_fisheye: bool) -> dict[str, Any]:
    focal_x, focal_y, centre_x, centre_y = map(float, intrinsics)
    width, height = map(int, size_wh)
    return {
        "size_wh": (width, height),
        "focal_xy_px": (focal_x, focal_y),
        "center_xy_px": (centre_x, centre_y),
        "distortion": tuple(map(float, distortion)),
        "fisheye": is_fisheye,
    }
