"""What we add to the autograd.Function that AOTAutograd defines for each graph."""

from contextlib import AbstractContextManager
from typing import Any

from torchfuser.compat.autograd import compiled_function
from torchfuser.runtime.boundary.gradients import accept_any_gradients
from torchfuser.runtime.boundary.handover import open_blocks_on_demand
from torchfuser.runtime.boundary.overwritten import watch_saved_tensors


def extending_function() -> AbstractContextManager[None]:
    """Call AOTAutograd inside this."""
    return compiled_function.for_each_defined(_extend)


def _extend(function: Any) -> None:
    accept_any_gradients(function)
    watch_saved_tensors(function)
    open_blocks_on_demand(function)
