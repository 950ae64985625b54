"""A torch.compile backend that fuses memory-bound operators into Triton kernels.

`torch.compile(model, backend="torchfuser")` needs no import. This module has the tools around it.
"""

from torchfuser.debug.report import Report
from torchfuser.errors import (
    CompilerBug,
    DumpError,
    IndexOutOfRange,
    LaunchError,
    OptionError,
    TorchfuserError,
    WrongFakeResult,
)
from torchfuser.frontend.explain import explain

__all__ = [
    "CompilerBug",
    "DumpError",
    "IndexOutOfRange",
    "LaunchError",
    "OptionError",
    "Report",
    "TorchfuserError",
    "WrongFakeResult",
    "explain",
]
