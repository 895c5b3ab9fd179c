"""Results as a pipeline would hand them to a writer."""

import itertools

import numpy as np

from aeroedge import Detections, Frame, Result
from aeroedge.core.stamp import Stamp
from aeroedge.tracking.ledger import Ledger
from tests.support.aircraft import HOME
from tests.support.pictures import scene


def photo_result(class_names, count, source="photo.jpg", placed=True):
    """Object n has class n modulo their number, and is less sure than the one before."""
    rng, frame = np.random.default_rng(0), Frame((scene(),), source=source)
    corners, class_id = rng.uniform(0, 150, (count, 2)), np.arange(count) % len(class_names)
    places = (HOME + rng.uniform(0, 0.01, (count, 2))).T if placed else (None, None)
    found = Detections(np.hstack([corners, corners + 12]), np.linspace(0.9, 0.3, count), class_id, False, None, *places)
    ledger, stamp = Ledger("photo", class_names, itertools.count(1), keeps_crops=True), Stamp.of(frame)
    result = Result("photo", frame, stamp, found, class_names, ledger.update(frame, stamp, found, 0))
    ledger.take_gone()
    return result
