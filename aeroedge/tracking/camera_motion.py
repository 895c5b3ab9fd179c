"""How the whole picture moved between two frames, judged from boxes alone. It serves where picture_motion.py cannot.

Points are complex numbers, x + iy. A turn and a zoom are then one multiplication.
"""

from typing import NamedTuple

import numpy as np

_VOTERS = 24
_REACH = 24  # the furthest jump that is looked for, in object sizes
_TURNS_RAD = np.radians([0, -1.5, 1.5, -3, 3, -4.5, 4.5, -6, 6])
_STEPS = np.arange(1 - _REACH, _REACH)
# In votes. It breaks ties towards the smaller move: a lone object may jump 4 sizes, and a pair 12.
_HANDICAP = np.hypot(*np.meshgrid(_STEPS, _STEPS)) / 8 + np.abs(_TURNS_RAD)[:, None, None] * 25


class Motion(NamedTuple):
    factor: complex = 1
    shift: complex = 0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.factor * points + self.shift

    def then(self, later: "Motion") -> "Motion":
        return Motion(later.factor * self.factor, later.factor * self.shift + later.shift)

    def scaled(self, share: float) -> "Motion":
        """The same movement, kept up for `share` of the time."""
        if abs(self.factor - 1) < 1e-9:
            return Motion(1, self.shift * share)
        factor = self.factor**share
        return Motion(factor, self.shift * (factor - 1) / (self.factor - 1))


def fit_motion(before: np.ndarray, after: np.ndarray, size_px: float) -> Motion:
    """Least squares, with less weight on objects that moved on their own. Few or close points only shift."""
    if not len(before):
        return Motion()
    motion, weight = Motion(), np.ones(len(before))
    for last in (False, True):
        total = weight.sum()
        start, end = weight @ before / total, weight @ after / total
        spokes = before - start
        levers, stiffness = weight * spokes.conj(), (10 * size_px) ** 2
        factor = (levers @ (after - end) + stiffness) / ((levers @ spokes).real + stiffness)
        motion = Motion(factor, end - factor * start)
        if not last:
            weight = 1 / (1 + (np.abs(after - motion(before)) * (8 / size_px)) ** 2)
    return motion


def find_jolt(expected: np.ndarray, found: np.ndarray, size_px: float, share_in_place: float) -> Motion | None:
    """A jump and turn that puts clearly more of the expected points on found ones. Each pair of points has a vote."""
    voters = expected[:: -(-len(expected) // _VOTERS)]
    pivot = voters.mean()
    turned = pivot + np.exp(1j * _TURNS_RAD)[:, None] * (voters - pivot)  # (turns, voters)
    voter, target = (np.abs(found - voters[:, None]) < _REACH * size_px).nonzero()
    jumps = (found[target] - turned[:, voter]) / size_px + _REACH * (1 + 1j)  # (turns, pairs), in cells from a corner
    side = 2 * _REACH
    column, row = (part.clip(0, side - 1).astype(np.intp) for part in (jumps.real, jumps.imag))
    cells = (np.arange(len(turned))[:, None] * side + row) * side + column
    votes = np.bincount(cells.ravel(), minlength=len(turned) * side**2).reshape(-1, side, side)
    votes = votes[:, 1:] + votes[:, :-1]
    votes = votes[:, :, 1:] + votes[:, :, :-1]  # the four cells around each corner
    turn, y, x = best = np.unravel_index((votes - _HANDICAP).argmax(), votes.shape)
    if votes[best] - _HANDICAP[best] < max(0.4, share_in_place) * len(voters) + 0.1:
        return None
    agreeing = (np.abs(column[turn] - x - 0.5) < 1) & (np.abs(row[turn] - y - 0.5) < 1)
    factor = complex(np.exp(1j * _TURNS_RAD[turn]))
    rest = fit_motion(turned[turn, voter[agreeing]], found[target[agreeing]], size_px)
    return Motion(factor, pivot * (1 - factor)).then(rest)
