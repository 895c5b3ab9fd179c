"""The accuracy gate: an engine's detections against the float model's, at the same input size, on the same frames."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.rewrites.sparse_head import count_active_cells
from aeroedge.core.contract import Contract
from aeroedge.core.detections import Detections
from aeroedge.core.errors import ModelError
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Gate, Measure
from aeroedge.core.progress import Progress
from aeroedge.evaluation.agreement import objects_kept, soft_agreement
from aeroedge.evaluation.matching import Matches, match
from aeroedge.evaluation.scores import FOR_SCORING, FOR_SCORING_IN_TILES, Ranking, score
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.cpu import host_detector
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

# The least share of the float model's figure that a graph must keep. docs/checks.md says how agreement's was set.
LABELLED_LIMITS = {"mAP50-95": 0.99, "small-object mAP50-95": 0.97, f"recall at {DEFAULT_CONFIDENCE}": 0.95}
AGREEMENT_LIMITS = {"agreement": 0.87, "objects kept": 0.95}
_INTERVAL_MARGIN = 0.02  # how far under a limit the confidence interval of a graph that passes may reach
_MIN_FLOAT_MAP50 = 0.01  # under it, a share of the float model's figures would mean nothing
_MIN_FRAMES = 5  # with fewer frames or objects, a bootstrap says nothing
_MIN_OBJECTS = 50
_BOOTSTRAP_RESAMPLES = 100
_INTERVAL_PERCENTILES = (5, 95)


class _Comparison(NamedTuple):
    """Two sets of detections on the same frames."""

    limits: Mapping[str, float]  # by metric
    shares_on: Callable[[np.ndarray], np.ndarray]  # from frame indices to each metric's share of the reference's
    frame_count: int
    object_count: int

    def shares(self) -> np.ndarray:
        return self.shares_on(np.arange(self.frame_count))


class AccuracyGate:
    """It runs the float model once, however many engines it measures."""

    def __init__(self, source: Source, gate_frames: GateFrames, progress: Progress) -> None:
        self._source = source
        self._frames = gate_frames
        self._progress = progress
        float_network = cpu_network(source.model.SerializeToString())
        active_cells = []  # by pass of the network, then by level

        def run_and_count(images: np.ndarray) -> Sequence[np.ndarray]:
            outputs = float_network(images)
            active_cells.append(count_active_cells(outputs[0], source.contract))
            return outputs

        self._reference = self._detect(run_and_count, source.contract, "Running the float model")
        self.busiest_cells = tuple(np.max(active_cells, axis=0).tolist())  # by level: the most in any one frame
        self.float_map50_95 = self._score_float_model() if gate_frames.labelled else None

    def measure(self, network: HostNetwork, contract: Contract, title: str) -> Gate:
        found = self._detect(network, contract, f"Gating {title}")
        if self._frames.labelled:
            comparison = self._compare_by_labels(self._reference, found)
        else:
            comparison = _compare_by_agreement(self._reference, found)
        if comparison.frame_count < _MIN_FRAMES or comparison.object_count < _MIN_OBJECTS:
            return Gate("inconclusive", f"{self._frames.description}: too few frames or objects to tell", ())
        measures = _bootstrap(comparison)
        return Gate(_verdict(measures), self._frames.description, measures)

    def share_kept_by_reshaping(self) -> float | None:
        """The float model's mAP50-95 over that at the size it was exported at. It is reported, and gates nothing."""
        if not (self._frames.labelled and self._source.reshaped_from_hw):
            return None
        exported = self._source.at_size(self._source.reshaped_from_hw)
        network = cpu_network(exported.model.SerializeToString())
        as_exported = self._detect(network, exported.contract, "Running it as exported")
        map_share = self._compare_by_labels(as_exported, self._reference).shares()[0]
        return round(float(map_share), 4)

    def _detect(self, network: HostNetwork, contract: Contract, step: str) -> list[Detections]:
        tiling = self._frames.tiling
        if tiling:
            # The model at its exported size has other tiles, and gets the default overlap.
            overlap_px = tiling.overlap_px if tiling.tile_hw == contract.input.size_hw else None
            detect = host_detector(network, contract, FOR_SCORING_IN_TILES, tile=True, overlap_px=overlap_px)
        else:
            detect = host_detector(network, contract, FOR_SCORING)
        found = []
        for image in self._frames:
            found.append(detect(image))
            self._progress(step, len(found), len(self._frames))
        return found

    def _score_float_model(self) -> float:
        """Its mAP50-95. Raises ModelError if it finds too little to be a reference."""
        assert self._frames.classes
        scores = score(self._match_to_labels(self._reference), self._frames.classes.names)
        map50 = scores.map50 or 0.0
        if scores.objects >= _MIN_OBJECTS and map50 < _MIN_FLOAT_MAP50:
            raise ModelError(
                f"The float model itself finds next to nothing in the {self._frames.description}: its mAP50 is "
                f"{map50:.1%}, so no engine can be compared with it. Check that it is trained, that {option('scale')}, "
                f"{option('mean')}, {option('std')} and {option('channel_order')} are those of its training, and that "
                f"{option('class_map')} is right."
            )
        return round(scores.map50_95 or 0.0, 4)

    def _match_to_labels(self, found: list[Detections]) -> list[Matches]:
        dataset = self._frames.labelled
        classes = self._frames.classes
        assert dataset and classes
        samples = dataset.with_classes(classes.names, classes.from_data).samples
        return [match(sample, classes.apply(detections)) for sample, detections in zip(samples, found, strict=True)]

    def _compare_by_labels(self, reference: list[Detections], found: list[Detections]) -> _Comparison:
        assert self._frames.classes
        class_count = len(self._frames.classes.names)
        reference_matches = self._match_to_labels(reference)
        found_matches = self._match_to_labels(found)

        def shares_on(frames: np.ndarray) -> np.ndarray:
            reference_metrics = _labelled_metrics([reference_matches[index] for index in frames], class_count)
            found_metrics = _labelled_metrics([found_matches[index] for index in frames], class_count)
            return _divide_or_one(found_metrics, reference_metrics)

        object_count = sum(int((matches.label >= 0).sum()) for matches in reference_matches)
        return _Comparison(LABELLED_LIMITS, shares_on, frame_count=len(found), object_count=object_count)


