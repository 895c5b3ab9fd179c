import numpy as np
import pytest

from aeroedge import Detections


@pytest.mark.parametrize(("index", "rows"), [(1, [1]), (slice(2), [0, 1]), ([2, 0], [2, 0]), (np.zeros(3, bool), [])])
def test_selection_keeps_the_arrays_parallel(index, rows):
    picked = Detections(np.arange(3).repeat(4).reshape(3, 4), np.arange(3), np.arange(3), truncated=True)[index]
    assert picked.xyxy[:, 0].tolist() == picked.confidence.tolist() == picked.class_id.tolist() == rows
    assert picked.truncated
