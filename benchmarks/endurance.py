"""Memory over a long flight: `detect` on a test pattern with tracks, positions and every output, frame after frame."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import psutil
from pymavlink.dialects.v20 import common as dialect

import aeroedge

SETTLED_AT = 5000  # frames, by which every buffer and history has filled
CAMERA = 'mount = "fixed"\nmount_pitch_deg = -90\nhorizontal_fov_deg = 80\n'


def write_log(path, seconds):
    mav = dialect.MAVLink(None, 1, 1)
    with path.open("wb") as file:
        for ms in range(1000, round(seconds + 3) * 1000, 100):
            position = mav.global_position_int_encode(ms, 470000000 + ms // 2, 80000000, 0, 100000, 0, 0, 0, 0)
            for message in (position, mav.attitude_encode(ms, 0, 0, np.sin(ms / 9e3), 0, 0, 0)):
                file.write((1_800_000_000_000_000 + ms * 1000).to_bytes(8, "big") + message.pack(mav))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--confidence", type=float, default=0.25)
    arguments, process, memory_mb = parser.parse_args(), psutil.Process(), []
    total = SETTLED_AT + arguments.frames

    def watch(_, done, __):
        if done >= SETTLED_AT and done % 100 == 0:
            memory = process.memory_info()
            memory_mb.append((memory.rss - memory.shared) / 1e6)  # less the libraries' pages, which the system may drop

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "camera.toml").write_text(CAMERA)
        write_log(folder / "flight.tlog", total / 30)
        summary = aeroedge.detect(
            arguments.engine,
            f"gst:videotestsrc num-buffers={total} horizontal-speed=2 ! video/x-raw,format=NV12,framerate=30/1",
            **{
                kind: folder / f"out.{end}" for kind, end in (("jsonl", "jsonl"), ("geojson", "json"), ("video", "mp4"))
            },
            confidence=arguments.confidence,
            pose=folder / "flight.tlog",
            camera=folder / "camera.toml",
            video_start=1,
            progress=watch,
        )
    tenths = " ".join(f"{np.median(part):.1f}" for part in np.array_split(memory_mb, 10))
    print(f"{summary.located} positions in {summary.tracks} tracks. Median MB in each tenth of the frames: {tenths}")


if __name__ == "__main__":
    main()
