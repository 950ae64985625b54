"""Runs the programs of an interpreted launch as threads that take turns, so that one can wait for the others."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from torchfuser.errors import CompilerBug


class _Abandoned(Exception):
    """Another program has failed."""


class Turns:
    """Only one thread runs at a time, and the order is fixed, so a launch always gives the same result."""

    def map(self, body: Callable[[int], None], order: Sequence[int]) -> Sequence[int]:
        self.queue = deque(order)  # of the programs that have not ended. It is the first one's turn
        self.gates = {program: threading.Semaphore(0) for program in order}
        self.seen: dict[int, int] = {}  # what each program has last read from its counter
        self.idle_turns = 0
        self.error: BaseException | None = None
        threads = [threading.Thread(target=self._program, args=(body, n), daemon=True) for n in self.queue]
        for thread in threads:
            thread.start()
        self._begin_turn()
        for thread in threads:
            thread.join()
        if self.error:
            raise self.error
        return order

    def pause(self, seen: int) -> int:
        """Gives each other program a turn. Returns the number of the one that called."""
        program = self.queue[0]
        self.idle_turns = self.idle_turns + 1 if self.seen.get(program) == seen else 0
        self.seen[program] = seen
        if self.idle_turns > len(self.queue):
            raise CompilerBug("all programs of a kernel wait for one another, which would hang a GPU")
        self.queue.rotate(-1)
        self._begin_turn()
        self._await_turn(program)
        return program

    def _program(self, body: Callable[[int], None], program: int) -> None:
        try:
            self._await_turn(program)
            body(program)
        except BaseException as error:  # `map` raises the first
            self.error = self.error or error
        self.idle_turns = 0
        self.queue.popleft()
        self._begin_turn()

    def _begin_turn(self) -> None:
        if self.queue:
            self.gates[self.queue[0]].release()

    def _await_turn(self, program: int) -> None:
        self.gates[program].acquire()
        if self.error:
            raise _Abandoned
