"""ONNX-to-ONNX passes."""
