"""Follows each batch on behalf of all of a Trainer's guards, so that their order cannot matter."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from lightsplat import _run
from lightsplat._log import log
from lightsplat.distributed.backward import cut_graph, give_graph
from lightsplat.distributed.layout import is_fsdp
from lightsplat.errors import AnomalyError
from lightsplat.guarding.context import Context
from lightsplat.guarding.diagnosis import Diagnoser
from lightsplat.guarding.escalation import Escalation, Verdict
from lightsplat.guarding.gate import Gate
from lightsplat.guarding.judge import Judge
from lightsplat.guarding.memory import Memory
from lightsplat.guarding.policy import Policy
from lightsplat.guarding.reading import Evidence, Turn
from lightsplat.guarding.recovery import Recovery
from lightsplat.guarding.reporter import Reporter
from lightsplat.health import batches
from lightsplat.health.incidents import Incident
from lightsplat.health.randomness import Randomness, own_generators
from lightsplat.health.state import trained_by
from lightsplat.rendering import recording

# A module that optimises manually may go on for any number of batches without a step.
_MANUAL_WINDOW = 16


class Supervisor:
    """Lives from the start of training to its end."""

    def __init__(self, trainer: Trainer, policy: Policy, memory: Memory) -> None:
        run = self._run = Context(trainer, policy, memory)
        recovery = self._recovery = Recovery(run)
        self._diagnoser, self._reporter = Diagnoser(run), Reporter(run)
        self._escalation = Escalation(run, recovery, self._diagnoser, self._reporter)
        self._judge = Judge(run, recovery, self._diagnoser, self._reporter)
        self._gate = Gate(self.judge, self._after_update)
        self._generators = own_generators(run.module)
        self._window: deque[Turn] = deque()
        self._evidence = Evidence()
        self._verdict: Verdict | None = None  # once the present batch has reached an optimiser
        self._judged: set[Optimizer] = set()
        self._backward_passes = 0
        self._in_batch = False
        self._scaler_state: tuple[Tensor, Tensor] | None = None
        self._epoch_totals: dict[str, dict[str, Any]] = {}  # before the present window
        self._cleanup = ExitStack()
        self.gradients_were_discarded = False  # in the latest batch

    def start(self) -> None:
        run = self._run
        self._cleanup.callback(self._gate.detach)
        if run.policy.detection is not None and run.policy.detection.dump_renders:
            self._cleanup.enter_context(recording.listening(self._reporter.dump_render))
        if run.policy.watches_state:
            incidents = self._escalation.check_state(thorough=True)
            self._file(incidents)
            self._recovery.checked(sound=not (incidents and self._recovery.find()))

    def finish(self) -> None:
        self.check_state()
        self._judge.settle_counts()
        self._reporter.summarise()
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def settle_counts(self) -> None:
        self._judge.settle_counts()

    def check_state(self) -> None:
        """Scan and mend the state now, before something else relies on it."""
        if self._run.policy.watches_state and not self._in_batch and not self._run.memory.stopped:
            self._file(self._escalation.check_state())

    # One batch.

    def begin_batch(self, batch: Any, index: int) -> None:
        run = self._run
        run.step = _run.steps_done(run.trainer)
        self._gate.attach(run.trainer.optimizers)
        self._gate.shut = self.gradients_were_discarded = False
        if not self._window:
            automatic = run.module.automatic_optimization
            size = run.trainer.accumulate_grad_batches if automatic else _MANUAL_WINDOW
            self._window = deque(maxlen=size)
            self._judge.buffers.take()
            self._epoch_totals = _run.epoch_totals(run.trainer)
        batch = batches.own_containers(batch) if _run.takes_batches(run.module) else None
        randomness = Randomness(run.module.device, self._generators)
        self._window.append(Turn(batch, index, randomness, batches.empty_field(batch)))
        self._judged.clear()
        self._backward_passes, self._in_batch = 0, True

    @torch.compiler.disable
    def before_backward(self, loss: Tensor) -> None:
        run, evidence = self._run, self._evidence
        if not self._in_batch:
            return
        self._judged.clear()
        self._backward_passes += 1
        evidence.losses.append(loss.detach().sum() if loss.ndim else loss.detach())
        evidence.empty |= self._window[-1].empty_field is not None
        self._note_render()
        if run.policy.detection is None:
            return
        evidence.graphless |= not loss.requires_grad
        if is_fsdp(run.trainer):
            if run.ranks.any(not loss.requires_grad):
                cut_graph(run.trainer, loss)
        elif not loss.requires_grad:
            give_graph(run.trainer, loss)

    def _note_render(self) -> None:
        if self._run.splats is not None and (sight := self._run.splats.new_sight()) is not None:
            self._evidence.sights.append(sight)

    @torch.compiler.disable
    def judge(self, optimizer: Optimizer) -> None:
        if not self._in_batch or optimizer in self._judged:
            return
        team = self._team(optimizer)
        self._judged.update(team)
        verdict = self._verdict = self._verdict or Verdict()
        self._note_render()
        evidence, self._evidence = self._evidence, Evidence()
        if verdict.skipped:
            return
        # Losses that compete, as in a GAN, rise and fall too freely to show a divergence.
        steady = self._backward_passes <= 1 and len(self._judge.optimizers_with_losses) <= 1
        count = len(verdict.incidents)
        with torch.no_grad():
            self._judge.judge(team, evidence, list(self._window), verdict, steady=steady)
        if len(verdict.incidents) > count and self._run.policy.action == "raise":
            self._judge.buffers.restore()
            self._escalation.raise_if_due(verdict.incidents[-1])
        self._gate.shut = verdict.skipped
        if verdict.skipped and (scaler := self._run.scaler) is not None:
            self._scaler_state = (scaler._scale.clone(), scaler._growth_tracker.clone())

    def _team(self, optimizer: Optimizer) -> list[Optimizer]:
        """Optimisers that share out the Gaussians' tensors, as gsplat's do, take one step."""
        run = self._run
        if run.splats is None or run.scaler is not None or len(run.trainer.optimizers) == 1:
            return [optimizer]
        tensors = set(run.splats.table.values())
        team = [o for o in run.trainer.optimizers if not tensors.isdisjoint(trained_by(o))]
        return team if optimizer in team else [optimizer]

    def _after_update(self, optimizer: Optimizer) -> None:
        self._judged.discard(optimizer)
        put_back: Callable[[], None] | None = self._judge.held_rows.pop(optimizer, None)
        if put_back is not None:
            put_back()

    def end_batch(self) -> None:
        """Does nothing the second time, so that another callback may bring it forward."""
        run, verdict, self._verdict = self._run, self._verdict, None
        self._in_batch = False
        if verdict is None:  # gradients are still being accumulated
            return
        turn = self._window[-1]
        self._window.clear()
        self._judge.held_rows.clear()
        if verdict.skipped:
            self._judge.buffers.restore(sound_attributes=False)
            # One NaN in an epoch's mean would trip EarlyStopping, though the model is sound.
            _run.restore_epoch_totals(run.trainer, self._epoch_totals)
        if self._scaler_state is not None:  # the overflow was not its scale's fault
            run.scaler._scale.copy_(self._scaler_state[0])
            run.scaler._growth_tracker.copy_(self._scaler_state[1])
            self._scaler_state = None

        with torch.no_grad():
            last = _run.is_last_step(run.trainer)
            ruined = self._escalation.after_step(verdict, turn, last=last)
        self._judge.close_step(rates_were_safe=not (ruined or verdict.skipped))
        taken = {action for incident in verdict.incidents for action in incident.actions}
        self.gradients_were_discarded = bool(
            taken & {"skipped", "clamped", "zeroed", "rolled_back"}
        )
        self._file(verdict.incidents)
        near = _run.timed_checkpoint_is_near(run.trainer)
        if _run.checkpoint_follows_step(run.trainer) or (near is not None and run.ranks.any(near)):
            self.check_state()
        if _run.is_logging_step(run.trainer, run.step):
            self._reporter.log_counts()

    def _file(self, incidents: list[Incident]) -> None:
        for incident in incidents:
            self._escalation.raise_if_due(incident)
            self._reporter.file(incident)

    def on_exception(self, error: BaseException) -> None:
        try:
            ours = isinstance(error, AnomalyError) or self._run.policy.detection is None
            if self._in_batch and isinstance(error, Exception) and not ours:
                self._report(error)
            elif isinstance(error, KeyboardInterrupt | SIGTERMException) and not ours:
                self._save_on_interrupt()
            self._reporter.log_counts()
        finally:
            self.close()

    def _save_on_interrupt(self) -> None:
        trainer = self._run.trainer
        saves = any(getattr(c, "_saves_on_signal", False) for c in _run.callbacks_of(trainer))
        if saves or not trainer.is_global_zero:
            return
        if self._in_batch:
            self._judge.buffers.restore()
        note = Incident(self._run.step, "interrupt", "interrupted")
        self._escalation.leave_checkpoint(note, alone=True, half_updated=self._gate.updating)
        if note.checkpoint is not None:
            log.warning(f"lightsplat: the run was interrupted. Go on from {note.checkpoint}.")

    def _report(self, error: Exception) -> None:
        incident = self._diagnoser.of_exception(error, self._window[-1])
        incident.actions["raised"] = "raised it again"
        try:
            self._judge.buffers.restore()
            self._reporter.bundle(incident, self._window[-1], alone=True)
            half_updated = self._gate.updating
            self._escalation.leave_checkpoint(incident, alone=True, half_updated=half_updated)
        except Exception as failure:  # the first error is the one to raise
            log.warning(f"lightsplat: could not save the state after the error: {failure}")
        self._reporter.file(incident, alone=True)
