"""What the pipeline costs over the bare network, for a 1080p frame in each kind of memory. Needs a GPU."""

import argparse
import importlib.util
import tempfile
import time
from math import ceil
from pathlib import Path

import cv2
import numpy as np

import aeroedge
from aeroedge.benchmark.timing import time_interleaved
from aeroedge.data.scenes import generate_flight
from aeroedge.runtime.cuda.bare import bare_network

SIZE_HW, STREAMED, BARE = (1080, 1920), 10, "Bare network"
MOST_NUMPY_MS, MOST_TILING_SHARE = 0.4, 0.1  # over the bare network


def frames_by_kind(detector, image):
    bgr, nv12 = detector.lend_frame(image.shape[:2]), detector.lend_frame(image.shape[:2], "nv12")
    bgr.planes[0][:] = image
    luma, chroma = np.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel(), [image[..., 0].size])
    nv12.planes[0].flat, nv12.planes[1].flat = luma, chroma.reshape(2, -1).T
    frames = {"NumPy BGR": image, "Lent BGR": bgr, "Lent NV12": nv12}
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        frames["torch BGR on the GPU"] = torch.from_numpy(image).cuda()
    return frames


def share_of_a_core(run, calls):
    """A wait that spins would show as 100%."""
    started_s, cpu_started_s = time.perf_counter(), time.process_time()
    for call in range(calls):
        run(call)
    return (time.process_time() - cpu_started_s) / (time.perf_counter() - started_s)


def report(folder, image, calls):
    with aeroedge.Detector(folder.path) as detector, bare_network(folder) as network:
        frames = frames_by_kind(detector, image)
        contenders = {BARE: lambda _: network.run()}
        contenders |= {kind: lambda _, frame=frame: detector(frame) for kind, frame in frames.items()}
        streamed = "Lent NV12, streamed (a frame's share)"
        contenders[streamed] = lambda _: list(detector.stream([frames["Lent NV12"]] * STREAMED))
        latency_ms = time_interleaved(contenders, calls)
        latency_ms[streamed] /= STREAMED
        core_share = share_of_a_core(contenders["Lent NV12"], calls)
        manifest, graph = folder.manifest, "one CUDA graph" if detector.uses_cuda_graph else "no CUDA graph"
        (height, width), sparse = manifest.contract.input.size_hw, manifest.contract.head.sparse
        print(
            f"\n{manifest.name} at {width}x{height}, {f'sparse {sparse}' if sparse else 'dense'}, {manifest.precision},"
        )
        print(f"{manifest.backend} on {manifest.gpu.name}, {graph}, {len(detector(image))} boxes a frame.")
        print(f"Frame after frame, the process uses {core_share:.0%} of a core.\n")
    print("| 1080p frame to boxes | p50 ms | p99 ms | Over the bare network, ms |\n|---|---|---|---|")
    for name, times in latency_ms.items():
        p50, p99 = np.percentile(times, [50, 99])
        print(f"| {name} | {p50:.3f} | {p99:.3f} | {p50 - np.median(latency_ms[BARE]):+.3f} |")
    is_met = np.median(latency_ms["NumPy BGR"]) - np.median(latency_ms[BARE]) <= MOST_NUMPY_MS
    print(f"\nThe goal of {MOST_NUMPY_MS} ms for a NumPy frame is {'met' if is_met else 'missed'}.")


def report_tiles(folder, image, calls):
    """The floor is the bare network, run once for each pass."""
    mosaic = np.tile(image, (2, 2, 1))
    with aeroedge.Detector(folder.path, tile=True) as detector, bare_network(folder) as network:
        passes = len(detector.tiling.regions(mosaic.shape[:2]))
        contenders = {BARE: lambda _: network.run()}
        frames = frames_by_kind(detector, mosaic)
        contenders |= {kind: lambda _, frame=frame: detector(frame) for kind, frame in frames.items()}
        latency_ms = time_interleaved(contenders, ceil(calls / 10))
        floor_ms, boxes = passes * np.median(latency_ms.pop(BARE)), len(detector(mosaic))
    print(f"\n| 4K in {passes} passes, {boxes} boxes | p50 ms | Over {floor_ms:.1f} ms of bare network | Goal: 10% |")
    print("|---|---|---|---|")
    for name, times in latency_ms.items():
        extra = np.median(times) / floor_ms - 1
        print(
            f"| {name} | {np.median(times):.2f} | {extra:+.1%} | {'met' if extra <= MOST_TILING_SHARE else 'missed'} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--image", help="by default a generated scene")
    parser.add_argument("--report", help="a folder for aeroedge benchmark's report on the dense engine")
    parser.add_argument("--calls", type=int, default=300)
    arguments = parser.parse_args()
    image = next(generate_flight(1, SIZE_HW, seed=0)).image
    if arguments.image:
        image = cv2.resize(next(iter(aeroedge.open_source(arguments.image))).planes[0], SIZE_HW[::-1])
    backend = "tensorrt" if any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))) else "torch-cuda"
    with tempfile.TemporaryDirectory() as scratch:
        cv2.imwrite(str(sample := Path(scratch, "frame.bmp")), image)  # it shapes the input, and sizes a sparse head
        engine = Path(scratch, "engine")
        dense = aeroedge.build_engine(arguments.model, engine, backend=backend, calibration=sample)
        report(dense, image, arguments.calls)
        report_tiles(dense, image, arguments.calls)
        if arguments.report:
            aeroedge.benchmark_engines(engine, arguments.report, source=sample, seconds=3)
            print(Path(arguments.report, "report.md").read_text(encoding="utf-8"))
        try:
            report(aeroedge.build_engine(engine, backend=backend, head="sparse"), image, arguments.calls)
        except aeroedge.ModelError as error:
            print(f"\nWith a sparse head: {error}")


if __name__ == "__main__":
    main()
