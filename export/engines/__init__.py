"""Convert a graph step to an engine's file format: `torch.export`, TorchScript, ONNX, or ONNX in int8."""
