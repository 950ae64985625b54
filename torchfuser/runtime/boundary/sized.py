"""A graph at one set of sizes, with all that stands between its caller and its host program."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torchfuser.runtime.boundary.arguments import Conformed
from torchfuser.runtime.boundary.shared_results import Pairs, sharing_versions
from torchfuser.runtime.program import Linked, Runnable
from torchfuser.runtime.replay.replay import Replay


class Sized:
    def __init__(self, linked: Linked, sizes: Mapping[str, Any], may_replay: bool, shared_results: Pairs) -> None:
        self.linked, self.expected = linked, linked.program.expected
        self.sizes, self.shared_results = sizes, shared_results
        program = linked.replayed(sizes, linked.gpu) if may_replay and linked.gpu is not None else linked.run
        self.replay = program if isinstance(program, Replay) else None  # if it is replayed whole
        self.run = self.around(program)

    def around(self, run: Runnable, trusted: Collection[int] = ()) -> Runnable:
        """The arguments in the `trusted` places are not checked."""
        run = self.linked.on_its_device(run)
        if expected := [each for each in self.expected if each.place not in trusted]:
            run = Conformed(run, expected, self.sizes)
        if self.shared_results:
            run = sharing_versions(run, self.shared_results)
        return run


SizedFor = Callable[[list[Any]], Sized]  # of the arguments of a call
