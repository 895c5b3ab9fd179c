"""From a PyTorch module or an ONNX file to an engine folder."""
