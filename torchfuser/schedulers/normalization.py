"""The normalization scheduler: a reduction that is broadcast back over its own axes.

A row that fits stays in registers (block broadcast). A longer one is walked once per pass, and
when such rows are few, each is spread over several programs (grid broadcast). Under the option
`grid_waits`, several programs hold it together instead (teams.py).
"""

from dataclasses import replace

from torchfuser.ir.expr import Load
from torchfuser.ir.fusion import Fusion, Refusal
from torchfuser.ir.nest import Tiling
from torchfuser.ir.reasons import Code
from torchfuser.nest.cost import waiting_us
from torchfuser.schedulers import rows, teams
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.context import Context


def can_schedule(fusion: Fusion, context: Context) -> Refusal | rows.Rows:
    found = rows.as_rows(fusion, context)
    if isinstance(found, rows.Rows) and found.passes <= 1:
        return Refusal("no reduced value is broadcast back over its own axes", Code.OTHER_SCHEDULERS_JOB)
    return found


def schedule(found: rows.Rows) -> list[Tiling]:
    tilings = rows.schedule("normalization", found)
    reads_again = len(tilings) > 1 or tilings[0].looped
    if found.context.most_held and reads_again and (together := teams.schedule("normalization", found)):
        target, example = found.context.target, found.context.example
        loaded = sum(a.nbytes for a in Accesses(found.fusion, found.context).large if isinstance(a.node, Load))
        saved_us = (found.passes - 1) * loaded / target.bytes_per_us + (len(tilings) - 1) * target.launch_us
        if waiting_us(together, target, example) < saved_us:
            return [replace(together, style=f"{together.style}, in place of {tilings[0].style}")]
    return tilings
