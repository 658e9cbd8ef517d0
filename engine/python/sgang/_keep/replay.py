"""Goes on from state that was copied in the middle of a step.

A death can find the survivors past an update, while the dead rank's last note is from before it.
The ranks then start at that note, with the newer weights, and run the step's body again. That
brings their random states and their data forward. What the body computes up to the update is
wrong, so each backward pass gets the loss and the buffers that it first had, and the update is
replaced by its known result. The rest of the step then runs as it would have.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sgang._keep.saved import BACKWARD, COMMIT, Saved
from sgang._keep.state import State
from sgang._keep.values import decode


class Replay:
    def __init__(self, saved: Saved, state: State, same_ranks: bool) -> None:
        self._saved, self._state = saved, state
        self._mark: int = saved.about["mark"]
        self._updates: int = saved.about["updates"]
        # The groups of tensors that the script had changed by hand since then, and will again.
        self._ahead: list[str] = saved.about["ahead"]
        notes = saved.notes if same_ranks else []
        self._backward = [n for n in notes if n.kind == BACKWARD and n.updates < self._updates]
        self._commits = {n.mark: n for n in notes if n.kind == COMMIT and n is not saved.commit}
        self._at = saved.commit.mark, saved.commit.updates
        self.done = self._has_arrived() and not self._ahead

    def _has_arrived(self) -> bool:
        return self._at[0] >= self._mark and self._at[1] >= self._updates

    def lacks_update(self) -> bool:
        """Alike on every rank."""
        return self._at[1] < self._updates

    def before_backward(self, loss: Tensor) -> None:
        if self._backward and self._backward[0].updates == self._at[1]:
            content = self._backward.pop(0).content
            first_loss, states = decode(content, lambda _: _Unknown)
            if first_loss is not None and loss.numel() == 1:
                loss.data.fill_(first_loss)
            for number, state in states.items():
                if not _has_unknown(state):
                    self._state.counted()[number].load_after_forward(state)

    def before_update(self) -> None:
        if self._has_arrived():
            self._finish()

    def after_update(self) -> None:
        self._at = self._at[0], self._at[1] + 1
        self._backward = [note for note in self._backward if note.updates >= self._at[1]]
        if self._at[1] == self._updates:
            self._state.load_large(self._saved.copy)
            for item, state in zip(self._state.counted(), self._saved.about["after_update"]):
                item.load_after_update(state)
            self.done = self._has_arrived() and not self._ahead

    def commit(self, mark: int) -> None:
        if mark == self._at[0]:
            return
        if self._has_arrived():
            return self._finish()
        self._at = mark, self._at[1]
        if self.lacks_update():
            return
        self._state.load_large(self._saved.copy, list(self._state.groups()), on_all_ranks=False)
        if mark in self._commits:
            _, states, _, random = self._state.read_small(
                self._commits[mark].content, self._saved.copy
            )
            self._state.load_small(states, random)
        self.done = self._has_arrived() and not self._ahead

    def _finish(self) -> None:
        self._state.load_large(self._saved.copy, self._ahead, on_all_ranks=False)
        self.done = True


class _Unknown:
    """A large tensor, of which a backward pass makes no copy."""


def _has_unknown(state: Any) -> bool:
    if isinstance(state, (dict, list, tuple)):
        return any(map(_has_unknown, state.values() if isinstance(state, dict) else state))
    return state is _Unknown
