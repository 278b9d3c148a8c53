"""Where incidents go: the console, the logger, and the `incidents` folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from lightsplat import _run
from lightsplat._bundles import save_bundle
from lightsplat._checkpoints import write_atomically
from lightsplat._log import log
from lightsplat.guarding.context import Context
from lightsplat.guarding.reading import Turn
from lightsplat.guarding.rehearsal import rehearse
from lightsplat.health.incidents import Incident
from lightsplat.rendering import recording


class Reporter:
    def __init__(self, run: Context) -> None:
        self._run = run
        root = run.trainer.default_root_dir
        self.folder = run.policy.dirpath or Path("." if "://" in root else root, "incidents")
        self._bundled = {(i.kind, i.origin.name) for i in run.memory.log.incidents if i.bundle}
        self._logged: dict[str, int] = {}

    def file(self, incident: Incident, *, alone: bool = False) -> None:
        """Count and record the incident, and print it unless it is a repeat."""
        record = self._run.memory.log
        # An untraced repeat says nothing that the traced ones have not.
        vague = incident.reproduced is None and record.counts[incident.kind] > 0
        vague &= incident.origin.kind in ("unknown", "gradient", "outlier")
        quiet = (record.is_repeat(incident) or vague) and "stopped" not in incident.actions
        kept = record.add(incident)
        if not (alone or self._run.trainer.is_global_zero):
            return
        if not quiet:
            log.warning(f"lightsplat: {incident}")
        if kept:
            time = datetime.now().astimezone().isoformat(timespec="seconds")
            path = self.folder / "incidents.jsonl"
            with self._writing(path), path.open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps({'time': time} | incident.to_dict())}\n")

    def bundle(self, incident: Incident, turn: Turn, *, alone: bool = False) -> None:
        """Save what it takes to replay the step, for the first few sorts of incident."""
        run, sort = self._run, (incident.kind, incident.origin.name)
        if sort in self._bundled or len(self._bundled) >= run.policy.max_bundles:
            return
        self._bundled.add(sort)
        renders: dict[int, recording.Render] = {}
        if run.splats is not None and not alone:
            with recording.listening(lambda render: renders.update({id(render): render})):
                rehearse(run.trainer, run.state, turn)
        path = self.folder / f"step_{incident.step:07}_{incident.kind}.pt"
        written = False
        if alone or run.ranks.rank == (incident.rank or 0):
            with self._writing(path):
                contents = {
                    "incident": incident.to_dict(),
                    "trainer": _run.describe_trainer(run.trainer, incident.step),
                    "batch": turn.batch,
                    "batch_idx": turn.index,
                    "randomness": turn.randomness.state_dict(),
                    "state_dict": run.module.state_dict() if run.layout.is_replicated else None,
                    "renders": list(renders.values()),
                }
                save_bundle(path, contents)
                written = True
        if written if alone else run.ranks.any(written):
            incident.bundle = str(path)

    def dump_render(self, render: recording.Render) -> None:
        ranks = self._run.ranks
        path = self.folder / f"last_render{f'_rank{ranks.rank}' if ranks.size > 1 else ''}.pt"
        with self._writing(path):
            save_bundle(path, {"renders": [render]})

    def checkpoint(self, incident: Incident, *, alone: bool = False) -> None:
        path = self.folder / "last_good.ckpt"
        write_atomically(self._run.trainer)
        failed = True
        with self._writing(path):
            _run.save_checkpoint(self._run.trainer, path, alone=alone)
            failed = False
        if not (failed if alone else self._run.ranks.any(failed)):
            incident.checkpoint = str(path)

    def log_counts(self) -> None:
        counts = dict(self._run.memory.log.counts)
        if counts != self._logged:
            self._logged = counts
            metrics: Any = {f"guards/{name}": float(count) for name, count in counts.items()}
            for logger in self._run.trainer.loggers:
                logger.log_metrics(metrics, step=self._run.trainer.global_step)

    def summarise(self) -> None:
        self.log_counts()
        record = self._run.memory.log
        if not self._run.trainer.is_global_zero:
            return
        counts = ", ".join(f"{name} {count:,}" for name, count in sorted(record.counts.items()))
        if record.incidents:
            log.warning(f"lightsplat: the guards counted {counts}. The record is in {self.folder}.")
        else:
            log.info(f"lightsplat: the guards saw no anomaly{f' ({counts})' if counts else ''}.")

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """A report that cannot be written must not be what ends the run."""
        with suppress(OSError):  # the write fails too, and says why
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield
        except Exception as error:
            log.warning(f"lightsplat: could not write {path}: {error}")
