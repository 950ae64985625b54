"""Holds an interpreted kernel whose programs wait for each other to the GPU's memory model.

The interpreter shows each store to all programs at once. A GPU promises that only for a store that comes before a
barrier and a release, and a load that comes after an acquire of the same counter and another barrier.
"""

from collections import defaultdict

import numpy


class TeamAudit:
    """A program stands for all its threads, of which one does each atomic."""

    def __init__(self):
        self.stored, self.loaded = defaultdict(set), defaultdict(set)  # by program; loads only if nothing ordered them
        self.fenced = defaultdict(set)  # the stores that a program's next release would cover
        self.released = defaultdict(frozenset)  # by counter
        self.acquired, self.visible = defaultdict(frozenset), defaultdict(frozenset)

    def access(self, program, kind, addresses):
        touched = set(numpy.unique(addresses).tolist())
        if kind == "store":
            self.stored[program] |= touched
        elif kind == "load":
            self.loaded[program] |= touched - self.visible[program]

    def barrier(self, program):
        self.fenced[program] = set(self.stored[program])
        self.visible[program] = self.acquired[program]

    def atomic(self, program, counter, order, scope):
        if scope == "GPU" and order == "RELEASE":
            self.released[counter] |= self.fenced[program]
        elif scope == "GPU" and order == "ACQUIRE":
            self.acquired[program] = self.released[counter]

    def races(self):
        """Whether a program has loaded what another stores, with no wait between them."""
        writer = {address: program for program, addresses in self.stored.items() for address in addresses}
        return any(writer.get(a, program) != program for program, addresses in self.loaded.items() for a in addresses)
