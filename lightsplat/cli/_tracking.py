"""A run's logger: what it is told, and that its failures end nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from omegaconf import DictConfig, OmegaConf

from lightsplat import _run
from lightsplat._log import log
from lightsplat.callbacks._guard import Guard
from lightsplat.cli import _config, _sweep
from lightsplat.errors import InputError

_CALLED_BY_LIGHTNING = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize")
_INCIDENT_COLUMNS = ["step", "kind", "what", "origin", "rank", "image", "actions"]


class Tolerant:
    """Takes the place of one method on one logger, which so keeps its type."""

    def __init__(self, logger: Logger, name: str, failures: list[int]) -> None:
        self.logger, self.name, self.failures = logger, name, failures

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        try:
            getattr(type(self.logger), self.name)(self.logger, *args, **kwargs)
        except Exception as error:
            self.failures[0] += 1
            if self.failures[0] == 1:
                log.warning(
                    f"The {type(self.logger).__name__} failed: {error!r}. Training goes on, and "
                    "metrics.json counts such failures."
                )


def failures_of(trainer: Trainer) -> int:
    methods = [logger.log_metrics for logger in trainer.loggers]
    return sum(method.failures[0] for method in methods if isinstance(method, Tolerant))


def make_logger(node: DictConfig | None, out_dir: Path) -> Logger | bool:
    if not node:
        return False
    arguments = {"save_dir": str(out_dir)}
    if node.get("_target_", "").endswith("WandbLogger"):
        node = node.copy()
        group = _sweep.folder().resolve().name if _sweep.is_running() else None
        node.name = node.get("name") or "/".join(filter(None, [group, out_dir.resolve().name]))
        node.group = node.get("group") or group
        node.log_model = False  # Lightning's would want a ModelCheckpoint, and refuses it offline
    logger = _config.build("logger", node, **arguments)
    if not isinstance(logger, Logger):
        raise InputError(
            f"`logger` is a {type(logger).__name__}. Derive it from Lightning's Logger."
        )
    return logger


@contextmanager
def tracked(trainer: Trainer, config: DictConfig, out_dir: Path) -> Iterator[None]:
    """Around a fit, in the process that starts it."""
    if (logger := trainer.logger) is None:
        yield
        return
    failures = [0]
    try:
        if hasattr(type(logger), "experiment"):  # reading it starts the logger
            _ = logger.experiment  # type: ignore[attr-defined]
    except Exception as error:
        log.warning(f"The {type(logger).__name__} did not start, so a CSV is kept instead: {error}")
        logger = trainer.logger = CSVLogger(out_dir, name="logs")
        failures[0] += 1
    for name in _CALLED_BY_LIGHTNING:
        setattr(logger, name, Tolerant(logger, name, failures))
    settings: Any = OmegaConf.to_container(config)
    logger.log_hyperparams(settings)
    finished = False
    try:
        yield
        finished = True
    finally:
        if isinstance(logger, WandbLogger) and trainer.is_global_zero:
            upload = finished and bool(config.logger.get("log_model"))
            try:
                _close_wandb(logger.experiment, trainer, out_dir, upload, finished)
            except Exception as error:
                log.warning(f"The W&B run was not closed in good order: {error!r}")


def _close_wandb(run: Any, trainer: Trainer, out_dir: Path, upload: bool, finished: bool) -> None:
    import wandb

    try:
        guard = _run.first_callback(trainer, Guard)
        rows = [
            [i.step, i.kind, i.what, str(i.origin), i.rank, i.image, "; ".join(i.actions.values())]
            for i in ([] if guard is None else guard.incidents)
        ]
        run.log({"incidents": wandb.Table(columns=[*_INCIDENT_COLUMNS], data=rows)})
        if upload:
            artifact = wandb.Artifact(f"model-{run.id}", type="model")
            for name in ("splat.ply", "checkpoints/last.ckpt"):
                artifact.add_file(str(out_dir / name))
            run.log_artifact(artifact)
    finally:
        run.finish(exit_code=0 if finished else 1)  # or the next job would write into it
