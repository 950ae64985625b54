"""What the forward pass saves, and what the backward pass recomputes."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule


def split_forward_and_backward(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    with torch._functorch.config.patch(ban_recompute_materialized_backward=False):
        return min_cut_rematerialization_partition(joint, inputs, **settings)
