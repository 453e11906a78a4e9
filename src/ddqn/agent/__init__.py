"""The algorithm. Arrays and tensors only: no Gymnasium, files or printing."""
