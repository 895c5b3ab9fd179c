"""ONNX files, checkpoints and PyTorch modules in; a simplified float graph out."""
