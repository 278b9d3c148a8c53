"""The snapshots, and the two remedies that draw on them: repair and rollback."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch

from lightsplat.gaussians.table import drawn_or_trained
from lightsplat.guards.context import Context
from lightsplat.guards.observe.bad_values import BadValues, StateScanner
from lightsplat.guards.remedy.entries import repair_entries
from lightsplat.guards.remedy.rows import remove_rows, tame_rows
from lightsplat.guards.remedy.snapshots import Snapshot
from lightsplat.kernels.conventions import in_range
from lightsplat.utils.log import log

# Removing more of the Gaussians than this is worse than going back to the snapshot.
_MAX_REMOVED = 0.1
_NEW = 3  # steps after an edit of the rows
# Splitting half of the Gaussians can cost 4 dB, which takes this long to win back.
_SETTLING_SHARE, _LONGEST_SETTLING = 0.025, 50  # of the run, and in steps


class Recovery:
    """
    Attributes:
        snapshot: The latest sound state.
        best: While the loss is worse than it has been, the last state from before that.
    """

    def __init__(self, run: Context, scanner: StateScanner) -> None:
        self._run, self._scanner, self._store = run, scanner, run.loop.store
        self.snapshot = Snapshot(run.state, on_host=run.policy.snapshots == "cpu")
        self.best: Snapshot | None = None
        self._first_step = self._checked_step = self._edit_step = run.step
        self._checked_rows = self._row_version()

    @cached_property
    def interval(self) -> int:
        """A hundredth of the run, so that a rollback loses little, within bounds on its cost."""
        given = self._run.policy.check_every_n_steps
        return given or min(max(self._run.loop.total_steps // 100, 20), 100)

    def _row_version(self) -> int | None:
        return None if self._store is None else self._store.version

    def snapshot_is_due(self) -> bool:
        # More often at first, when a few steps are much of what has been learnt.
        gap = min(self.interval, max(4, self._checked_step - self._first_step))
        edited = self._row_version() != self._checked_rows
        return edited or self._run.step - self._checked_step >= gap

    def rows_are_new(self, steps: float = _NEW) -> bool:
        edited = self._row_version() != self._checked_rows
        return edited or self._run.step - self._edit_step < steps

    def is_settling_since(self, snapshot: Snapshot) -> bool:
        """Whether the rows were edited after it, and may not have made up for that yet."""
        steps = min(max(_SETTLING_SHARE * self._run.loop.total_steps, _NEW), _LONGEST_SETTLING)
        return self._run.ranks.any(self.rows_are_new(steps) and not snapshot.has_same_rows())

    def state_is_sound(self) -> bool:
        return not self._scanner.find(thorough=False)

    def take_snapshot(self, *, if_sound: bool, step: int | None = None) -> None:
        """Call it when the state has just been scanned, with whether it passed."""
        run = self._run
        if self._row_version() != self._checked_rows:
            self._edit_step = run.step
        self._checked_step, self._checked_rows = run.step, self._row_version()
        if not if_sound or run.policy.snapshots == "off":
            return
        if not run.progress.has_slipped():
            self.best = None
        elif self.best is None and self.snapshot.step is not None:
            self.best, on_host = self.snapshot, self.snapshot.on_host
            self.best.move_to_host()
            self.snapshot = Snapshot(run.state, on_host=on_host)
        step = run.step if step is None else step
        try:
            self.snapshot.take(step)
        except torch.OutOfMemoryError:
            log.warning("The guards' snapshot does not fit on the device, so it moves to the CPU.")
            self.snapshot = Snapshot(run.state, on_host=True)
            self.snapshot.take(step)
        self.snapshot.lost_steps = run.memory.lost_steps.total()

    def accept_level(self) -> None:
        self.best = None
        self._run.progress.accept()

    def candidates(self) -> list[Snapshot]:
        """The states that the model can go back to, the latest first."""
        kept = [self.snapshot] if self.best is None else [self.snapshot, self.best]
        return [snapshot for snapshot in kept if not self._run.ranks.any(not snapshot.fits())]

    def choose(self, snapshot: Snapshot) -> None:
        """Make it the one that a rollback goes to."""
        if snapshot is self.best:
            self.snapshot, self.best = snapshot, None

    def choose_best(self) -> None:
        for snapshot in self.candidates():
            self.choose(snapshot)

    def repair(self, found: BadValues) -> dict[str, str] | None:
        """Returns what was done; or None, having done nothing, if too many Gaussians are lost."""
        run, snapshot = self._run, self.snapshot
        actions: dict[str, str] = {}
        if (words := self._repair_rows(actions)) is None:
            return None
        # Once rows have been edited, the snapshot's row numbers mean other Gaussians.
        stale = () if self._store is None or snapshot.has_same_rows() else self._store.named()
        tensors, restored, reset = self._scanner.tensors(), 0, 0
        for name in dict.fromkeys(fault.name for _, fault in found):
            union = partial(run.topology.union, tensors[name])
            counts = repair_entries(self._scanner, name, None if name in stale else snapshot, union)
            restored, reset = restored + counts[0], reset + counts[1]
        restored, reset = run.ranks.table([restored, reset]).max(0)
        if restored:
            words.append(f"restored {restored:,.0f} of the values from step {snapshot.step:,}")
        if reset:
            words.append(f"reset {reset:,.0f} of the values, having no earlier copy of them")
        return ({"repaired": ", ".join(words)} if words else {}) | actions

    def _repair_rows(self, actions: dict[str, str]) -> list[str] | None:
        health, snapshot = self._run.splats, self.snapshot
        if health is None:
            return []
        bad = health.union(health.bad_rows())
        if not (count := health.total(bad.sum())):
            return []
        if not self._run.ranks.any(not snapshot.has_same_rows()):
            health.store.restore_rows(bad.nonzero()[:, 0], snapshot.values, snapshot.states)
            return [f"restored {count:,} of the Gaussians from step {snapshot.step:,}"]

        usable = [in_range(t.float()) for t in drawn_or_trained(health.store.standard()).values()]
        lost = health.union(~torch.stack(usable).all(0))
        lost_count, everyone = health.total(lost.sum()), health.total(len(lost))
        too_many = lost_count > _MAX_REMOVED * everyone
        if lost_count == everyone or (too_many and self.can_roll_back()):
            return None
        tame_rows(health, bad & ~lost)
        if lost_count:
            remove_rows(health, lost)
            actions["removed"] = f"removed {lost_count:,} of the Gaussians"
        return [f"tamed {count - lost_count:,} of the Gaussians"] if count > lost_count else []

    def can_roll_back(self, *, alone: bool = False) -> bool:
        fits = self.snapshot.fits()
        return fits if alone else not self._run.ranks.any(not fits)

    def roll_back(self) -> dict[str, str]:
        run, snapshot, lost = self._run, self.snapshot, self._run.memory.lost_steps
        snapshot.restore()
        since = run.loop.step - (snapshot.step or 0)
        lost["undone"] = max(lost["undone"], snapshot.lost_steps + since - lost["skipped"])
        run.progress.forget_recent()
        self._checked_step, self._checked_rows = run.step, self._row_version()
        return {"rolled_back": f"rolled back to step {snapshot.step:,}"}

    @contextmanager
    def at(self, snapshot: Snapshot) -> Iterator[None]:
        """The model is the snapshot's while this is entered."""
        present = Snapshot(self._run.state, on_host=True)  # the device may have no room for it
        present.take(self._run.step)
        try:
            snapshot.restore()
            yield
        finally:
            present.restore()
