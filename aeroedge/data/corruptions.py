"""Bad light and weather, laid over a BGR image. Nothing moves, so its labels still hold.

Lengths scale with the image, so that a corruption is as strong at the network's input whatever the camera.
"""

from collections.abc import Callable

import numpy as np

from aeroedge.core.errors import require

Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_GAMMA = 2.2
_UNITS_PER_LONG_SIDE = 1000  # lengths below are in these units

_LOW_LIGHT_DIVISOR = 16  # four stops
_FULL_WELL_ELECTRONS = 4000  # what a white pixel collects, which sets the shot noise
_READ_NOISE = 0.0005  # as a share of white

_GLARE_BGR = np.array([215, 240, 255], np.float32)
_GLARE_RADIUS = 0.22  # as a share of the long side

_BLUR_LENGTH = 9

_DROPS_PER_SQUARE_UNIT = 0.004
_RAIN_STREAK_LENGTH = 24
_RAIN_STREAK_GAIN = 16  # makes up for spreading each drop along its streak
_RAIN_MAX_OPACITY = 0.8
_RAIN_GREY = 225

_FOG_GRID_HW = (4, 6)  # the density is drawn at this many points, and interpolated between them
_FOG_GREY = 210


def low_light(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Four stops less light, with a sensor's shot and read noise."""
    linear = (image.astype(np.float32) / 255) ** _GAMMA / _LOW_LIGHT_DIVISOR
    noise_std = np.sqrt(linear / _FULL_WELL_ELECTRONS + _READ_NOISE**2)
    linear += noise_std * rng.standard_normal(image.shape, np.float32)
    return _to_uint8(linear.clip(min=0) ** (1 / _GAMMA) * 255)


def glare(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sun in the lens: one saturated patch, and veiling glare over the rest."""
    height, width = image.shape[:2]
    y, x = np.ogrid[:height, :width]
    centre_y, centre_x = rng.uniform(0.2, 0.8, size=2) * (height, width)
    distance = np.hypot(y - centre_y, x - centre_x).astype(np.float32) / max(height, width)
    patch = np.exp(-((distance / _GLARE_RADIUS) ** 2))
    strength = 0.1 + 0.9 * patch
    return _to_uint8(image + strength[..., None] * _GLARE_BGR)


def motion_blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The camera moves by 0.9% of the frame during the exposure."""
    cv2 = require("cv2", "opencv")
    kernel = _line_kernel(_BLUR_LENGTH * _unit_px(image), angle_deg=rng.uniform(0, 180))
    return cv2.filter2D(image, ddepth=-1, kernel=kernel)


def rain(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Slanted streaks under a duller sky."""
    cv2 = require("cv2", "opencv")
    unit_px = _unit_px(image)
    is_drop = rng.random(image.shape[:2], np.float32) < _DROPS_PER_SQUARE_UNIT / unit_px**2
    kernel = _line_kernel(_RAIN_STREAK_LENGTH * unit_px, angle_deg=rng.uniform(65, 115))
    streaks = cv2.filter2D(is_drop.astype(np.float32), ddepth=-1, kernel=kernel) * _RAIN_STREAK_GAIN * unit_px**2
    softened = cv2.GaussianBlur(streaks, ksize=(0, 0), sigmaX=0.6 * unit_px)
    opacity = softened.clip(0, _RAIN_MAX_OPACITY)[..., None]
    overcast = 0.75 * image.astype(np.float32) + 20
    return _to_uint8(overcast * (1 - opacity) + _RAIN_GREY * opacity)


def fog(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Patchy haze, through which 25% to 55% of the light arrives."""
    cv2 = require("cv2", "opencv")
    height, width = image.shape[:2]
    coarse = rng.uniform(0.25, 0.55, size=_FOG_GRID_HW).astype(np.float32)
    transmission = cv2.resize(coarse, (width, height))[..., None]
    return _to_uint8(image * transmission + _FOG_GREY * (1 - transmission))


CORRUPTIONS: dict[str, Corruption] = {
    "low_light": low_light,
    "glare": glare,
    "motion_blur": motion_blur,
    "rain": rain,
    "fog": fog,
}


def _unit_px(image: np.ndarray) -> float:
    return max(image.shape[:2]) / _UNITS_PER_LONG_SIDE


def _line_kernel(length_px: float, angle_deg: float) -> np.ndarray:
    """A kernel that spreads a pixel along an anti-aliased line through its centre."""
    radius = int(length_px / 2) + 1
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    cos = np.cos(np.radians(angle_deg))
    sin = np.sin(np.radians(angle_deg))
    along = abs(x * cos + y * sin)
    across = abs(y * cos - x * sin)
    kernel = (length_px / 2 + 0.5 - along).clip(0, 1) * (1 - across).clip(min=0)
    return (kernel / kernel.sum()).astype(np.float32)


def _to_uint8(values: np.ndarray) -> np.ndarray:
    return (values + 0.5).clip(0, 255).astype(np.uint8)
