"""Stand-ins at fixed addresses for the tensors of a replay whose own addresses move, and the copies between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from torchfuser.runtime.memory import span_bytes
from torchfuser.runtime.replay import graphs

FEWEST_BATCHED = 4  # tensors; a batch goes through PyTorch's dispatcher, and a single copy straight to the driver
# Estimates of the host's time for the copies, by which a replay judges whether staging pays.
HOST_US_PER_CALL = 4.0
HOST_US_PER_TENSOR = 0.5
# On CUDA, `_foreach_copy_` raises for others, such as the uint64 of FlashAttention's random state.
BATCHED_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}

_address = torch.Tensor.data_ptr


class Copies:
    """A training step moves hundreds of tensors, so dense ones of one dtype are copied by one call."""

    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        groups: dict[Any, list[int]] = defaultdict(list)
        for slot, tensor in stand_ins.items():
            batched = tensor.dtype in BATCHED_DTYPES and is_non_overlapping_and_dense_or_false(tensor)
            groups[tensor.dtype if batched else slot].append(slot)
        many = [slots for slots in groups.values() if len(slots) >= FEWEST_BATCHED]
        few = [slot for slots in groups.values() if len(slots) < FEWEST_BATCHED for slot in slots]
        self.batches = [(itemgetter(*slots), [stand_ins[slot] for slot in slots]) for slots in many]
        self.singles = [(slot, _address(stand_ins[slot]), span_bytes(stand_ins[slot])) for slot in few]
        self.host_us = HOST_US_PER_CALL * (len(many) + len(few)) + HOST_US_PER_TENSOR * len(stand_ins)

    def to_stand_ins(self, slots: Sequence[Any], stream: int) -> None:
        for pick, stand_ins in self.batches:
            torch._foreach_copy_(stand_ins, pick(slots))
        for number, stand_in, nbytes in self.singles:
            graphs.copy(stand_in, _address(slots[number]), nbytes, stream)

    def from_stand_ins(self, slots: Sequence[Any], stream: int) -> None:
        for pick, stand_ins in self.batches:
            torch._foreach_copy_(pick(slots), stand_ins)
        for number, stand_in, nbytes in self.singles:
            graphs.copy(_address(slots[number]), stand_in, nbytes, stream)
