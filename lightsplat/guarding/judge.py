"""Reads a step's loss and gradients, and applies the remedies that come before the update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from lightsplat.guarding.context import Context
from lightsplat.guarding.diagnosis import Diagnoser
from lightsplat.guarding.escalation import Verdict
from lightsplat.guarding.gradients import Gradients
from lightsplat.guarding.reading import Evidence, Reading, Turn
from lightsplat.guarding.recovery import Recovery
from lightsplat.guarding.reporter import Reporter
from lightsplat.guarding.symptoms import (
    GRADIENT_KINDS,
    Examiner,
    Symptom,
    blind_view,
    learning_rates,
)
from lightsplat.health import scan
from lightsplat.health.incidents import Incident
from lightsplat.health.snapshots import BufferBackup


class Judge:
    def __init__(
        self, run: Context, recovery: Recovery, diagnoser: Diagnoser, reporter: Reporter
    ) -> None:
        self._run, self._recovery = run, recovery
        self._diagnoser, self._reporter = diagnoser, reporter
        self._examiner = Examiner(run)
        self._counts: dict[str, Tensor] = {}  # on the device until the next reading
        self._rates: dict[tuple[int, int], float] | None = None  # of the present step
        self.buffers = BufferBackup(run.module)
        self.held_rows: dict[Optimizer, Callable[[], None]] = {}
        self.optimizers_with_losses: set[int] = set()

    def judge(
        self,
        team: Sequence[Optimizer],
        evidence: Evidence,
        window: Sequence[Turn],
        verdict: Verdict,
        *,
        steady: bool,
    ) -> None:
        run, policy, examiner = self._run, self._run.policy, self._examiner
        which, gradients = run.trainer.optimizers.index(team[0]), Gradients(run, team)
        limits = policy.clamping if policy.clamping and policy.clamping.has_limits else None
        if limits is not None:
            gradients.coalesce()
        first = self._rates is None
        if first:
            self._rates = learning_rates(run)
            verdict.rate_jump = examiner.rate_jump(self._rates) if policy.detection else None
        due = first and policy.watches_state
        due = due and (verdict.rate_jump is not None or self._recovery.check_is_due())

        # A fused optimiser unscales the gradients itself.
        fused = getattr(team[0], "_step_supports_amp_scaling", False)
        read = partial(Reading, run, evidence, gradients.params, still_scaled=fused)
        reading = read(state_norm=self._recovery.state_norm() if due else 0.0, counts=self._counts)
        self._counts = {}
        run.memory.log.counts.update({name: n for name, n in reading.counts.items() if n})

        symptom = examiner.symptom(reading, which)
        overflowed = symptom is None and examiner.scaler_overflowed(reading)
        # Other views saw Gaussians, so the step goes ahead. Its loss says nothing of the model.
        blind = symptom is None and policy.detection is not None and any(reading.blind)
        high = symptom is None and not blind and self._weigh_loss(reading, which, verdict, steady)
        if overflowed:
            run.memory.log.counts["scaler_overflows"] += 1
        verdict.culled |= any(reading.culled)
        verdict.much_culled |= reading.much_culled
        verdict.suspect_state |= bool(symptom or verdict.culled or reading.bad_state)

        if symptom is not None or high or (reading.much_culled and policy.watches_state):
            incident = self._diagnose(symptom, reading, gradients, window, which)
            if incident is not None:
                verdict.incidents.append(incident)
                verdict.suspect_state = True
                reread = partial(read, state_norm=0.0, counts={})
                self._remedy(incident, symptom, reading, reread, gradients, which)
                verdict.skipped = "skipped" in incident.actions
        elif blind:
            verdict.incidents.append(self._diagnoser.of_step(blind_view(reading), window, None)[0])
        else:
            examiner.learn(reading, which)
            if due:
                self._recovery.checked(sound=not reading.bad_state)
        mends = policy.repair or policy.action == "recover"
        if mends and verdict.suspect_state and not (verdict.skipped or self.held_rows):
            self._hold_bad_rows(gradients)
        if limits is not None and not (verdict.skipped or overflowed):
            trend = run.memory.gradients[which]
            self._counts = gradients.apply_limits(limits, reading.gradient_scale, trend)
        if policy.detection is not None and first:
            verdict.collapse = examiner.collapse(reading)
        if reading.loss is not None:
            self._set_margin(verdict, which, steady)

    def _hold_bad_rows(self, gradients: Gradients) -> None:
        """Until they are mended. Momentum would turn a zero quaternion into an arbitrary one."""
        if (watch := self._run.splats) is not None:
            bad = self._run.union(watch.table["means"], watch.bad_rows())
            if bad.any():
                self.held_rows |= gradients.drop_rows(bad)

    def close_step(self, *, rates_were_safe: bool) -> None:
        if rates_were_safe and self._rates is not None:
            self._examiner.accept_rates(self._rates)
        self._rates = None

    def settle_counts(self) -> None:
        counts, self._counts = self._counts, {}
        numbers = zip(counts, scan.read(list(counts.values())), strict=True)
        self._run.memory.log.counts.update({name: round(n) for name, n in numbers if n})

    def _weigh_loss(self, reading: Reading, which: int, verdict: Verdict, steady: bool) -> bool:
        if reading.loss is not None:
            self.optimizers_with_losses.add(which)
        watched = steady and self._run.policy.detection is not None
        if watched and self._examiner.loss_is_high(reading, which):
            verdict.high_loss = reading.loss
            return True
        return False

    def _set_margin(self, verdict: Verdict, which: int, steady: bool) -> None:
        trend = self._run.memory.losses[which]
        if trend.recent:
            verdict.level = trend.level
            verdict.margin = trend.margin if steady else trend.spike(10) - trend.level

    def _diagnose(
        self,
        symptom: Symptom | None,
        reading: Reading,
        gradients: Gradients,
        window: Sequence[Turn],
        which: int,
    ) -> Incident | None:
        """None if the loss is only high, and the state is sound."""
        run = self._run
        with self._buffers_rewound():
            # Without a symptom the forward pass is in question, and moments play no part in that.
            findings = self._recovery.find(thorough=symptom is not None, moments=False)
            if findings and not (symptom and self._diagnoser.batch_explains(findings, window)):
                incident, turn = self._diagnoser.of_state(findings, symptom), window[-1]
            elif symptom is None:
                return None
            else:
                worst = None
                if symptom.kind in GRADIENT_KINDS:
                    worst = gradients.worst(reading, run.memory.gradients[which])
                incident, turn = self._diagnoser.of_step(symptom, window, worst)
                if run.policy.detection is None:  # the next update can only do harm
                    self._recovery.checked(sound=bool(run.policy.repair))
            self._reporter.bundle(incident, turn)
        return incident

    @contextmanager
    def _buffers_rewound(self) -> Iterator[None]:
        present = BufferBackup(self._run.module)
        present.take()
        self.buffers.restore()
        try:
            yield
        finally:
            present.restore()

    def _remedy(
        self,
        incident: Incident,
        symptom: Symptom | None,
        reading: Reading,
        reread: Callable[[], Reading],
        gradients: Gradients,
        which: int,
    ) -> None:
        """The mildest that the guards present can offer."""
        run, policy, actions = self._run, self._run.policy, incident.actions
        limit, bad = math.inf, None
        if symptom is not None and symptom.kind in GRADIENT_KINDS:
            limit, bad = symptom.limit, gradients.bad_rows(reading, symptom.limit)
            if bad is not None and not incident.gaussians:
                self._diagnoser.name_rows(incident, bad, "its values are ordinary")
        if policy.action == "raise":
            return

        trend, finite = run.memory.gradients[which], math.isfinite(reading.norm)
        clampable = finite and limit < math.inf and not (symptom and symptom.lasting)
        if policy.clamping is not None and bad is not None:
            self.held_rows |= gradients.drop_rows(bad)
            assert run.splats is not None
            count = run.splats.total(bad.sum())
            actions["dropped_rows"] = f"dropped the update of {count:,} of the Gaussians"
        elif policy.action == "recover" and not (policy.clamping and clampable):
            actions["skipped"] = "skipped the step"
        elif policy.clamping is not None:
            if not finite:
                actions["zeroed"] = f"zeroed {gradients.zero_non_finite():,} gradient entries"
                reading = reread()
            limit = min(limit, trend.limit(policy.clamping.outlier_factor or math.inf))
            if reading.norm > limit:
                count = gradients.tame_outliers(reading, trend, limit)
                actions["clamped"] = f"scaled {count:,} of the gradients down to their usual size"
