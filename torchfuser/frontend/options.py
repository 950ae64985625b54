"""What torch.compile's `mode` and `options` may say."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import torch

from torchfuser.compat.tracing.ops import all_op_names, is_composite
from torchfuser.errors import OptionError

# Inductor's modes trade compile time and safety for speed. Here they differ only in whether products are timed.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
PRODUCTS = ("auto", "library", "generated")

# ATen's prefixes and suffixes for the op that users know as softmax, layer_norm or batch_norm.
_VARIANT = re.compile(r"^_?(native_|cudnn_)?|_legit(_functional|_no_training)?$")


@dataclass(frozen=True)
class Options:
    max_plans: int = 12  # per graph with dynamic sizes; the last one covers every size
    min_group_size: int = 1  # connected ops that are fewer than this run as ATen calls
    unfused_ops: Collection[Any] = ()  # ops, or their names, that run as ATen calls
    replay: bool = True  # launch-bound graphs are replayed as CUDA graphs
    overlap_launches: bool = False  # programmatic dependent launch, from sm_90
    grid_waits: bool = False  # programs that share a row keep it in registers, and wait for each other
    parallel_branches: bool = True  # replayed graphs run independent matrix products side by side
    save_like_eager: bool = False  # inputs and results that eager does not save may be overwritten
    products: str = "auto"  # who multiplies matrices: whichever is estimated faster, the library, or our kernels
    autotune: bool = False  # close calls and tiles of products are timed on the GPU

    def __post_init__(self) -> None:
        for name in ("max_plans", "min_group_size"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise OptionError(f"{name} must be a positive integer, not {value!r}")
        for name in ("replay", "overlap_launches", "grid_waits", "parallel_branches", "save_like_eager", "autotune"):
            if type(value := getattr(self, name)) is not bool:
                raise OptionError(f"{name} must be True or False, not {value!r}")
        if self.products not in PRODUCTS:
            raise OptionError(f"products must be one of {', '.join(map(repr, PRODUCTS))}, not {self.products!r}")
        if not isinstance(self.unfused_ops, list | tuple | set | frozenset):
            raise OptionError(f"unfused_ops must be a list of ops or of their names, not {self.unfused_ops!r}")
        object.__setattr__(self, "unfused_ops", tuple(sorted(map(_checked_name, self.unfused_ops))))

    def leaves_unfused(self, target: Any) -> bool:
        if not self.unfused_ops or not isinstance(target, torch._ops.OpOverload):
            return False
        return _name(target.name()) in self.unfused_ops


@cache
def _name(qualified: str) -> str:
    """One name for all of an op's overloads and variants: "aten::_softmax.out" is "aten.softmax"."""
    namespace, name = qualified.split("::")
    name = name.split(".")[0]
    if namespace == "aten":
        name = _VARIANT.sub("", name)
    return f"{namespace}.{name}"


def _checked_name(op: Any) -> str:
    if not isinstance(op, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise OptionError(f"unfused_ops takes names, or ops from torch.ops, and not {op!r}")
    parts = str(op).split(".")
    name = _name("::".join(parts[:2] if len(parts) > 1 else ["aten", *parts]))
    functional = (known for known in all_op_names() if not re.search(r"\.\w*out$", known))
    matches = [known for known in functional if _name(known) == name]
    if not matches:
        raise OptionError(f"unfused_ops names {op!r}, and PyTorch has no such op")
    if all(map(is_composite, matches)):
        raise OptionError(f"unfused_ops names {op!r}, which PyTorch traces as other ops; `explain` shows their names")
    return name


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; torchfuser knows: {', '.join(MODES)}")
    known = [option.name for option in fields(Options)]
    if unknown := [name for name in options or () if name not in known]:
        raise OptionError(f"unknown option {', '.join(map(repr, unknown))}; torchfuser knows: {', '.join(known)}")
    tuned = {"autotune": True} if mode and mode.startswith("max-autotune") else {}
    return Options(**{**tuned, **(options or {})})
