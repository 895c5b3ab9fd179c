"""Choosing the input size by frame rate."""

import shutil

import pytest

from aeroedge import InputError, ModelOptions, build_engine


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, onnx_file, val):
    output = tmp_path_factory.mktemp("sizes") / "engine"
    return build_engine(onnx_file, output, backend="onnxruntime", head="dense", sizes=[192, 128, 256, 320], val=val)


@pytest.fixture
def folder(prepared, timed_as):
    timed_as(lambda built: built.contract.input.size_hw[1] / 8)  # 16, 24, 32 and 40 ms
    return shutil.copytree(prepared.path, "engine")


def width(folder):
    return folder.manifest.contract.input.size_hw[1]


def test_without_a_rate_the_first_size_is_built(prepared):
    assert prepared.manifest.request.sizes_hw == ((128, 192), (96, 128), (160, 256), (192, 320))
    assert width(prepared) == 192


@pytest.mark.parametrize(("fps", "expected", "timed"), [(30, 192, 3), (28, 256, 4), (5, 320, 4), (100, 128, 1)])
def test_the_largest_size_that_leaves_a_tenth_of_the_period_is_kept(folder, fps, expected, timed):
    built = build_engine(folder, fps=fps)
    assert width(built) == expected
    assert [one.latency_ms for one in built.manifest.sizes] == [16, 24, 32, 40][:timed] + [None] * (4 - timed)
    assert len({one.map50_95 for one in built.manifest.sizes}) == 4
    assert ("No prepared size holds 100 FPS" in "".join(built.manifest.warnings)) == (fps == 100)


def test_a_rebuild_chooses_again_until_a_size_is_named(folder, timed_as):
    build_engine(folder, fps=30)
    timed_as(lambda built: built.contract.input.size_hw[1] / 16)
    assert width(build_engine(folder)) == 320
    build_engine(folder, options=ModelOptions(long_side=128))
    assert width(build_engine(folder)) == 128
    assert len(build_engine(folder, fps=30).manifest.sizes) == 4


def test_a_rate_with_frames_prepares_the_usual_sizes_up_to_the_frames_own(onnx_file, frames_folder):
    manifest = build_engine(onnx_file, recipe="orin-nano", fps=30, calibration=frames_folder, max_frames=2).manifest
    widths = [size_hw[1] for size_hw in manifest.request.sizes_hw]
    assert len(widths) == len(manifest.preparations) == len(manifest.tables) == 4 and max(widths) <= 320
    assert not manifest.sizes  # only the board can time them


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"fps": 0}, "above 0"),
        ({"fps": float("nan")}, "above 0"),
        ({"sizes": range(32, 999, 32)}, "at most 8"),
        ({"sizes": [0]}, "0"),
    ],
)
def test_bad_rates_and_sizes(onnx_file, asked, message):
    with pytest.raises(InputError, match=message):
        build_engine(onnx_file, **asked)
