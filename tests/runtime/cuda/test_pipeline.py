"""Detector on a GPU: the CPU's boxes, from any memory and any thread, with nothing copied or allocated needlessly."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from aeroedge import Detector, DeviceError, EngineError, Frame, InputError, ModelOptions, build_engine, open_source
from tests.support import families, models
from tests.support.pictures import assert_close, assert_same, noise_frame, scene

cu = pytest.importorskip("cuda.bindings.driver")
from aeroedge.runtime.cuda.driver import current  # noqa: E402
from aeroedge.runtime.cuda.job import JOB_BYTES  # noqa: E402
from tests.support.gpu_arrays import DlpackArray, InterfaceArray  # noqa: E402

pytestmark = pytest.mark.gpu
simulated = pytest.mark.simulated


@pytest.fixture
def engine(gpu_backend, onnx_file):
    return build_engine(onnx_file, backend=gpu_backend, precision="fp32").path


@pytest.fixture
def detector(engine):
    with Detector(engine) as opened:
        yield opened


@pytest.fixture
def trt_engine(gpu, play_tensorrt, onnx_file):
    play_tensorrt("10.16")
    return build_engine(onnx_file, precision="fp32").path


@pytest.fixture
def assert_as_on_cpu(gpu, cpu_engine):
    """A simulated GPU runs the CPU's own network, so there the results must be equal to the last bit."""
    with Detector(cpu_engine) as cpu:
        yield lambda found, image: (assert_same if gpu else assert_close)(found, cpu(image))


def test_frames_that_change_size_and_content_give_the_cpus_boxes(detector, assert_as_on_cpu):
    for seed, size_hw in enumerate(
        [(180, 320), (180, 320), (180, 320), (400, 300), (97, 131), (720, 1280), (216, 384), (288, 512), (180, 320)]
    ):
        image = scene(seed, size_hw)
        found = detector(image)
        assert len(found)
        assert_as_on_cpu(found, image)
    assert detector.uses_cuda_graph == (detector.backend != "onnxruntime-cuda")


