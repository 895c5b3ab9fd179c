"""Short distances on the earth."""

import numpy as np

METRES_PER_DEGREE = 111_200  # of latitude: within 0.6% anywhere


def metres_from(origin: tuple[float, float], latitude: np.ndarray | float, longitude: np.ndarray | float) -> np.ndarray:
    """(..., 2): north and east of a latitude and longitude. The 180th meridian is no edge."""
    east_deg = (np.subtract(longitude, origin[1]) + 180) % 360 - 180
    north_deg = np.subtract(latitude, origin[0])
    east_scale = np.cos(np.radians(origin[0]))  # meridians draw together towards the poles
    return np.stack([north_deg, east_deg * east_scale], axis=-1) * METRES_PER_DEGREE
