"""A graph step in each engine's file format: ONNX, TorchScript and int8."""
