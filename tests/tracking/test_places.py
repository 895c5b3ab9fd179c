"""An object's place, and standing objects that are seen again."""

import itertools

import numpy as np
import pytest

from aeroedge import Detections
from aeroedge.core.earth import metres_from
from aeroedge.core.stamp import Stamp
from aeroedge.tracking import ledger
from aeroedge.tracking.ledger import Ledger
from tests.support.aircraft import HOME, moved


class Flight:
    def __init__(self):
        self.ledger, self.gone = Ledger("camera", ["car", "person"], itertools.count(1), keeps_crops=False), []

    def update(self, places_m, time_s=None, ids=None, error_m=5.0, class_id=0):
        count = len(places_m)
        latitude, longitude = np.reshape([moved(*place) for place in places_m], (count, 2)).T
        columns = np.tile([0.0, 0, 9, 9], (count, 1)), np.full(count, 0.8), np.full(count, class_id)
        ids = None if ids is None else np.array(ids, int)
        found = Detections(*columns, False, ids, latitude, longitude, error_m=np.full(count, error_m))
        objects = self.ledger.update(None, Stamp(0, "a", time_s, None, 0, 0.0), found, time_s or 0.0)
        self.gone += self.ledger.take_gone(time_s or 0.0)
        return objects


def place_m(one):
    return metres_from(HOME, one.latitude, one.longitude)


def test_a_standing_objects_place_leans_to_its_better_sightings_and_a_moving_ones_is_one_that_it_had():
    flight = Flight()
    flight.update([(0, 0), (0, 100)], 0, [1, 2], error_m=2)
    flight.update([(10, 0), (0, 110)], 1, [1, 2], error_m=20)
    standing, moving = flight.update([(1, 0), (0, 120)], 2, [1, 2], error_m=2)
    assert place_m(standing) == pytest.approx((0.55, 0), abs=0.01) and 2 < standing.error_m < 2.2
    assert place_m(moving) == pytest.approx((0, 100), abs=0.5) and moving.error_m == 2


def photographed_car_park(rng):
    """The flight, and the ids that each car was given. Each photo misses a tenth of them, and is off as a whole."""
    flight, ids_of = Flight(), {}
    cars_m = np.array([(north, east) for north in range(0, 120, 12) for east in np.arange(0, 30, 2.7)])
    cars_m = cars_m[rng.random(len(cars_m)) < 0.6]
    for middle_m in range(0, 120, 15):
        seen = np.flatnonzero((np.abs(cars_m[:, 0] - middle_m) < 25) & (rng.random(len(cars_m)) < 0.9))
        objects = flight.update(cars_m[seen] + rng.normal(0, 1.5, 2) + rng.normal(0, 0.3, (len(seen), 2)))
        for car, one in zip(seen, objects, strict=True):
            ids_of.setdefault(car, set()).add(one.id)
    return flight, ids_of


def test_parked_cars_in_overlapping_photos_stay_one_point_each_though_the_error_is_over_their_spacing():
    rng, ids_a_car = np.random.default_rng(100), []
    for _ in range(10):
        flight, ids_of = photographed_car_park(rng)
        assert flight.ledger.counts[0] == pytest.approx(len(ids_of), rel=0.05)
        assert not flight.gone and len(flight.ledger.take_gone()) == flight.ledger.counts[0]
        ids_a_car += map(len, ids_of.values())
    assert np.mean(np.equal(ids_a_car, 1)) > 0.9


def test_two_objects_in_one_photo_or_of_two_classes_are_never_one():
    flight = Flight()
    flight.update([(0, 0)])
    assert [one.id for one in flight.update([(0, 1), (0, 2)])] == [1, 2]
    assert [one.id for one in flight.update([(0, 0)], class_id=1) + flight.update([(0, 30)])] == [3, 4]


def stood_and_left():
    flight = Flight()
    for time_s in (0, 0.5, 1):
        (first,) = flight.update([(0, 0)], time_s, [1])
    flight.update([], 20, [])
    return flight, first


def test_a_standing_object_is_the_same_after_an_outage_until_it_is_forgotten():
    flight, first = stood_and_left()
    assert flight.update([(2, 1)], 21, [7]) == [first] and (first.frames, flight.ledger.counts[0]) == (4, 1)
    flight.update([], 30, [])
    assert not flight.gone
    flight.update([], 22 + ledger.REMEMBER_FOR_S, [])
    assert flight.gone == [first] and first.has_gone


def test_one_that_only_passes_a_remembered_object_does_not_carry_it_off():
    flight, first = stood_and_left()
    for step in range(10):
        (passing,) = flight.update([(0, 3 * step)], 21 + step / 2, [7])
    assert passing.id == 7 and flight.ledger.counts[0] == 2
    assert place_m(first) == pytest.approx((0, 0), abs=0.01)
    assert sorted(one.id for one in flight.ledger.take_gone()) == [1, 7]


def test_only_so_many_objects_are_remembered(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_REMEMBERED", 3)
    flight = Flight()
    for step in range(5):
        flight.update([(100 * step, 0)])
    assert [one.id for one in flight.gone] == [1, 2]