def _labelled_metrics(matches: list[Matches], class_count: int) -> np.ndarray:
    """The metrics of LABELLED_LIMITS. They are sums over the classes, not means, since only their ratios are used."""
    ranking = Ranking(matches, class_count)
    curves = ranking.precision_curves(area_ranges=2)  # (classes, all and small objects, IoU limits, recalls)
    ap, small_object_ap = curves.sum(axis=(0, 2, 3))
    recall = ranking.precision_recall_f1(DEFAULT_CONFIDENCE)[:, 1].sum()
    return np.array([ap, small_object_ap, recall])


def _compare_by_agreement(reference: list[Detections], found: list[Detections]) -> _Comparison:
    """Agreement is an average, in which a few lost objects would hide. So those are counted too."""
    pairs = list(zip(reference, found, strict=True))
    agreement = [soft_agreement(expected, actual, DEFAULT_CONFIDENCE) for expected, actual in pairs]
    kept = [objects_kept(expected, actual, DEFAULT_CONFIDENCE) for expected, actual in pairs]
    fractions = np.array([agreement, kept], float)  # (metrics, frames, numerator and denominator)

    def shares_on(frames: np.ndarray) -> np.ndarray:
        numerators, denominators = fractions[:, frames].sum(axis=1).T
        return _divide_or_one(numerators, denominators)

    detections_on_both_sides = sum(count for _, count in agreement)
    return _Comparison(AGREEMENT_LIMITS, shares_on, frame_count=len(found), object_count=detections_on_both_sides // 2)


def _divide_or_one(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Where the reference has nothing, nothing is lost."""
    return np.divide(numerators, denominators, out=np.ones_like(denominators), where=denominators > 0)


def _bootstrap(comparison: _Comparison) -> tuple[Measure, ...]:
    """A paired bootstrap: both sides get the same draw of frames, so what varies from frame to frame cancels out."""
    rng = np.random.default_rng(0)
    draws = rng.integers(comparison.frame_count, size=(_BOOTSTRAP_RESAMPLES, comparison.frame_count))
    resampled_shares = [comparison.shares_on(frames) for frames in draws]
    lows, highs = np.percentile(resampled_shares, _INTERVAL_PERCENTILES, axis=0).round(4).tolist()
    shares = comparison.shares().round(4).tolist()
    return tuple(
        Measure(name=name, limit=limit, share=shares[index], low=lows[index], high=highs[index])
        for index, (name, limit) in enumerate(comparison.limits.items())
    )


def failed_measures(measures: Sequence[Measure]) -> list[Measure]:
    """Those whose whole confidence interval lies under their limit."""
    return [measure for measure in measures if measure.high < measure.limit]


def _verdict(measures: Sequence[Measure]) -> Literal["pass", "fail", "inconclusive"]:
    if failed_measures(measures):
        return "fail"
    reaches_limits = all(measure.share >= measure.limit for measure in measures)
    intervals_are_close = all(measure.low >= measure.limit - _INTERVAL_MARGIN for measure in measures)
    return "pass" if reaches_limits and intervals_are_close else "inconclusive"
