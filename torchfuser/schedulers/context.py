"""What every scheduling decision may depend on."""

import json
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchfuser.ir.nest import WARP_THREADS
from torchfuser.ir.sizes import Size, divides, power_of_two_above
from torchfuser.ir.target import H100, Example, Target

RULES_FILE = Path(__file__).with_name("tile_rules.json")
USUAL_WARPS = 4  # of a program: one for each of an SM's schedulers
MOST_WARPS = 32  # that CUDA allows a program
HELD_ACROSS_WAITS = 64  # of a thread's registers, at first: half of those that it has
FEWEST_LANES = WARP_THREADS  # to which a tile shrinks: one for each thread of a warp


@dataclass(frozen=True)
class TileRules:
    """Tile sizes for a GPU with an H100's register file. benchmarks/refit.py fits them to a GPU."""

    pointwise_bytes: int  # of a pointwise tile, in its narrowest large tensor
    pointwise_row_bytes: int  # of one row of a 2-D pointwise tile
    transpose_elements: int  # of a tile whose operands disagree on the fast axis
    row_elements: int  # of a tile of short rows
    loop_elements: int  # of one step of a serial loop
    long_loop_elements: int  # of one step, when an SM has one program
    column_bytes: int  # contiguous bytes across a reduction of outer axes
    held_elements: int  # live values of a row that stays in registers
    thread_elements: int  # per thread, until a program has eight warps
    programs_per_sm: int  # of a split reduction, so that all are resident at once
    striding_warps_per_sm: int  # when programs stride over rows and keep column partials
    loop_stages: int  # of a loop whose programs are too few to hide each other's latency


FITTED_RULES = TileRules(**json.loads(RULES_FILE.read_text()))


@dataclass(frozen=True)
class Context:
    target: Target
    example: Example
    most_held: int = 0  # registers of a thread that hold rows across a wait. With none, no program waits for another
    # These are lowered to plan again after a kernel took more shared memory than the GPU has.
    most_lanes: int = sys.maxsize  # of a tile
    most_stages: int = sys.maxsize  # of a loop
    most_shared_bytes: int = sys.maxsize  # as estimated for a product's tile
    most_registers: int = sys.maxsize  # likewise, and lowered after such a kernel has spilled

    @cached_property
    def rules(self) -> TileRules:
        """Tiles shrink with the register file, and stay within the limits above."""
        sized = {name: value for name, value in vars(FITTED_RULES).items() if name.endswith(("_bytes", "_elements"))}
        del sized["thread_elements"], sized["column_bytes"]
        for name, value in sized.items():
            sized[name] = max(value * self.target.registers // H100.registers, FEWEST_LANES)
            if name != "held_elements":  # it counts registers, of which a lane may take several
                sized[name] = min(sized[name], self.most_lanes)
        stages = min(FITTED_RULES.loop_stages, self.most_stages) if self.target.prefetches else 1
        return replace(FITTED_RULES, **sized, loop_stages=stages)

    def estimate(self, size: Size) -> int:
        return max(self.example.estimate(size), 1)

    def aligned(self, size: Size, width: int) -> bool:
        return divides(width, size) or (self.example.assumable(size) and self.example.estimate(size) % width == 0)


def leaves_many_idle(length: int, block: int) -> bool:
    """Whether covering a length by blocks leaves more than an eighth as many lanes idle."""
    return 8 * (-length % block) > length


def fitting_block(length: int, most: int) -> int:
    """The largest block that leaves few lanes idle."""
    block = min(power_of_two_above(length), most)
    while block > 1 and leaves_many_idle(length, block):
        block //= 2
    return block
