from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from aeroedge import InputError, open_source
from aeroedge.runtime.preprocess import RgbResizer
from aeroedge.video.outputs import ffmpeg_encoder
from aeroedge.video.sources.images import _is_cut_off_jpeg
from tests.support.pictures import scene

RGB = (200, 40, 90)


def write_video(name, pix_fmt="yuv420p", space=None, full_range=False, **container_options):
    with av.open(name, "w", options=container_options) as container:
        stream = container.add_stream("libx264", 10, width=64, height=48, pix_fmt=pix_fmt, options={"crf": "1"})
        picture = av.VideoFrame.from_ndarray(np.full((48, 64, 3), RGB, np.uint8), format="rgb24")
        ranged = {"dst_color_range": "JPEG" if full_range else "MPEG"}
        picture = picture.reformat(format=pix_fmt, dst_colorspace=space or "ITU601", **ranged)
        stream.codec_context.colorspace = {"ITU709": 1, "ITU601": 6, None: 2}[space]
        stream.codec_context.color_range = 1 + full_range
        for picture.pts in range(30):
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def test_a_folder_as_people_have_it():
    for name in ("f10.JPG", "f2.png", "é x/f1.jpeg", "._f2.png", ".thumbs/f3.png"):
        Path("d", name).parent.mkdir(exist_ok=True, parents=True)
        cv2.imencode(".png", np.full((5, 7), 156, np.uint8))[1].tofile(Path("d", name))
    Path("d/labels.txt").touch()
    frames = list(open_source("d"))
    assert [(frame.index, frame.source) for frame in frames] == [
        (0, "d/f2.png"),
        (1, "d/f10.JPG"),
        (2, "d/é x/f1.jpeg"),
    ]
    np.testing.assert_array_equal(frames[0].planes[0], np.full((5, 7, 3), 156))


def test_a_jpeg_is_whole_only_with_its_own_end_marker():
    photo = cv2.imencode(".jpg", scene())[1].tobytes()
    with_thumbnail = photo[:2] + b"\xff\xe5\x00\x06\xff\xda\xff\xd9" + photo[2:]
    assert not _is_cut_off_jpeg(with_thumbnail + b"a phone's trailer \xff\xda")
    assert all(_is_cut_off_jpeg(with_thumbnail[:length]) for length in [*range(2, 700), len(with_thumbnail) - 1])


@pytest.mark.parametrize(
    ("name", "pix_fmt", "space", "full_range"),
    [
        ("v.mp4", "yuv420p", None, False),
        ("v.MOV", "yuv420p", "ITU709", False),
        ("v.mkv", "yuv420p", "ITU709", True),
        ("v.ts", "yuv420p", "ITU601", True),
        ("v.mp4", "yuv444p", "ITU709", False),
        ("v.mp4", "yuv420p10le", "ITU709", False),
    ],
)
def test_video_keeps_its_colours_and_times(name, pix_fmt, space, full_range):
    write_video(name, pix_fmt, space, full_range)
    source = open_source(name)
    frames = list(source)
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(len(source)) / 10) and len(frames) == 30
    assert frames[0].pixel_format == ("i420" if pix_fmt == "yuv420p" else "bgr")
    assert np.abs(np.ravel(RgbResizer()(frames[-1], (1, 1))).astype(int) - RGB).max() <= 3
    assert [frame.index for frame in source.sample(3)] == [5, 15, 25]


def test_video_stored_on_its_side_is_turned_upright():
    image = np.zeros((48, 64, 3), np.uint8)
    image[:16, :16] = 255
    ffmpeg_encoder.write_video(Path("v.mp4"), [image])
    data = Path("v.mp4").read_bytes()
    matrix_at = data.rindex(b"tkhd") + 44
    clockwise = np.array([0, 65536, 0, -65536, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    Path("v.mp4").write_bytes(data[:matrix_at] + clockwise + data[matrix_at + 36 :])
    (frame,) = open_source("v.mp4")
    assert frame.planes[0].shape == (64, 48) and frame.planes[0][:12, -12:].min() > 200


def test_a_cut_off_video_gives_its_good_frames_and_then_says_so():
    write_video("v.mp4", movflags="faststart")
    data = Path("v.mp4").read_bytes()
    for missing_bytes in range(200, 230):  # in the middle of a frame, and between two
        Path("cut.mp4").write_bytes(data[:-missing_bytes])
        frames = []
        with pytest.raises(InputError, match="cut off or damaged: near"):
            frames.extend(open_source("cut.mp4"))
        assert 0 < len(frames) < 30


def test_written_video_keeps_uneven_times_and_fits_other_sizes():
    with closing(ffmpeg_encoder.FfmpegEncoder(Path("v.mp4"), Fraction(30))) as encoder:
        for time_s, size_hw in [(0, (91, 161)), (0.04, (91, 161)), (0.5, (300, 100))]:
            encoder.encode(scene(0, size_hw), time_s)
        encoder.finish()
    frames = list(open_source("v.mp4"))
    assert [frame.time_s for frame in frames] == pytest.approx([0, 0.04, 0.5])
    assert {frame.planes[0].shape for frame in frames} == {(92, 162)}


def test_a_video_whose_tags_are_not_utf_8():
    write_video("tagged.mp4")
    Path("tagged.mp4").write_bytes(Path("tagged.mp4").read_bytes().replace(b"VideoHandler", b"\xff\xfe\x10Handler.."))
    assert len(list(open_source("tagged.mp4"))) == 30


def test_what_a_folder_holds_besides_images_is_counted_aloud(caplog):
    Path("d").mkdir()
    for name in ("a.MP4", "b.mov", "c.HEIC", "d.xyz", "a.SRT", "notes.txt"):
        Path("d", name).touch()
    with pytest.raises(InputError, match=r"only 2 videos \(d/a.MP4, ...\). Give each by itself"):
        open_source("d")
    with pytest.raises(InputError, match=r"HEIC picture.*Convert"):
        open_source("d/c.HEIC")
    cv2.imwritemulti("d/stack.tif", [scene(0), scene(1)])
    assert len(list(open_source("d"))) == 1
    assert all(said in caplog.text for said in ("2 videos", "1 picture (d/c.HEIC)", "1 file (d/d.xyz)", "several pict"))
