"""Requests and answers as bytes: plain JSON, and the Open Inference Protocol with binary tensors."""