def test_each_new_gpu_frame_is_read_where_it_is_after_its_producer_has_finished(
    owner, device, gpu, detector, assert_as_on_cpu
):
    kinds = [InterfaceArray, DlpackArray, lambda *given: InterfaceArray(*given, names_stream=False)] * 2
    for seed, kind in enumerate(kinds):
        image = scene(seed)
        array = kind(owner, device.context, image, 64 * (seed // 3))
        assert_as_on_cpu(detector(array), image)
        assert not gpu or gpu.frame_addresses[-1] == array.address + 2  # red is BGR's third byte


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sparse_head_gives_the_dense_heads_boxes(gpu_backend, frames_folder, precision):
    quiet, wide = models.save("quiet.onnx", score_bias=-3), ModelOptions(size_hw=(384, 640))
    given = {"precision": precision, "head": "sparse", "calibration": frames_folder, "max_frames": 2}
    sparse = build_engine(quiet, backend=gpu_backend, options=wide, **given)
    dense = build_engine(quiet, "dense", backend="onnxruntime", options=wide)
    with Detector(sparse.path) as on_gpu, Detector(dense.path) as on_cpu:
        assert on_gpu.uses_cuda_graph == (gpu_backend != "onnxruntime-cuda")
        assert_close(on_gpu(scene()), on_cpu(scene()))
    crowded, frames = {"confidence": 0.02, "max_detections": 3000}, [scene(0), scene(1), scene(2)]
    with Detector(sparse.path, **crowded) as on_gpu, Detector(dense.path, **crowded) as on_cpu:
        for frame, found in on_gpu.stream(frames):
            assert len(found) > sum(sparse.manifest.contract.head.sparse)
            assert_close(found, on_cpu(frame))


@pytest.mark.parametrize("family", ["yolox", "oriented", "detr"])
def test_other_families_give_the_cpus_boxes_in_tiles(gpu, gpu_backend, family):
    if gpu and (gpu_backend == "tensorrt") != gpu.integrated:
        pytest.skip("each simulated GPU tries one backend")
    model = families.save("model.onnx", family)
    engine = build_engine(model, backend=gpu_backend, precision="fp32").path
    with Detector(engine, tile=True) as on_gpu, Detector(engine, tile=True, backend="onnxruntime") as on_cpu:
        found, expected = on_gpu(scene(0, (120, 200))), on_cpu(scene(0, (120, 200)))
    assert_close(found, expected)
    assert (found.xyxyxyxy is not None) == (family == "oriented")


def test_streaming_keeps_order_and_two_buffers_are_enough(detector, assert_as_on_cpu):
    buffers = [detector.lend_frame((180, 320)) for _ in range(2)]

    def camera():
        for seed in range(7):
            buffers[seed % 2].planes[0][:] = scene(seed)
            yield buffers[seed % 2]

    results = [found for _, found in detector.stream(camera())]
    assert len(results) == 7
    for seed, found in enumerate(results):
        assert_as_on_cpu(found, scene(seed))


def test_a_batch_takes_frames_of_any_size_and_memory_and_may_be_part_full(device, gpu_backend, onnx_file, cpu_engine):
    images = [scene(seed, (150 + seed % 3 * 40, 300)) for seed in range(8)]
    with Detector(build_engine(onnx_file, backend=gpu_backend, precision="fp32", batch=3).path) as detector:
        with ExitStack() as frames:
            given = [InterfaceArray(frames, device.context, x, 0) if at % 2 else x for at, x in enumerate(images)]
            results = [found for _, found in detector.stream(given)]
        results += [detector(images[0]), detector(images[1])]  # the other places' frames have been freed
    for found, image in zip(results, [*images, *images[:2]], strict=True):
        assert_close(found, Detector(cpu_engine)(image))


def test_tiles_are_cut_from_one_copy_of_the_frame(owner, device, gpu, gpu_backend, onnx_file, cpu_engine):
    engine, image = build_engine(onnx_file, backend=gpu_backend, precision="fp32", batch=3).path, scene(0, (170, 300))
    yuv = noise_frame(np.random.default_rng(0), "nv12", (101, 203))
    with Detector(engine, tile=True) as detector, Detector(cpu_engine, tile=True) as cpu:
        assert_close(detector(yuv), cpu(yuv))
        for frame, uploads in [(image, gpu and not gpu.integrated), (DlpackArray(owner, device.context, image), 1)]:
            gpu and gpu.copied_bytes.clear()
            assert_close(detector(frame), cpu(image))
            assert not gpu or [size for size in gpu.copied_bytes if size > JOB_BYTES] == [image.size] * uploads
        with pytest.raises(InputError, match="needs uint8"):
            detector(image[..., :2])


@pytest.mark.parametrize("pixel_format", ["bgr", "nv12", "i420"])
def test_regions_change_with_no_capture_and_cost_no_call_each(gpu, engine, cpu_engine, pixel_format):
    rng, size_hw, calls = np.random.default_rng(1), (301, 403), []
    with Detector(engine) as detector, Detector(cpu_engine) as cpu:
        for count in (2, 2, 6, 6, 6):
            frame, corners = noise_frame(rng, pixel_format, size_hw), 2 * rng.integers((150, 110), size=(count, 2))
            regions = np.hstack([corners, np.minimum(np.add(corners, (128, 96)), size_hw[::-1])])
            gpu and gpu.calls.clear()
            found = detector._pipeline.search(frame, regions)
            calls.append(gpu and dict(gpu.calls))
            expected = cpu._pipeline.search(frame, regions)
            assert len(expected.found) and (not gpu or found.counts.tolist() == expected.counts.tolist())
            (assert_same if gpu else assert_close)(found.found, expected.found)
        if gpu and detector.uses_cuda_graph:
            assert calls[1] == calls[3] == calls[4] and calls[4]["cuGraphLaunch"] == 2


def test_calls_from_many_threads_and_from_inside_a_stream(detector, assert_as_on_cpu):
    images = [scene(seed, (150 + seed % 3 * 40, 300)) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        pending = pool.map(detector, images)
        nested = [(found, detector(image)) for image, found in detector.stream(images)]
        for image, *results in zip(images, pending, *zip(*nested, strict=True), strict=True):
            for found in results:
                assert_as_on_cpu(found, image)


def test_opened_used_and_closed_on_three_different_threads(engine, assert_as_on_cpu):
    def elsewhere(function, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments).result()

    detector = elsewhere(Detector, engine)
    assert_as_on_cpu(elsewhere(detector, scene()), scene())
    elsewhere(detector.close)
    with pytest.raises(EngineError, match="closed"):
        detector(scene())


def test_results_and_lent_frames_outlive_the_detector(engine, assert_as_on_cpu):
    with Detector(engine) as detector:
        lent, first = detector.lend_frame((180, 320)).planes[0][10:], detector(scene(0))
        unfinished = detector.stream([scene(1), scene(2)])
        next(unfinished)
    lent[:] = 7
    assert (lent == 7).all()
    assert_as_on_cpu(first, scene(0))
    assert_as_on_cpu(next(unfinished)[1], scene(2))


@pytest.mark.parametrize(
    ("image", "message"),
    [(np.zeros((9, 9, 3), np.float32), "float32"), (np.zeros((3, 9, 9), np.uint8), "channels last"), ([1], "list")],
)
def test_a_bad_frame_is_refused_and_the_next_one_works(detector, assert_as_on_cpu, image, message):
    with pytest.raises(InputError, match=message):
        detector(image)
    assert_as_on_cpu(detector(scene()), scene())


@pytest.mark.parametrize("model", ["yolo26n", "yolo11n"])
@pytest.mark.slow
def test_real_video_gives_the_cpus_boxes(gpu, gpu_backend, shared, model):
    if gpu and (gpu_backend != "tensorrt" or gpu.integrated != (model == "yolo26n")):
        pytest.skip("each model is simulated once")
    engine = build_engine(shared / "models" / f"{model}-coco.onnx", backend=gpu_backend, precision="fp32").path
    pytest.importorskip("av")
    boxes = 0

    def decoded_into(lent):
        for decoded in open_source(shared / "video" / "uav0000339_overlay.mp4"):
            for target, plane in zip(lent[decoded.index % 2].planes, decoded.planes, strict=True):
                target[:] = plane
            yield lent[decoded.index % 2]

    with Detector(engine) as on_gpu, Detector(engine, backend="onnxruntime") as on_cpu:
        for frame, found in on_gpu.stream(decoded_into([on_gpu.lend_frame((540, 960), "i420") for _ in range(2)])):
            expected = on_cpu(frame)
            boxes += len(expected)
            if gpu:
                assert_same(found, expected)
            elif len(expected) >= 10:
                assert_close(found, expected, share=0.8)
    assert boxes > 1000
    if gpu and gpu.integrated:
        assert gpu.copied_bytes[-275:] == [JOB_BYTES] * 275, "one of the clip's 275 frames was copied"


@simulated
def test_a_frame_is_one_graph_launch_and_allocates_nothing(gpu, trt_engine):
    with Detector(trt_engine) as detector:
        list(detector.stream([scene(0), scene(1)]))
        gpu.calls.clear()
        for size_hw in [(180, 320), (90, 160), (320, 180), (180, 320)]:
            detector(scene(2, size_hw))
        calls = {name: count for name, count in gpu.calls.items() if not name.startswith("cuCtx")}
        assert calls == {"cuGraphLaunch": 4, "cuEventRecord": 4, "cuEventSynchronize": 4} | (
            {} if gpu.integrated else {"cuMemcpyHtoDAsync": 4}
        )


@simulated
def test_no_wait_for_a_frame_keeps_a_core_busy(gpu, trt_engine):
    with Detector(trt_engine, tile=True) as detector:
        list(detector.stream([scene(0), scene(1)]))  # setting up may spin
        gpu.spinning_waits = gpu.calls["cuEventSynchronize"] = 0
        list(detector.stream([scene(0), scene(1)]))
        assert gpu.calls["cuEventSynchronize"] and not gpu.spinning_waits


@simulated
@pytest.mark.parametrize("pixel_format", ["bgr", "nv12"])
def test_a_lent_frame_is_not_copied_on_a_jetson_and_uploaded_once_elsewhere(gpu, trt_engine, pixel_format):
    with Detector(trt_engine) as detector:
        frame = detector.lend_frame((180, 320), pixel_format)
        gpu.copied_bytes.clear()
        gpu.calls.clear()
        detector(frame)
        assert gpu.copied_bytes == [*([] if gpu.integrated else [plane.size for plane in frame.planes]), JOB_BYTES]
        assert not gpu.calls["cuMemHostAlloc"], "it went through a staging buffer"
        in_place = 0 <= gpu.frame_addresses[-1] - gpu.device_address(frame.planes[0].ctypes.data) < 3
        assert in_place == gpu.integrated


@simulated
def test_streaming_has_two_frames_in_flight_and_holds_them(owner, device, gpu, trt_engine):
    arrays = []

    def camera():
        for seed in range(4):
            arrays.append(weakref.ref(array := InterfaceArray(owner, device.context, scene(seed), names_stream=False)))
            yield array

    in_flight, launch = [], gpu.cuGraphLaunch
    with Detector(trt_engine) as detector:
        gpu.cuGraphLaunch = lambda *given: (launch(*given), in_flight.append(gpu.frames_in_flight()))
        list(detector.stream(camera()))
        assert in_flight == [1, 1, 2, 2]  # the first is waited for, until a second buffer shows that there are two
        result = detector._pipeline.submit(Frame((next(camera()),)))
        gc.collect()
        assert [array() is not None for array in arrays] == [False] * 4 + [True]
        assert len(result()[0])


@simulated
@pytest.mark.parametrize("made_first", ["context", "detector"])
def test_beside_a_pycuda_context(gpu, trt_engine, assert_as_on_cpu, made_first):
    pycuda_context, image = 0x7000, scene()
    with ExitStack() as stack:
        detector = stack.enter_context(Detector(trt_engine)) if made_first == "detector" else None
        stack.enter_context(current(pycuda_context))
        detector = detector or stack.enter_context(Detector(trt_engine))
        array = InterfaceArray(stack, pycuda_context, image, names_stream=False)
        assert_as_on_cpu(detector(array), image)
        assert gpu.stack == [pycuda_context]
        assert gpu.calls["cuMemcpyPeerAsync"] == (made_first == "detector")


@simulated
def test_pooled_memory_of_no_context_is_read_in_place(owner, device, gpu, trt_engine, assert_as_on_cpu):
    array = InterfaceArray(owner, device.context, scene())
    gpu.allocations[array.address].pooled = True
    with Detector(trt_engine) as detector:
        assert_as_on_cpu(detector(array), scene())
    assert gpu.frame_addresses[-1] == array.address + 2


@simulated
def test_memory_that_is_not_the_gpus_is_refused(trt_engine):
    image = scene()
    impostor = type("Impostor", (), {"__cuda_array_interface__": image.__array_interface__})()
    with Detector(trt_engine) as detector, pytest.raises(InputError, match="not in memory that CUDA knows"):
        detector(impostor)


@simulated
@pytest.mark.parametrize("failure", ["capture", "instantiate"])
def test_it_runs_without_a_graph_if_one_cannot_be_made(gpu, trt_engine, play_tensorrt, assert_as_on_cpu, failure):
    play_tensorrt("10.16").uncapturable = failure == "capture"
    gpu.failing = {"cuGraphInstantiateWithFlags": 801} if failure == "instantiate" else {}
    with Detector(trt_engine) as detector:
        assert not detector.uses_cuda_graph
        for seed in range(3):
            assert_as_on_cpu(detector(scene(seed)), scene(seed))


@simulated
@pytest.mark.parametrize(
    "function", ["cuModuleLoadData", "cuMemHostAlloc", "cuMemAlloc", "cuLaunchKernel", "cuEventCreate"]
)
def test_a_failure_while_opening_is_clear_and_leaks_nothing(gpu, trt_engine, function):
    gpu.failing = {function: 2}
    with pytest.raises(DeviceError, match=r"OUT_OF_MEMORY\. Close other programs"):
        Detector(trt_engine)
    gc.collect()
    assert not gpu.live_objects()


@simulated
def test_a_forgotten_detector_frees_its_memory(gpu, trt_engine):
    detector = Detector(trt_engine)
    detector._pipeline.submit(Frame((scene(),)))
    assert gpu.live_objects()
    del detector
    gc.collect()
    assert not gpu.live_objects()


@simulated
def test_nvrtc_newer_than_the_driver_is_named(gpu, trt_engine):
    gpu.driver_version = 11040
    with pytest.raises(DeviceError, match="the driver is for CUDA 11"):
        Detector(trt_engine)


@pytest.mark.real_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_real_arrays_written_on_a_busy_side_stream(detector, assert_as_on_cpu, library):
    module, image = pytest.importorskip(library), scene()
    with module.cuda.stream(module.cuda.Stream()) if library == "torch" else module.cuda.Stream(non_blocking=True):
        upload = (lambda x: module.as_tensor(x).cuda()) if library == "torch" else module.asarray
        source, busy = upload(image), upload(np.ones((4096, 4096), np.float32))
        for _ in range(20):
            busy = busy @ busy
        found = detector(source + 0)
    assert_as_on_cpu(found, image)


@pytest.mark.real_gpu
def test_opening_beside_a_thread_that_keeps_the_gpu_busy_and_leaking_nothing(device, engine, assert_as_on_cpu):
    torch, stop = pytest.importorskip("torch"), threading.Event()

    def busy():
        while not stop.is_set():
            torch.ones(1000, device="cuda").sum().item()

    def free_mb():
        gc.collect()
        torch.cuda.empty_cache()
        with current(device.context):
            return cu.cuMemGetInfo()[1] >> 20

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(busy)
        try:
            with Detector(engine) as detector:
                assert_as_on_cpu(detector(scene()), scene())
        finally:
            stop.set()
        other.result()
    before_mb = free_mb()
    for _ in range(10):
        Detector(engine).close()
    assert before_mb - free_mb() < 32
