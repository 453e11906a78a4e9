"""An update's arithmetic: in plain PyTorch, in CUDA graphs, or in compiled CPU kernels."""
