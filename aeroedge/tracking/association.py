"""Data association: gate the pairs of a track and an observation, give each a cost, and match them greedily."""

from typing import NamedTuple

import numpy as np

from aeroedge.core.boxes import expand_ranges
from aeroedge.tracking.tracks import Tracks, size_px

# The gate: how far from its prediction a track's object may be found, in object sizes.
_BASE_GATE_SIZES = 0.5  # for a track that was seen a moment ago
_GATE_GROWTH_SIZES_PER_S = 1.5  # while it is unseen, since the object may turn or brake
_NEW_TRACK_GROWTH_SIZES_PER_S = 8  # more growth, divided by the track's hits, since its velocity is not yet known
_MAX_GATE_GROWTH_SIZES = 1.5  # a wider gate would take in the neighbours
_OUT_OF_VIEW_GATE_SIZES = 0.8  # for a lost track outside the frame, so that what else enters there gets a new id
_LOW_SCORE_GATE_SIZES = 0.5  # a box under its threshold is often a false positive

# The largest change of size, as the absolute log of the ratio.
_MAX_SIZE_CHANGE = 0.7  # a factor of 2
_MAX_SIZE_CHANGE_IF_LOST = 0.4  # a factor of 1.5: the position of a lost track says less, so its size must say more

# Costs. A distance of one object size costs 1, and so does a change of size by a factor of e.
_ASPECT_CHANGE_COST = 0.5  # times the absolute log of the change in width over height
_CLASS_CHANGE_COST = 0.2  # small, since detectors confuse similar classes
_LOW_SCORE_COST = 0.7  # so that a track prefers a box over the threshold
# Among tracks that compete for one box, these favour the recently seen, the long and the confirmed.
_UNSEEN_COST_PER_S = 1.0
_MAX_UNSEEN_COST = 0.5
_NEW_TRACK_COST = 0.3  # divided by the track's hits
_TENTATIVE_COST = 0.3


class Matches(NamedTuple):
    """Parallel arrays. Each track and each observation is in them at most once."""

    track_rows: np.ndarray
    observed_rows: np.ndarray
    distance_sizes: np.ndarray  # from the prediction to the observation, in object sizes


def associate(
    tracks: Tracks, observed: Tracks, is_person: np.ndarray, is_lost: np.ndarray, time_s: float, frame_wh: np.ndarray
) -> Matches:
    """Match observations to tracks, whose centres must be predicted already.

    `is_person` is indexed by class, and `is_lost` by track.
    """
    unseen_s = time_s - tracks.last_seen_s
    track_size_px = size_px(tracks.sides)
    gate_sizes = _gate_sizes(tracks, unseen_s, is_lost, frame_wh)
    track_rows, observed_rows = _candidate_pairs(tracks, observed, gate_sizes * track_size_px)

    # From here on, each array has a value for each candidate pair.
    track_sides = tracks.sides[track_rows]
    centre, sides = observed.uncut(observed_rows, track_sides)
    distance_sizes = np.abs(centre - tracks.centre[track_rows]) / track_size_px[track_rows]
    size_change = np.abs(np.log(size_px(sides) / track_size_px[track_rows]))
    aspect_change = np.abs(np.log(sides.real * track_sides.imag / (sides.imag * track_sides.real)))
    track_class = tracks.class_id[track_rows]
    observed_class = observed.class_id[observed_rows]
    is_low_score = observed.relative_score[observed_rows] < 1
    is_track_lost = is_lost[track_rows]

    cost = distance_sizes + size_change + _ASPECT_CHANGE_COST * aspect_change
    cost += _track_costs(tracks, unseen_s)[track_rows]
    cost[track_class != observed_class] += _CLASS_CHANGE_COST
    cost[is_low_score] += _LOW_SCORE_COST

    is_allowed = distance_sizes < gate_sizes[track_rows]
    is_allowed &= is_person[track_class] == is_person[observed_class]
    is_allowed &= size_change < np.where(is_track_lost, _MAX_SIZE_CHANGE_IF_LOST, _MAX_SIZE_CHANGE)
    accepts_low_score = (distance_sizes < _LOW_SCORE_GATE_SIZES) & ~is_track_lost
    is_allowed &= ~is_low_score | accepts_low_score

    by_cost = cost.argsort()
    chosen = _match_greedily(by_cost[is_allowed[by_cost]], track_rows, observed_rows, len(tracks), len(observed))
    return Matches(track_rows[chosen], observed_rows[chosen], distance_sizes[chosen])


