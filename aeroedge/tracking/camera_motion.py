"""Camera motion between two frames, estimated from box centres. It is the fallback for picture_motion.py.

Points are complex numbers, x + iy, throughout this package. A rotation and a zoom are then one multiplication.
"""

import math
from typing import NamedTuple

import numpy as np

# The least-squares fit. Lengths are in object sizes.
_MIN_SPREAD_SIZES = 10  # points that are less spread out than this say little about rotation and zoom
_OUTLIER_RESIDUAL_SIZES = 1 / 8  # a point with this residual gets half weight: it probably moved on its own

# The vote for a sudden motion. Each bin is one object size wide.
_MAX_VOTERS = 24  # bounds the time: each voter is paired with every detection near it
_MAX_SHIFT_SIZES = 24  # the largest shift that is searched for
_BINS_PER_SIDE = 2 * _MAX_SHIFT_SIZES
_ROTATIONS_RAD = np.radians([0, -1.5, 1.5, -3, 3, -4.5, 4.5, -6, 6])  # those that are tried
_MIN_VOTE_SHARE = 0.4  # of the voters; fewer may agree by chance
_WINNING_MARGIN_VOTES = 0.1  # so that a tie with the present motion changes nothing

# A penalty in votes favours the smaller motion. It lets a lone object jump 4 sizes, and a pair nearly 9.
_PENALTY_PER_SIZE = 1 / 8
_PENALTY_PER_RAD = 25
_SHIFTS_SIZES = np.arange(1 - _MAX_SHIFT_SIZES, _MAX_SHIFT_SIZES)
_SHIFT_PENALTY = _PENALTY_PER_SIZE * np.hypot(*np.meshgrid(_SHIFTS_SIZES, _SHIFTS_SIZES))
_PENALTY = _SHIFT_PENALTY + _PENALTY_PER_RAD * np.abs(_ROTATIONS_RAD)[:, None, None]  # (rotations, y, x)


class Motion(NamedTuple):
    """A similarity transform. The angle of `factor` is its rotation, and the magnitude its zoom."""

    factor: complex = 1
    shift: complex = 0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.factor * points + self.shift

    def then(self, later: "Motion") -> "Motion":
        return Motion(later.factor * self.factor, later.factor * self.shift + later.shift)

    def extrapolated(self, time_ratio: float) -> "Motion":
        """The same motion, kept up for `time_ratio` times as long."""
        if abs(self.factor - 1) < 1e-9:  # a pure shift, for which the formula below divides by zero
            return Motion(1, self.shift * time_ratio)
        factor = self.factor**time_ratio
        return Motion(factor, self.shift * (factor - 1) / (self.factor - 1))


def fit_motion(before: np.ndarray, after: np.ndarray, object_size_px: float) -> Motion:
    """A least-squares fit to matched points, reweighted once against objects that moved on their own."""
    if not len(before):
        return Motion()
    first_fit = _weighted_fit(before, after, np.ones(len(before)), object_size_px)
    residuals = np.abs(after - first_fit(before)) / (_OUTLIER_RESIDUAL_SIZES * object_size_px)
    cauchy_weights = 1 / (1 + residuals**2)
    return _weighted_fit(before, after, cauchy_weights, object_size_px)


def _weighted_fit(before: np.ndarray, after: np.ndarray, weights: np.ndarray, object_size_px: float) -> Motion:
    """Regularised towards a factor of 1, so that a few points, or close ones, give only a shift."""
    total_weight = weights.sum()
    centroid_before = weights @ before / total_weight
    centroid_after = weights @ after / total_weight
    offsets = before - centroid_before
    weighted_conjugates = weights * offsets.conj()
    covariance = weighted_conjugates @ (after - centroid_after)
    variance = (weighted_conjugates @ offsets).real
    regulariser = (_MIN_SPREAD_SIZES * object_size_px) ** 2
    factor = (covariance + regulariser) / (variance + regulariser)
    return Motion(factor, centroid_after - factor * centroid_before)


def find_sudden_motion(
    predicted: np.ndarray, detected: np.ndarray, object_size_px: float, matched_share: float
) -> Motion | None:
    """A shift and rotation that puts clearly more than `matched_share` of the predicted points on detected ones.

    It is a Hough transform: at each rotation, each pair of a predicted and a detected point votes for its shift.
    """
    voters = predicted[:: math.ceil(len(predicted) / _MAX_VOTERS)]
    pivot = voters.mean()
    rotated = pivot + np.exp(1j * _ROTATIONS_RAD)[:, None] * (voters - pivot)  # (rotations, voters)
    is_in_range = np.abs(detected - voters[:, None]) < _MAX_SHIFT_SIZES * object_size_px
    voter, target = is_in_range.nonzero()

    shifts_sizes = (detected[target] - rotated[:, voter]) / object_size_px  # (rotations, pairs)
    bin_x = _bin_of(shifts_sizes.real)
    bin_y = _bin_of(shifts_sizes.imag)
    scores = _count_votes(bin_x, bin_y) - _PENALTY
    rotation, y, x = np.unravel_index(scores.argmax(), scores.shape)
    votes_needed = max(_MIN_VOTE_SHARE, matched_share) * len(voters) + _WINNING_MARGIN_VOTES
    if scores[rotation, y, x] < votes_needed:
        return None

    agrees_in_x = (bin_x[rotation] == x) | (bin_x[rotation] == x + 1)
    agrees_in_y = (bin_y[rotation] == y) | (bin_y[rotation] == y + 1)
    is_inlier = agrees_in_x & agrees_in_y
    factor = complex(np.exp(1j * _ROTATIONS_RAD[rotation]))
    about_pivot = Motion(factor, pivot * (1 - factor))
    remainder = fit_motion(rotated[rotation, voter[is_inlier]], detected[target[is_inlier]], object_size_px)
    return about_pivot.then(remainder)


def _bin_of(shifts_sizes: np.ndarray) -> np.ndarray:
    return (shifts_sizes + _MAX_SHIFT_SIZES).clip(0, _BINS_PER_SIDE - 1).astype(np.intp)


def _count_votes(bin_x: np.ndarray, bin_y: np.ndarray) -> np.ndarray:
    """(rotations, y, x): the votes in each 2x2 block of bins, so that a border between bins splits no cluster."""
    rotation = np.arange(len(_ROTATIONS_RAD))[:, None]
    flat_bins = (rotation * _BINS_PER_SIDE + bin_y) * _BINS_PER_SIDE + bin_x
    flat_votes = np.bincount(flat_bins.ravel(), minlength=len(_ROTATIONS_RAD) * _BINS_PER_SIDE**2)
    votes = flat_votes.reshape(-1, _BINS_PER_SIDE, _BINS_PER_SIDE)
    votes = votes[:, 1:] + votes[:, :-1]
    return votes[:, :, 1:] + votes[:, :, :-1]
