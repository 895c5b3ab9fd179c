"""The accuracy gate: an engine's detections against the float model's, at the same input size, on the same frames."""

from collections.abc import Callable, Sequence

import numpy as np

from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.rewrites.sparse_head import count_active_cells
from aeroedge.core.contract import Contract
from aeroedge.core.detections import Detections
from aeroedge.core.errors import ModelError
from aeroedge.core.frame import as_frame
from aeroedge.core.prepared import Gate, Measure
from aeroedge.core.progress import Progress
from aeroedge.evaluation.agreement import objects_kept, soft_agreement
from aeroedge.evaluation.matching import Matches, match
from aeroedge.evaluation.scores import FOR_SCORING, MOST_SCORED_IN_TILES, Ranking, score
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.cpu import CpuPipeline
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE
from aeroedge.runtime.tiles import Tiling, detect_in_tiles

# The least share of the float model's figure. docs/engines.md says how the limit on agreement was set.
LABELLED_LIMITS = {"mAP50-95": 0.99, "small-object mAP50-95": 0.97, f"recall at {DEFAULT_CONFIDENCE}": 0.95}
AGREEMENT_LIMITS = {"agreement": 0.87, "objects kept": 0.95}
_ALLOWED_DOUBT = 0.02  # how far under a limit the interval of a graph that passes may reach
_LEAST_FLOAT_MAP50 = 0.01  # under it, a share of the float model's figures would mean nothing
_FEWEST_FRAMES, _FEWEST_OBJECTS = 5, 50  # under these, a bootstrap says nothing
_RESAMPLES, _INTERVAL = 100, (5, 95)

Ratios = Callable[[np.ndarray], np.ndarray]  # from a choice of frames to each measure's share of the float model's


class AccuracyGate:
    """It runs the float model once, however many engines it judges."""

    def __init__(self, source: Source, gate_frames: GateFrames, progress: Progress) -> None:
        self._source, self._frames, self._progress = source, gate_frames, progress
        if gate_frames.labelled and (classes := gate_frames.classes):
            self._classes = classes
            self._samples = gate_frames.labelled.with_classes(classes.names, classes.from_data).samples
        network, fired = cpu_network(source.model.SerializeToString()), []

        def counting(images: np.ndarray) -> Sequence[np.ndarray]:
            outputs = network(images)
            fired.append(count_active_cells(outputs[0], source.contract))
            return outputs

        self._reference = self._detect(counting, source.contract, "Running the float model")
        self.busiest_cells = tuple(np.max(fired, axis=0).tolist())  # by level: the most that any one frame fired
        self.float_map50_95 = self._float_map50_95() if gate_frames.labelled else None

    def measure(self, network: HostNetwork, contract: Contract, title: str) -> Gate:
        reference, found = self._reference, self._detect(network, contract, f"Gating {title}")
        limits = LABELLED_LIMITS if self._frames.labelled else AGREEMENT_LIMITS
        ratios_of, objects = (self._by_labels if self._frames.labelled else _by_agreement)(reference, found)
        if len(found) < _FEWEST_FRAMES or objects < _FEWEST_OBJECTS:
            return Gate("inconclusive", f"{self._frames.described}: too few frames or objects to tell", ())
        # Both sides get the same draw of frames, so that what varies from frame to frame cancels out.
        draws = np.random.default_rng(0).integers(len(found), size=(_RESAMPLES, len(found)))
        lows, highs = np.percentile(list(map(ratios_of, draws)), _INTERVAL, axis=0)
        columns = np.round([ratios_of(np.arange(len(found))), lows, highs], 4).tolist()
        measures = tuple(map(Measure, limits, limits.values(), *columns))
        if any(one.high < one.limit for one in measures):
            return Gate("fail", self._frames.described, measures)
        passes = all(one.share >= one.limit and one.low >= one.limit - _ALLOWED_DOUBT for one in measures)
        return Gate("pass" if passes else "inconclusive", self._frames.described, measures)

    def share_kept_by_reshaping(self) -> float | None:
        """The float model's mAP50-95 over that at the size it was exported at. It is told, and gates nothing."""
        if not (self._frames.labelled and self._source.reshaped_from_hw):
            return None
        exported = self._source.at_size(self._source.reshaped_from_hw)
        before = self._detect(
            cpu_network(exported.model.SerializeToString()), exported.contract, "Running it as exported"
        )
        ratios_of, _ = self._by_labels(before, self._reference)
        return round(float(ratios_of(np.arange(len(before)))[0]), 4)

    def _detect(self, network: HostNetwork, contract: Contract, step: str) -> list[Detections]:
        tiling, found = self._frames.tiling, []
        if tiling and tiling.tile_hw != contract.input.size_hw:  # the model as it was exported has the usual tiles
            tiling = Tiling(contract.input.size_hw)
        pipeline = CpuPipeline(network, contract, FOR_SCORING)
        for frame in map(as_frame, self._frames):
            if tiling:
                found.append(detect_in_tiles(pipeline, tiling, MOST_SCORED_IN_TILES, frame))
            else:
                found += pipeline.submit(frame)()
            self._progress(step, len(found), len(self._frames))
        return found

    def _float_map50_95(self) -> float:
        scores = score(self._matches(self._reference), self._classes.names)
        if scores.objects >= _FEWEST_OBJECTS and (scores.map50 or 0) < _LEAST_FLOAT_MAP50:
            raise ModelError(
                f"The float model itself finds next to nothing in the {self._frames.described}: its mAP50 is "
                f"{scores.map50 or 0:.1%}, so no engine can be judged by it. Check that it is trained, that "
                "--scale, --mean, --std and --channel-order are those of its training, and that --class-map is right."
            )
        return round(scores.map50_95 or 0.0, 4)

    def _matches(self, found: list[Detections]) -> list[Matches]:
        return list(map(match, self._samples, map(self._classes.apply, found)))

    def _by_labels(self, reference: list[Detections], found: list[Detections]) -> tuple[Ratios, int]:
        sides = [self._matches(reference), self._matches(found)]

        def ratios_of(frames: np.ndarray) -> np.ndarray:
            before, after = (_figures([side[one] for one in frames], len(self._classes.names)) for side in sides)
            return np.divide(after, before, out=np.ones_like(before), where=before > 0)

        return ratios_of, sum(int((one.label >= 0).sum()) for one in sides[0])


def _figures(matches: list[Matches], class_count: int) -> np.ndarray:
    """Those of LABELLED_LIMITS, summed over the classes: only their ratios are used."""
    ranking = Ranking(matches, class_count)
    ap, small_ap = ranking.precision_curves(area_ranges=2).sum(axis=(0, 2, 3))
    return np.array([ap, small_ap, ranking.precision_recall_f1(DEFAULT_CONFIDENCE)[:, 1].sum()])


def _by_agreement(reference: list[Detections], found: list[Detections]) -> tuple[Ratios, int]:
    """Agreement is an average, in which a few lost objects would hide. So those are counted too."""
    pairs = list(zip(reference, found, strict=True))
    # (measures, frames, 2): what each frame earned, and out of how much
    tallies = np.array(
        [[measure(*pair, DEFAULT_CONFIDENCE) for pair in pairs] for measure in (soft_agreement, objects_kept)], float
    )

    def ratios_of(frames: np.ndarray) -> np.ndarray:
        earned, totals = tallies[:, frames].sum(axis=1).T
        return np.divide(earned, totals, out=np.ones_like(totals), where=totals > 0)

    return ratios_of, int(tallies[0, :, 1].sum()) // 2
