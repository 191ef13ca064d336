"""Networks from PyTorch and Flax, and policies to ONNX. Each library is imported only when it is used."""
