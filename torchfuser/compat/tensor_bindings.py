"""PyTorch's private ways to make a tensor without the dispatcher. They are the C functions themselves, for speed."""

from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

# Each takes a shape and strides, as tuples, and a dtype. CUDA's allocates on the current device.
empty_strided_cpu = _guards._empty_strided_cpu
empty_strided_cuda = _guards._empty_strided_cuda

# Takes a tensor, a shape, strides, and optionally an offset that is added to the tensor's own.
# Like the others, on torch 2.16 it refuses a torch.Size.
reinterpret = _guards._reinterpret_tensor
