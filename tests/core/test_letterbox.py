import numpy as np

from aeroedge.core.letterbox import fit


def test_1080p_in_a_square():
    assert fit((1080, 1920), (640, 640))[1:] == ((360, 640), 140, 0)


def test_any_frame_fits_touches_two_sides_and_is_centred():
    for frame_h, frame_w, input_h, input_w in np.random.default_rng(0).integers(1, 3000, (2000, 4)).tolist():
        _, (height, width), top, left = fit((frame_h, frame_w), (input_h, input_w))
        assert 1 <= height <= input_h and 1 <= width <= input_w
        assert height == input_h or width == input_w
        assert {input_h - height - 2 * top, input_w - width - 2 * left} <= {0, 1}
        assert abs(height * frame_w - width * frame_h) <= max(frame_h, frame_w)
