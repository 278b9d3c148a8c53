"""Whether the model is ruined: it is if a snapshot does well where it now does badly."""

import math
from typing import NamedTuple

from lightsplat.guards.context import Context, StepNotes
from lightsplat.guards.explain.rerun import SavedBatch, rerun
from lightsplat.guards.observe.probe import Probe
from lightsplat.guards.remedy.recovery import Recovery
from lightsplat.guards.remedy.snapshots import Snapshot

_NO_CHANGE = 0.1  # dB


class _Falls(NamedTuple):
    """Of the score, in dB."""

    ruin: float
    decline: float  # which is reported, if a run ends so


_WITH_CAUSE = _Falls(0.5, 0.5)  # a leap in a learning rate, or an overwritten tensor
_UNTRAINED = _Falls(1.0, 0.2)  # with no update since the snapshot
_WITH_LOSS = _Falls(2.0, 0.5)  # which has risen too
_ALONE = _Falls(4.0, 2.0)  # healthy scores swing by 1 dB, with the views that were trained last
_AFTER_EDIT = _Falls(6.0, 6.0)  # new Gaussians take time to settle


class Comparison(NamedTuple):
    ruined: bool
    both_ran: bool = False
    how: str = ""  # it has got worse, in words. Without `ruined`, too little to act on
    failed: bool = False  # it ends ruined, with no snapshot that it should go back to


class Comparer:
    def __init__(self, run: Context, recovery: Recovery, probe: Probe) -> None:
        self._run, self._recovery, self._probe = run, recovery, probe

    def by_loss(self, step: StepNotes, batch: SavedBatch, is_lasting: bool) -> Comparison | None:
        """Runs the step again, once with each. None if it cannot be run."""
        if math.isnan(loss := self._loss_on(batch)):
            return None
        recovery = self._recovery
        if loss <= step.usual_loss + step.margin and loss < math.inf:
            return Comparison(False, recovery.can_roll_back())
        how = f"its loss is {loss:.3g}, from about {step.usual_loss:.3g}"
        if not recovery.can_roll_back():
            return Comparison(is_lasting, how=how * is_lasting)
        with recovery.at(recovery.snapshot):
            ruined = self._loss_on(batch) + (0 if loss == math.inf else step.margin) < loss
        return Comparison(ruined, True, how * ruined)

    def _loss_on(self, batch: SavedBatch) -> float:
        """Over all ranks. It is infinite if the step is faulty, and NaN if it cannot be run."""
        result = rerun(self._run.state, batch)
        loss = math.inf if result.faulty else math.nan if result.error else result.loss
        return float(self._run.ranks.table([loss]).mean())

    def by_score(self, step: StepNotes) -> Comparison | None:
        """On the probe's views. None if there are none. The snapshot to go back to is chosen."""
        run, recovery, now = self._run, self._recovery, step.readings
        if not self._probe.views:
            return None
        if not recovery.can_roll_back():
            fall = run.progress.best_score - self._probe.score(views=1) if now.last_step else 0.0
            how = f"it scores {fall:.1f} dB less"
            return Comparison(False, how=how, failed=True) if fall > _ALONE.ruin else None
        candidates, saved = recovery.candidates(), (recovery.best or recovery.snapshot).values
        if run.splats and not now.last_step and run.splats.opacities_were_reset(saved):
            run.reset_step = run.step
        score, decline, failed, is_no_worse = self._probe.score(), "", False, True
        for snapshot in candidates:
            before_reset = (snapshot.step or 0) <= run.reset_step
            if before_reset and not now.last_step:
                is_no_worse = False  # which only the end of the run can show
                continue
            fall = (then := self._score_of(snapshot)) - score
            how = f"it scores {score:.1f} dB, from {then:.1f} dB at step {snapshot.step:,}"
            limits = self._limits(step, snapshot)
            if fall > limits.ruin and not before_reset:
                recovery.choose(snapshot)
                return Comparison(True, True, how)
            if now.last_step and fall > limits.decline:
                decline, failed = how, fall > limits.ruin
            is_no_worse &= fall <= _NO_CHANGE
        if is_no_worse:  # though the loss may be at a new level
            recovery.accept_level()
        return Comparison(False, True, decline, failed)

    def _limits(self, step: StepNotes, snapshot: Snapshot) -> _Falls:
        run, now = self._run, step.readings
        if now.rate_leap or step.overwritten:
            return _WITH_CAUSE
        if snapshot.step == run.loop.step:
            return _UNTRAINED
        if not now.last_step and self._recovery.is_settling_since(snapshot):
            return _AFTER_EDIT
        return _WITH_LOSS if now.high_loss or run.progress.loss_has_risen() else _ALONE

    def _score_of(self, snapshot: Snapshot) -> float:
        views = len(self._probe.views)
        if views not in snapshot.scores:
            with self._recovery.at(snapshot):
                snapshot.scores[views] = self._probe.score()
        return snapshot.scores[views]

    def score_new_snapshot(self) -> None:
        """Near the end, where it will be needed, and while that takes no copy of the state."""
        run, snapshot = self._run, self._recovery.snapshot
        near_end = run.loop.total_steps - run.step <= self._recovery.interval
        if self._probe.views and snapshot.step == run.step and near_end:
            snapshot.scores[len(self._probe.views)] = self._probe.score()

    def keep_last_update(self) -> None:
        """Unless it has made the model worse. Then whatever spoils it later costs no step."""
        recovery, views = self._recovery, len(self._probe.views)
        before = recovery.snapshot.scores.get(views)
        if before is None:
            return
        score = self._probe.score()
        if score >= before - _NO_CHANGE or self._run.progress.loss_has_fallen():
            recovery.take_snapshot(if_sound=recovery.state_is_sound(), step=self._run.step + 1)
            if recovery.snapshot.step == self._run.step + 1:
                recovery.snapshot.scores[views] = score
