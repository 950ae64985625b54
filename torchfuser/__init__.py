"""A torch.compile backend that fuses memory-bound operators into Triton kernels."""
