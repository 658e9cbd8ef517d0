"""sgang.keep."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from sgang._keep import opening
from sgang._keep.items import Values
from sgang._keep.keeper import COPY_EVERY, Keeper
from sgang._keep.loaders import Position
from sgang._keep.omissions import Omissions
from sgang._keep.opening import Identity, Opening
from sgang._keep.state import State
from sgang._keep.values import UnsupportedError
from sgang._library import Error


def keep(*objects: Any, variables: str | Iterable[str] = (), copy_every: int = COPY_EVERY) -> Kept:
    """Gives the objects the state that was rescued or saved, if there is any, and keeps it from now
    on. Every rank calls it, with the same kinds of object in the same order.

    They may be models, also under DDP, FSDP2 or DeepSpeed, optimizers, schedulers, scalers,
    loaders, an Accelerator, generators, dicts of plain values, and whatever has a state_dict().
    `variables` names global variables of the caller that are kept too. State that no other rank has
    is copied every `copy_every` steps.
    """
    if copy_every < 1:
        raise ValueError(f"copy_every is {copy_every}, and must be at least 1")
    names = variables.replace(",", " ").split() if isinstance(variables, str) else list(variables)
    scope = sys._getframe(1).f_globals
    if missing := [name for name in names if name not in scope]:
        raise NameError(f"sgang.keep: {missing[0]} is not a global variable; put it in a dict")
    state = State()
    try:
        state.add(*objects)
        state.items += [Values(scope, names)] if names else []
        state.small(None)
    except UnsupportedError as error:
        state.patches.undo()
        raise TypeError(f"sgang.keep cannot keep this loop: {error}") from None
    return Kept(state, copy_every)


class Kept:
    """One loop. `step` is how many steps it has finished, and `epoch` the present epoch."""

    def __init__(self, state: State, copy_every: int) -> None:
        self.step = self.epoch = 0
        self._state = state
        self._keeper: Keeper | None = None
        self._used = False
        agent = opening.connect(asked=True)
        if agent is None:
            return
        door = Opening(agent, Identity(state.settings()))
        saved = door.find()
        keeper = self._keeper = door.keeper(saved, copy_every, state)
        keeper.samples = lambda: self._samples() * agent.ranks
        if saved is not None:
            state.keep_settings(door.changed)
            opening.load(keeper, saved)
            self.step = keeper.step
        opening.describe_for_export(keeper)
        Omissions(keeper, lambda: self.step)
        self._counted = self.step, 0

    def _samples(self) -> int:
        """In a step, going by the batches that the first loader has given since the last call."""
        if not self._state.positions:
            return 0
        position = self._state.positions[0]
        (step, batches), self._counted = self._counted, (self.step, position.batches)
        return position.batch_size() * (position.batches - batches) // max(self.step - step, 1)

    def steps(self, total: int) -> Iterator[int]:
        """The numbers of the steps that are left, from the first that has not been taken."""
        self._use(total)
        try:
            self._go_on("step", self.step, total)
            while self.step < total:
                if self._keeper is not None:
                    self._keeper.commit(self.step)
                yield self.step
                self.step += 1
            self._finish()
        finally:
            self._close()

    def epochs(self, total: int) -> Iterator[int]:
        """The numbers of the epochs that are left. Each is one pass over the first loader, and a
        step is one of its batches. In the first, the loader gives only the batches that are left.
        """
        if not self._state.positions:
            raise TypeError("kept.epochs() needs a loader among what sgang.keep was given")
        position = self._state.positions[0]
        self._use(total * _length(position))
        self.epoch = position.passes - position.in_pass()
        position.before_batch = lambda: self._before_batch(position)
        self._taken = position.batches
        try:
            self._go_on("epoch", self.epoch, total)
            while self.epoch < total:
                yield self.epoch
                self._count_steps(position)
                self.epoch += 1
                if position.passes != self.epoch:
                    raise Error("an epoch of kept.epochs() must iterate over its loader once")
            position.end_pass()
            self._finish()
        finally:
            self._close()

    def _count_steps(self, position: Position) -> None:
        self.step += position.batches - self._taken
        self._taken = position.batches

    def _before_batch(self, position: Position) -> None:
        self._count_steps(position)
        if self._keeper is not None:
            self._keeper.commit(self.step, new_pass=position.taken == 0)

    def _use(self, total: int) -> None:
        if self._used:
            raise Error("what sgang.keep returns serves one loop; call it again for another")
        self._used = True
        if self._keeper is not None:
            self._keeper.total = total

    def _go_on(self, unit: str, done: int, total: int) -> None:
        if self._keeper is not None and done > total:
            text = (
                f"the checkpoint is at {unit} {done}, past the loop's {total}; --fresh starts again"
            )
            opening.fail(self._keeper.agent, text)
        if self._keeper is not None and done < total:
            self._keeper.ending = None

    def _finish(self) -> None:
        keeper = self._keeper
        if keeper is not None and (failure := keeper.finish(self.step, "finished")):
            opening.fail(keeper.agent, f"the last checkpoint was not written: {failure}")

    def _close(self) -> None:
        if self._keeper is not None:
            self._keeper.close()
        self._state.patches.undo()
        # The script may be waiting for the last reference to its model to go.
        self._keeper, self._state = None, State()


def _length(position: Position) -> int:
    try:
        return len(position.loader)
    except TypeError:
        return 0
