"""Generated flights over a road grid, with exact boxes. They let the demo and the tests run with no outside data.

A seed must always give the same pixels, so the random numbers must be drawn in the same order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.files import whole_file
from aeroedge.data.formats.yolo import write_labels
from aeroedge.video.outputs.pictures import write_image

CLASS_NAMES = ("car", "truck")

# Lengths are in pixels, and speeds in pixels a frame.
_CAMERA_VELOCITY_XY = np.array([2, 1])

_ROAD_SPACING = 160
_ROAD_HALF_WIDTH = 22
_DASH_LENGTH = 12  # of the centre line; the gaps are as long
_LANE_OFFSET = 11  # from the centre line
_LANE_SPEEDS = (-3, -2, 2, 3)

_SLOT_LENGTH = 80  # a lane is cut into slots, each of which may hold a vehicle
_OCCUPIED_SHARE = 0.45
_TRUCK_SHARE = 0.3
_VEHICLE_LENGTH_WIDTH = np.array([(20, 10), (40, 14)])  # by class
_CAB_LENGTH = 10

_FIELD_SIDE = 48
_AREA_PER_DISTRACTOR = 3000
_TREE_SHARE = 0.7  # the other distractors are roofs
_DISTRACTOR_SHADOW_OFFSET = 3

_ASPHALT_GREY = 115
_GLASS_GREY = 25
_DASH_GREY = 220
_PAINT_LEVELS = (40, 80, 190, 240)  # each channel of a vehicle's colour is one of these
_FIELD_BGR = (70, 125, 100)
_TREE_BGR = (45, 90, 55)
_ROOF_BGR = (130, 135, 160)
_SHADOW_BGR = (40, 55, 45)


@dataclass(frozen=True, eq=False)
class Scene:
    image: np.ndarray  # (height, width, 3) uint8 BGR
    xyxy: np.ndarray  # (n, 4) float32: vehicles whose centres are in view, clipped to the image
    class_id: np.ndarray  # (n,) int32
    vehicle_id: np.ndarray  # (n,): the same in every frame of a flight


class _Roads(NamedTuple):
    """Where the centre lines are."""

    vertical_x: np.ndarray
    horizontal_y: np.ndarray


class _Vehicle(NamedTuple):
    start_xy: tuple[int, int]  # of its centre
    velocity_xy: tuple[int, int]
    half_size_xy: tuple[int, int]
    class_id: int


def generate_flight(frame_count: int, size_hw: tuple[int, int], seed: int) -> Iterator[Scene]:
    """A camera that looks straight down and drifts over traffic."""
    rng = np.random.default_rng(seed)
    height, width = size_hw
    world_wh = np.array([width, height]) + _CAMERA_VELOCITY_XY * frame_count
    roads = _Roads(vertical_x=_road_positions(rng, world_wh[0]), horizontal_y=_road_positions(rng, world_wh[1]))
    ground = _draw_ground(rng, world_wh, roads)
    vehicles = _place_vehicles(rng, world_wh, roads)
    sprites = [_draw_sprite(rng, vehicle) for vehicle in vehicles]

    start_xy = np.array([vehicle.start_xy for vehicle in vehicles], int).reshape(-1, 2)
    velocity_xy = np.array([vehicle.velocity_xy for vehicle in vehicles], int).reshape(-1, 2)
    half_size_xy = np.array([vehicle.half_size_xy for vehicle in vehicles], int).reshape(-1, 2)
    class_id = np.array([vehicle.class_id for vehicle in vehicles], np.int32)

    for index in range(frame_count):
        camera_xy = _CAMERA_VELOCITY_XY * index
        left, top = camera_xy
        image = ground[top : top + height, left : left + width].copy()

        # A vehicle that leaves the world comes back on the other side, under a new id.
        wraps, centres = np.divmod(start_xy + velocity_xy * index, world_wh)
        vehicle_id = np.arange(len(vehicles)) + len(vehicles) * wraps.sum(axis=1)
        centres -= camera_xy

        corners = centres - half_size_xy
        xyxy = np.hstack([corners, centres + half_size_xy]).clip(0, (width, height, width, height))
        for sprite, corner_xy, visible_xyxy in zip(sprites, corners, xyxy, strict=True):
            _paste(image, sprite, corner_xy, visible_xyxy)
        in_view = ((centres >= 0) & (centres < (width, height))).all(axis=1)
        yield Scene(image, xyxy[in_view].astype(np.float32), class_id[in_view], vehicle_id[in_view])


def write_scenes(folder: Path, count: int, size_hw: tuple[int, int], first_seed: int) -> None:
    """A frame from each of `count` flights, as a YOLO dataset."""
    for seed in range(first_seed, first_seed + count):
        scene = next(generate_flight(1, size_hw, seed))
        write_image(folder / f"scene{seed}.jpg", scene.image)
        write_labels(folder / f"scene{seed}.txt", scene.xyxy, scene.class_id, size_hw)
    with whole_file(folder / "classes.txt") as draft:
        draft.write_text("\n".join(CLASS_NAMES) + "\n")


def _road_positions(rng: np.random.Generator, world_side: int) -> np.ndarray:
    first = rng.integers(30, _ROAD_SPACING)
    return np.arange(first, world_side, _ROAD_SPACING)


def _draw_ground(rng: np.random.Generator, world_wh: np.ndarray, roads: _Roads) -> np.ndarray:
    """(height, width, 3) uint8 BGR: all that does not move."""
    cv2 = require("cv2", "opencv")
    width, height = world_wh.tolist()
    fields = rng.normal(_FIELD_BGR, scale=22, size=(height // _FIELD_SIDE + 2, width // _FIELD_SIDE + 2, 3))
    ground = cv2.resize(fields.astype(np.float32), (width, height))
    for _ in range(width * height // _AREA_PER_DISTRACTOR):
        _draw_distractor(ground, rng, world_wh)
    _draw_horizontal_roads(ground.transpose(1, 0, 2), roads.vertical_x)
    _draw_horizontal_roads(ground, roads.horizontal_y)
    grain = rng.normal(0, scale=4, size=(height, width, 1))
    return (ground + grain).clip(0, 255).astype(np.uint8)


def _draw_distractor(ground: np.ndarray, rng: np.random.Generator, world_wh: np.ndarray) -> None:
    """A tree or a roof, about as large as a vehicle, over its shadow."""
    cv2 = require("cv2", "opencv")
    position_xy = rng.integers(world_wh)
    size_wh = rng.integers(12, 44, size=2)
    shadow_xy = position_xy + _DISTRACTOR_SHADOW_OFFSET
    if rng.random() < _TREE_SHARE:
        colour = rng.normal(_TREE_BGR, scale=10).tolist()
        radius = int(size_wh[0] // 3)
        cv2.circle(ground, shadow_xy.tolist(), radius, _SHADOW_BGR, cv2.FILLED)
        cv2.circle(ground, position_xy.tolist(), radius, colour, cv2.FILLED)
    else:
        colour = rng.normal(_ROOF_BGR, scale=25).tolist()
        cv2.rectangle(ground, shadow_xy.tolist(), (shadow_xy + size_wh).tolist(), _SHADOW_BGR, cv2.FILLED)
        cv2.rectangle(ground, position_xy.tolist(), (position_xy + size_wh).tolist(), colour, cv2.FILLED)


def _draw_horizontal_roads(ground: np.ndarray, centre_rows: np.ndarray) -> None:
    is_dash = np.arange(ground.shape[1]) % (2 * _DASH_LENGTH) < _DASH_LENGTH
    for row in centre_rows:
        ground[row - _ROAD_HALF_WIDTH : row + _ROAD_HALF_WIDTH] = _ASPHALT_GREY
        ground[row, is_dash] = _DASH_GREY


def _place_vehicles(rng: np.random.Generator, world_wh: np.ndarray, roads: _Roads) -> list[_Vehicle]:
    world_width, world_height = world_wh
    vehicles = []
    for lane_x in _lanes_of(roads.vertical_x):
        vehicles += [_transposed(vehicle) for vehicle in _fill_horizontal_lane(rng, lane_x, world_height)]
    for lane_y in _lanes_of(roads.horizontal_y):
        vehicles += _fill_horizontal_lane(rng, lane_y, world_width)
    return vehicles


def _lanes_of(centre_lines: np.ndarray) -> np.ndarray:
    return np.concatenate([centre_lines - _LANE_OFFSET, centre_lines + _LANE_OFFSET])


def _fill_horizontal_lane(rng: np.random.Generator, y: int, lane_length: int) -> list[_Vehicle]:
    """A lane has one speed, so that no vehicle runs into another."""
    speed = int(rng.choice(_LANE_SPEEDS))
    first_x = int(rng.integers(_SLOT_LENGTH))
    vehicles = []
    for x in range(first_x, lane_length, _SLOT_LENGTH):
        if rng.random() < _OCCUPIED_SHARE:
            is_truck = rng.random() < _TRUCK_SHARE
            class_id = CLASS_NAMES.index("truck" if is_truck else "car")
            length, width = _VEHICLE_LENGTH_WIDTH[class_id]
            half_size_xy = (length // 2, width // 2)
            vehicles.append(_Vehicle((x, y), velocity_xy=(speed, 0), half_size_xy=half_size_xy, class_id=class_id))
    return vehicles


def _transposed(vehicle: _Vehicle) -> _Vehicle:
    """With x and y swapped."""
    return _Vehicle(vehicle.start_xy[::-1], vehicle.velocity_xy[::-1], vehicle.half_size_xy[::-1], vehicle.class_id)


def _draw_sprite(rng: np.random.Generator, vehicle: _Vehicle) -> np.ndarray:
    """A vehicle from above. It is drawn heading right, and then turned to its heading."""
    length, width = _VEHICLE_LENGTH_WIDTH[vehicle.class_id]
    paint_bgr, cargo_bgr = rng.choice(_PAINT_LEVELS, size=(2, 3))
    sprite = np.full((width, length, 3), paint_bgr, np.uint8)
    if CLASS_NAMES[vehicle.class_id] == "truck":
        sprite[:, :-_CAB_LENGTH] = cargo_bgr
        sprite[:, -_CAB_LENGTH] = _GLASS_GREY  # the gap behind the cab
        sprite[2:-2, -4:-2] = _GLASS_GREY  # the windscreen
    else:
        sprite[1:-1, 3:5] = _GLASS_GREY  # the rear window
        sprite[1:-1, -8:-5] = _GLASS_GREY  # the windscreen
    sprite[[0, 0, -1, -1], [0, -1, 0, -1]] = _ASPHALT_GREY  # rounds the four corners

    velocity_x, velocity_y = vehicle.velocity_xy
    if velocity_x < 0 or velocity_y < 0:
        sprite = sprite[:, ::-1]
    if velocity_y != 0:
        sprite = sprite.transpose(1, 0, 2)
    return sprite


def _paste(image: np.ndarray, sprite: np.ndarray, corner_xy: np.ndarray, visible_xyxy: np.ndarray) -> None:
    """Draw the visible part of a sprite whose top left corner is at `corner_xy`, over its shadow."""
    x1, y1, x2, y2 = visible_xyxy
    if x2 <= x1 or y2 <= y1:
        return
    left, top = corner_xy
    image[y1 + 1 : y2 + 2, x1 + 1 : x2 + 2] //= 2
    image[y1:y2, x1:x2] = sprite[y1 - top : y2 - top, x1 - left : x2 - left]
