"""`swap_tbes`: SSD kernels inside a quantized TorchRec model, with no export."""
