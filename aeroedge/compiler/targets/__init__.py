"""All that is particular to TensorRT, OpenVINO or ONNX Runtime."""
