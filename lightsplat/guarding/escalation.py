"""What follows a step: repair, then rollback, then a stop. Each only if the milder has failed."""

import math
from dataclasses import dataclass, field

from lightsplat import _run
from lightsplat._log import log
from lightsplat.errors import AnomalyError
from lightsplat.guarding.context import Context
from lightsplat.guarding.diagnosis import Diagnoser
from lightsplat.guarding.reading import Turn
from lightsplat.guarding.recovery import Findings, Recovery
from lightsplat.guarding.rehearsal import rehearse
from lightsplat.guarding.reporter import Reporter
from lightsplat.guarding.symptoms import Symptom
from lightsplat.health.incidents import Incident, Origin

_HIGH_STEPS = 3  # in a row, before the model is tried against the snapshot
_BAD_BATCHES = 4  # count as one failure of the model


@dataclass
class Verdict:
    """What the readings of one batch leave to be done at its end."""

    incidents: list[Incident] = field(default_factory=list)
    skipped: bool = False
    suspect_state: bool = False
    culled: bool = False
    much_culled: bool = False
    high_loss: float | None = None
    collapse: Symptom | None = None
    rate_jump: str | None = None
    level: float = 0.0  # the usual loss
    margin: float = math.inf  # how much more is ruin


class Escalation:
    def __init__(
        self, run: Context, recovery: Recovery, diagnoser: Diagnoser, reporter: Reporter
    ) -> None:
        self._run, self._recovery = run, recovery
        self._diagnoser, self._reporter = diagnoser, reporter
        self._skips = self._high = self._calm = 0  # each in a row
        self._failures = 0.0  # skips in a row, weighted by how far the model is to blame
        self._setbacks = 0  # rollbacks, and repairs that cost a step, since the last calm stretch
        self._untried = False  # the last step failed, and nothing has cleared the model of it
        self._last_jump: tuple[int, str] | None = None

    @property
    def calm(self) -> bool:
        return not (self._high or self._untried)

    def after_step(self, verdict: Verdict, turn: Turn, *, last: bool) -> bool:
        """Returns whether the model was found ruined."""
        run, incidents = self._run, verdict.incidents
        incident = incidents[-1] if incidents else None
        self._skips = self._skips + 1 if verdict.skipped else 0
        if not verdict.skipped:
            self._high = 0 if verdict.high_loss is None else self._high + 1
        if verdict.rate_jump is not None:
            self._last_jump = (run.step, verdict.rate_jump)
        blameless = incident is not None and incident.origin.kind in ("batch", "empty")

        self._untried = verdict.skipped and not blameless and (self._untried or self._skips == 1)

        retry = self._skips > 1 and math.log2(self._skips).is_integer()
        doubted = verdict.skipped and not blameless and (retry or last)
        if not verdict.skipped:
            doubted = self._high >= (1 if last else _HIGH_STEPS) or verdict.rate_jump is not None
        # A leap in the learning rate spoils more than the values that it makes absurd.
        ruined = bool(doubted and verdict.rate_jump) and self._try_rollback(verdict, turn)
        mended = False
        if not ruined and run.policy.watches_state and (verdict.suspect_state or last):
            mended = self._check(verdict, turn)
        if not (ruined or mended or verdict.rate_jump) and (doubted or verdict.collapse):
            ruined = self._try_rollback(verdict, turn)
        if verdict.collapse is not None and not ruined:
            incidents.append(self._diagnoser.incident(verdict.collapse, Origin("population")))

        lost = verdict.skipped or (mended and verdict.much_culled)
        self._calm = 0 if lost or ruined else self._calm + 1
        self._setbacks += ruined or (mended and lost)
        if self._setbacks and self._calm >= self._recovery.interval:
            self._setbacks = 0
        if not verdict.skipped or ruined:
            self._failures = 0
        elif incident is not None and incident.kind != "blind_view":  # densifying may mend that
            self._failures += 1 / _BAD_BATCHES if blameless else 1
        if incidents and run.policy.action != "warn":
            if self._failures >= run.policy.patience:
                self.stop(incidents[-1], f"after {self._skips:,} bad steps in a row")
            elif self._setbacks >= run.policy.patience:
                self.stop(incidents[-1], f"after {self._setbacks:,} recoveries that did not hold")
        return ruined

    def check_state(self, turn: Turn | None = None, *, thorough: bool = False) -> list[Incident]:
        """Scan the state between steps, and mend it."""
        verdict = Verdict(suspect_state=thorough)
        self._check(verdict, turn)
        return verdict.incidents

    def _check(self, verdict: Verdict, turn: Turn | None) -> bool:
        run, incidents = self._run, verdict.incidents
        findings = self._recovery.find(thorough=verdict.suspect_state)
        if not findings:
            if verdict.culled and not incidents and run.splats is not None:
                symptom = Symptom("culled_rows", "the renderer culled Gaussians as bad")
                origin = Origin("renderer", "its inputs", "are bad, though the splats are sound")
                incident = self._diagnoser.incident(symptom, origin, turn)
                self._diagnoser.name_rows(incident, run.splats.culled_rows(), "it was culled")
                incident.actions["culled"] = "they were left out of the image"
                incidents.append(incident)
            return False
        # Dropped rows cannot have spoilt the state, so then this is a fault of its own.
        if not incidents or (
            "dropped_rows" in incidents[-1].actions and incidents[-1].origin.kind != "parameter"
        ):
            incidents.append(self._diagnoser.of_state(findings))
            if turn is not None:
                self._reporter.bundle(incidents[-1], turn)
        return self._mend(incidents[-1], findings)

    def _mend(self, incident: Incident, findings: Findings) -> bool:
        policy, recovery = self._run.policy, self._recovery
        if policy.action == "raise":
            return False
        actions = recovery.repair(findings) if policy.repair else None
        if actions is None and (policy.repair or policy.action == "recover"):
            if recovery.can_go_back():
                actions = recovery.roll_back()
            elif policy.repair:
                self.stop(incident, "as every Gaussian is lost and there is no snapshot")
        incident.actions |= actions or {}
        self._high, self._untried = 0, False
        return actions is not None

    def _try_rollback(self, verdict: Verdict, turn: Turn) -> bool:
        """Roll back only if the snapshot does well on the batch that the model now fails."""
        run, recovery = self._run, self._recovery
        if run.policy.detection is None:
            return False

        def loss_now() -> float:
            outcome = rehearse(run.trainer, run.state, turn)
            loss = math.nan if outcome.error else math.inf if outcome.faulty else outcome.loss
            return float(run.ranks.table([loss]).mean())

        now, confirmable = loss_now(), recovery.can_go_back()
        bad = now == math.inf or now > verdict.level + verdict.margin
        margin = 0 if now == math.inf else verdict.margin
        leapt = self._last_jump and self._last_jump[0] >= (recovery.snapshot_step or 0)
        self._untried &= math.isnan(now) or not confirmable
        if verdict.rate_jump is not None and recovery.find(thorough=False):
            ruined = True  # though one batch may not show it
        elif math.isnan(now):  # the step cannot be run again
            ruined = bool(leapt and (verdict.skipped or self._high))
        elif confirmable:
            ruined = bad and recovery.try_snapshot(lambda: loss_now() + margin < now)
        else:
            ruined = bad and not verdict.skipped and self._high >= _HIGH_STEPS
        if self._high and not (ruined and confirmable and run.policy.action == "recover"):
            for trend in run.memory.losses.values():
                trend.forget()  # the loss is at a new level, and will stay there
        self._high = 0
        if not ruined:
            return False

        origin = Origin("update", "the updates", f"since step {recovery.snapshot_step or 0:,}")
        if leapt and self._last_jump:
            origin = Origin("learning_rate", "the learning rate", self._last_jump[1])
        if verdict.collapse is not None:
            symptom, origin = verdict.collapse, Origin("population")
        else:
            how = f": its loss is {now:.3g}, from about {verdict.level:.3g}" if bad else ""
            what = f"the model has diverged{how}"
            symptom = Symptom("divergence", what)
        verdict.incidents.append(self._diagnoser.incident(symptom, origin))
        if confirmable and run.policy.action != "warn":
            verdict.incidents[-1].actions |= recovery.roll_back()
        return True

    # The ends of a run.

    def stop(self, incident: Incident, why: str) -> None:
        if incident.reproduced is None and self._skips > 1:  # a repeat, which was not traced
            streak = self._run.memory.log.incidents[1 - self._skips :]
            traced = [i for i in streak if i.kind == incident.kind and i.reproduced is not None]
            incident.origin = traced[-1].origin if traced else incident.origin
        self.leave_checkpoint(incident)
        incident.actions["stopped"] = f"stopped training {why}"
        self._run.trainer.should_stop = self._run.memory.stopped = True

    def raise_if_due(self, incident: Incident) -> None:
        """Files the incident if it raises."""
        run = self._run
        if run.policy.action == "raise":
            self._untried = incident.origin.kind not in ("batch", "empty", "view", "loss")
            self.leave_checkpoint(incident)
            incident.actions["raised"] = "raised an error"
        elif "stopped" not in incident.actions or _run.can_stop_early(run.trainer):
            return
        self._reporter.file(incident)
        raise AnomalyError(str(incident))

    def leave_checkpoint(
        self, incident: Incident, *, alone: bool = False, half_updated: bool = False
    ) -> None:
        recovery = self._recovery
        if alone and not self._run.layout.is_replicated:
            log.warning("lightsplat: one rank alone cannot save a model that is spread over many.")
            return
        broken = half_updated or bool(recovery.find(alone=alone))
        if broken or not self.calm:
            # Going back may resize the Gaussians, which the ranks can only do together.
            if not (alone and self._run.ranks.size > 1) and recovery.can_go_back(alone=alone):
                incident.actions |= recovery.roll_back()
            elif broken:
                log.warning("lightsplat: there is no good state left to save as a checkpoint.")
                return
            else:
                log.warning("lightsplat: the checkpoint is finite, but may hold a ruined model.")
        self._reporter.checkpoint(incident, alone=alone)
