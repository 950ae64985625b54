"""Which op of the user's, on which line, a traced node came from."""

import re
from functools import lru_cache
from pathlib import Path

import torch
from torch.fx import Node

from torchfuser.ir.tensor import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(\S.*))?')
_NOT_THE_USERS = (f"{torch.__path__[0]}/", f"{Path(__file__).parents[1]}/")


def origin_of(node: Node) -> Origin:
    op = getattr(node.meta.get("original_aten", node.target), "__name__", "")
    return Origin(node.name, op.split(".")[0], user_line(node.meta.get("stack_trace") or ""))


@lru_cache(maxsize=4096)
def user_line(stack_trace: str) -> str:
    """The innermost frame outside PyTorch, as "file:number: text"."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)] or frames
    return "{}:{}: {}".format(*outside[-1]).strip() if frames else ""