def _gate_sizes(tracks: Tracks, unseen_s: np.ndarray, is_lost: np.ndarray, frame_wh: np.ndarray) -> np.ndarray:
    """The radius of each track's gate.

    A track that has left the frame is still predicted, and keeps a narrow gate. So an object that the camera swings
    back to keeps its id.
    """
    growth_sizes_per_s = _GATE_GROWTH_SIZES_PER_S + _NEW_TRACK_GROWTH_SIZES_PER_S / tracks.hits
    gate_sizes = _BASE_GATE_SIZES + np.minimum(unseen_s * growth_sizes_per_s, _MAX_GATE_GROWTH_SIZES)
    gate_sizes[is_lost & ~tracks.are_in_view(frame_wh)] = _OUT_OF_VIEW_GATE_SIZES
    return gate_sizes


def _track_costs(tracks: Tracks, unseen_s: np.ndarray) -> np.ndarray:
    """The part of a pair's cost that depends on the track alone."""
    costs = np.minimum(_UNSEEN_COST_PER_S * unseen_s, _MAX_UNSEEN_COST) + _NEW_TRACK_COST / tracks.hits
    costs[tracks.tracker_id == 0] += _TENTATIVE_COST
    return costs


def _candidate_pairs(tracks: Tracks, observed: Tracks, gate_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The track rows and observed rows of the pairs that may be within the gate. A sort by x avoids trying all pairs.

    Half the track's box is added to the gate, since a cut observation may show only one end of its object.
    """
    range_x_px = gate_px + tracks.sides.real / 2
    range_y_px = gate_px + tracks.sides.imag / 2

    by_x = observed.centre.real.argsort()
    sorted_x = observed.centre.real[by_x]
    starts = sorted_x.searchsorted(tracks.centre.real - range_x_px)
    stops = sorted_x.searchsorted(tracks.centre.real + range_x_px)
    track_rows, sorted_rows = expand_ranges(starts, stops)
    observed_rows = by_x[sorted_rows]

    distance_y_px = np.abs(observed.centre.imag[observed_rows] - tracks.centre.imag[track_rows])
    is_near = distance_y_px < range_y_px[track_rows]
    return track_rows[is_near], observed_rows[is_near]


def _match_greedily(
    pairs_by_cost: np.ndarray, track_rows: np.ndarray, observed_rows: np.ndarray, track_count: int, observed_count: int
) -> np.ndarray:
    """The pairs that greedy matching takes. Pairs are indices into `track_rows` and `observed_rows`.

    To stay vectorised, each round takes every pair that is the cheapest for both its track and its observation.
    """
    chosen = [np.empty(0, np.intp)]
    is_track_free = np.ones(track_count, bool)
    is_observation_free = np.ones(observed_count, bool)
    remaining = pairs_by_cost
    while len(remaining):
        is_best_for_track = _is_first_occurrence(track_rows[remaining], track_count)
        is_best_for_observation = _is_first_occurrence(observed_rows[remaining], observed_count)
        mutual = remaining[is_best_for_track & is_best_for_observation]
        chosen.append(mutual)
        is_track_free[track_rows[mutual]] = False
        is_observation_free[observed_rows[mutual]] = False
        remaining = remaining[is_track_free[track_rows[remaining]] & is_observation_free[observed_rows[remaining]]]
    return np.concatenate(chosen)


def _is_first_occurrence(values: np.ndarray, limit: int) -> np.ndarray:
    """A mask over `values`, which are integers under `limit`."""
    positions = np.arange(len(values))
    first_position = np.empty(limit, np.intp)
    first_position[values[::-1]] = positions[::-1]  # where an index repeats, NumPy keeps the last value written
    return first_position[values] == positions
