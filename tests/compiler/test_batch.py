import numpy as np
import onnx
import pytest

from aeroedge import Detector, InputError, ModelError, build_engine
from tests.support import models
from tests.support.pictures import assert_close, scene


@pytest.mark.parametrize(("head", "precision"), [("dfl", "fp32"), ("top_k", "fp16"), ("dfl", "int8")])
def test_each_image_of_a_batch_gets_its_own_boxes(frames_folder, head, precision):
    model, given = models.save("model.onnx", head), {"precision": precision, "calibration": frames_folder}
    single, batched = (build_engine(model, f"of{n}", batch=n, head="dense", **given).path for n in (1, 3))
    images = [scene(seed, (120 + seed % 3 * 50, 300)) for seed in range(7)]
    results = list(Detector(batched).stream(images))
    assert len(results) == 7
    for image, found in [*results, (images[4], Detector(batched)(images[4]))]:
        assert_close(found, Detector(single)(image))
    assert [build_engine(batched, batch=n).manifest.contract.batch for n in (None, 1)] == [3, 1]


def test_frames_before_a_failure_come_out_of_a_part_full_batch(onnx_file):
    def camera():
        yield from map(scene, range(5))
        raise InputError("unplugged")

    seen = []
    with pytest.raises(InputError, match="unplugged"):
        seen.extend(Detector(build_engine(onnx_file, batch=4).path).stream(camera()))
    assert len(seen) == 5


def test_tensorrt_rtx_builds_a_batch(onnx_file):
    pytest.importorskip("tensorrt_rtx")
    assert (build_engine(onnx_file, backend="tensorrt", batch=4).path / "model.engine").read_bytes().startswith(b"vtrt")


def test_a_model_that_mixes_its_images_is_refused():
    model = models.yolo_onnx()
    position, first = next((i, node) for i, node in enumerate(model.graph.node) if node.op_type == "Conv")
    model.graph.node.insert(position, onnx.helper.make_node("Sub", ["input", "mean"], ["centred"]))
    model.graph.node.insert(position, onnx.helper.make_node("ReduceMean", ["input"], ["mean"], axes=[0, 2, 3]))
    first.input[0] = "centred"
    first_weights = next(x for x in model.graph.initializer if x.name == first.input[1])
    first_weights.raw_data = np.abs(onnx.numpy_helper.to_array(first_weights)).tobytes()
    onnx.save(model, "model.onnx")
    with pytest.raises(ModelError, match="its images would affect each other"):
        build_engine("model.onnx", batch=2)


@pytest.mark.parametrize(
    ("given", "message"), [({"batch": 65}, "from 1 to 64"), ({"batch": 2, "head": "sparse"}, "dense")]
)
def test_bad_batches(onnx_file, given, message):
    with pytest.raises(InputError, match=message):
        build_engine(onnx_file, **given)
