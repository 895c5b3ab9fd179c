"""Bad light and weather, laid over a BGR image. Nothing moves, so its labels still hold.

Lengths scale with the image, so that a corruption is as strong at the network's input whatever the camera.
"""

from collections.abc import Callable

import numpy as np

from aeroedge.core.errors import require

Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]
_GAMMA = 2.2
_UNIT = 1000  # lengths are in thousandths of the long side


def low_light(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Four stops less light, with a sensor's shot and read noise."""
    light = (image.astype(np.float32) / 255) ** _GAMMA / 16
    light += np.sqrt(light / 4000 + 0.0005**2) * rng.standard_normal(image.shape, np.float32)
    return _pixels(light.clip(0) ** (1 / _GAMMA) * 255)


def glare(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sun in the lens: one burnt-out patch, and a veil around it."""
    height, width = image.shape[:2]
    y, x = np.ogrid[:height, :width]
    centre_y, centre_x = rng.uniform(0.2, 0.8, 2) * (height, width)
    distance = np.hypot(y - centre_y, x - centre_x).astype(np.float32) / max(height, width)
    light = 0.1 + 0.9 * np.exp(-((distance / 0.22) ** 2))
    return _pixels(image + light[..., None] * np.array([215, 240, 255], np.float32))


def motion_blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The camera moves by 0.9% of the frame during the exposure."""
    return require("cv2", "opencv").filter2D(image, -1, _streak(9 * _unit(image), rng.uniform(0, 180)))


def rain(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Slanted streaks under a duller sky."""
    cv2, unit = require("cv2", "opencv"), _unit(image)
    drops = (rng.random(image.shape[:2], np.float32) < 0.004 / unit**2).astype(np.float32)
    streaks = cv2.filter2D(drops, -1, _streak(24 * unit, rng.uniform(65, 115))) * 16 * unit**2
    cover = cv2.GaussianBlur(streaks, (0, 0), 0.6 * unit).clip(0, 0.8)[..., None]
    return _pixels((0.75 * image.astype(np.float32) + 20) * (1 - cover) + 225 * cover)


def fog(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Patchy haze, through which 25% to 55% of the light arrives."""
    cv2 = require("cv2", "opencv")
    through = cv2.resize(rng.uniform(0.25, 0.55, (4, 6)).astype(np.float32), image.shape[1::-1])[..., None]
    return _pixels(image * through + 210 * (1 - through))


CORRUPTIONS: dict[str, Corruption] = {
    corruption.__name__: corruption for corruption in (low_light, glare, motion_blur, rain, fog)
}


def _unit(image: np.ndarray) -> float:
    return max(image.shape[:2]) / _UNIT


def _streak(length: float, degrees: float) -> np.ndarray:
    """A kernel that spreads a pixel along a line through its centre."""
    reach = int(length / 2) + 1
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    kernel = (length / 2 + 0.5 - abs(x * cos + y * sin)).clip(0, 1) * (1 - abs(y * cos - x * sin)).clip(0)
    return (kernel / kernel.sum()).astype(np.float32)


def _pixels(values: np.ndarray) -> np.ndarray:
    return (values + 0.5).clip(0, 255).astype(np.uint8)
