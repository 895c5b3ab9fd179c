"""Generated flights over a road grid, with exact boxes. They let the demo and the tests run with no outside data."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.files import whole_file
from aeroedge.data.formats.yolo import write_labels
from aeroedge.video.outputs.pictures import write_image

CLASS_NAMES = ("car", "truck")
_VEHICLE_LENGTH_WIDTH = np.array([(20, 10), (40, 14)])  # by class, in pixels
_BLOCK, _ROAD_HALF_WIDTH, _LANE_OFFSET, _GAP = 160, 22, 11, 80
_ASPHALT, _GLASS = 115, 25
_CAMERA_STEP_XY = (2, 1)  # pixels a frame


@dataclass(frozen=True, eq=False)
class Scene:
    image: np.ndarray  # (height, width, 3) uint8 BGR
    xyxy: np.ndarray  # (n, 4) float32: vehicles whose centres are in view, clipped to the image
    class_id: np.ndarray  # (n,) int32
    vehicle_id: np.ndarray  # (n,): the same in every frame of a flight


def generate_flight(frame_count: int, size_hw: tuple[int, int], seed: int) -> Iterator[Scene]:
    """A camera that looks straight down and drifts over traffic."""
    rng = np.random.default_rng(seed)
    height, width = size_hw
    world_xy = np.array([width, height]) + np.multiply(_CAMERA_STEP_XY, frame_count)
    roads = [np.arange(rng.integers(30, _BLOCK), side, _BLOCK) for side in world_xy]  # their x, then their y
    ground = _ground(rng, world_xy, roads)
    start, velocity, half_size, class_id = _traffic(rng, world_xy, roads)
    sprites = [_sprite(rng, *vehicle) for vehicle in zip(class_id, velocity, strict=True)]
    for index in range(frame_count):
        left, top = camera = np.multiply(_CAMERA_STEP_XY, index)
        image = ground[top : top + height, left : left + width].copy()
        laps, centres = np.divmod(start + velocity * index, world_xy)
        centres -= camera
        vehicle_id = np.arange(len(start)) + len(start) * laps.sum(axis=1)  # one that comes round again is another
        xyxy = np.hstack([centres - half_size, centres + half_size]).clip(0, (width, height) * 2)
        for (x1, y1, x2, y2), (x, y), sprite in zip(xyxy, centres - half_size, sprites, strict=True):
            if x2 > x1 and y2 > y1:
                image[y1 + 1 : y2 + 2, x1 + 1 : x2 + 2] //= 2  # its shadow
                image[y1:y2, x1:x2] = sprite[y1 - y : y2 - y, x1 - x : x2 - x]
        seen = ((centres >= 0) & (centres < (width, height))).all(axis=1)
        yield Scene(image, xyxy[seen].astype(np.float32), class_id[seen].astype(np.int32), vehicle_id[seen])


def write_scenes(folder: Path, count: int, size_hw: tuple[int, int], first_seed: int) -> None:
    """A frame from each of `count` flights, as a YOLO dataset."""
    for seed in range(first_seed, first_seed + count):
        scene = next(generate_flight(1, size_hw, seed))
        write_image(folder / f"scene{seed}.jpg", scene.image)
        write_labels(folder / f"scene{seed}.txt", scene.xyxy, scene.class_id, size_hw)
    with whole_file(folder / "classes.txt") as draft:
        draft.write_text("\n".join(CLASS_NAMES) + "\n")


def _sprite(rng: np.random.Generator, class_id: int, velocity: np.ndarray) -> np.ndarray:
    """A vehicle from above. It is drawn heading right, and turned."""
    length, width = _VEHICLE_LENGTH_WIDTH[class_id]
    paint, cargo = rng.choice([40, 80, 190, 240], (2, 3))
    sprite = np.full((width, length, 3), paint, np.uint8)
    if CLASS_NAMES[class_id] == "truck":
        sprite[:, :-10], sprite[:, -10], sprite[2:-2, -4:-2] = cargo, _GLASS, _GLASS
    else:
        sprite[1:-1, 3:5] = sprite[1:-1, -8:-5] = _GLASS
    sprite[[0, 0, -1, -1], [0, -1, 0, -1]] = _ASPHALT
    sprite = sprite[:, :: np.sign(velocity.sum())]
    return sprite if velocity[0] else sprite.transpose(1, 0, 2)


def _ground(rng: np.random.Generator, world_xy: np.ndarray, roads: list[np.ndarray]) -> np.ndarray:
    cv2 = require("cv2", "opencv")
    fields = rng.normal((70, 125, 100), 22, (world_xy[1] // 48 + 2, world_xy[0] // 48 + 2, 3))
    ground = cv2.resize(fields.astype(np.float32), world_xy.tolist())
    for _ in range(world_xy.prod() // 3000):  # roofs and trees, which are about as large as vehicles
        corner, size = rng.integers(world_xy), rng.integers(12, 44, 2)
        is_tree = rng.random() < 0.7
        colour = rng.normal((45, 90, 55) if is_tree else (130, 135, 160), 10 if is_tree else 25).tolist()
        for at, fill in ((corner + 3, (40, 55, 45)), (corner, colour)):
            if is_tree:
                cv2.circle(ground, at.tolist(), int(size[0] // 3), fill, -1)
            else:
                cv2.rectangle(ground, at.tolist(), (at + size).tolist(), fill, -1)
    for across, positions in zip((ground.transpose(1, 0, 2), ground), roads, strict=True):
        for middle in positions:
            across[middle - _ROAD_HALF_WIDTH : middle + _ROAD_HALF_WIDTH] = _ASPHALT
            across[middle, np.arange(across.shape[1]) % 24 < 12] = 220
    return (ground + rng.normal(0, 4, (*ground.shape[:2], 1))).clip(0, 255).astype(np.uint8)


def _traffic(rng: np.random.Generator, world_xy: np.ndarray, roads: list[np.ndarray]) -> list[np.ndarray]:
    """Each vehicle's start (x, y), velocity, half size and class. A lane has one speed, so nobody overtakes."""
    vehicles = []
    for axis, positions in enumerate(roads):
        order = slice(None, None, 1 if axis else -1)  # turns (along, across) into (x, y)
        for lane in np.concatenate([positions - _LANE_OFFSET, positions + _LANE_OFFSET]):
            speed = rng.choice([-3, -2, 2, 3])
            for along in np.arange(rng.integers(_GAP), world_xy[1 - axis], _GAP):
                if rng.random() < 0.45:
                    class_id = int(rng.random() < 0.3)
                    half_size = _VEHICLE_LENGTH_WIDTH[class_id][order] // 2
                    vehicles.append([*[along, lane][order], *[speed, 0][order], *half_size, class_id])
    table = np.array(vehicles, int).reshape(-1, 7)
    return [table[:, :2], table[:, 2:4], table[:, 4:6], table[:, 6]]
