"""`lightsplat train`: one run from `configs/`, into `out_dir`."""

import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
import torch
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import InstantiationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf

from lightsplat._log import log
from lightsplat._scene_module import refuse_unsupported
from lightsplat.callbacks import SplatExporter
from lightsplat.cli import _results, _resume, plain_messages
from lightsplat.cli._run_callbacks import LastCheckpoint, RunProgressBar, Stopwatch
from lightsplat.errors import AnomalyError, InputError, require_number

_PATH_KEYS = ("data.path", "out_dir", "resume")


def main(arguments: Sequence[str]) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # between Lightning and torch
    with patch.object(sys, "argv", ["lightsplat train", *map(_quoted_path, arguments)]):
        _job()


def _quoted_path(argument: str) -> str:
    """Hydra would read the path 2024_01_05 as a number, and would reject café."""
    key, _, value = argument.partition("=")
    if key not in _PATH_KEYS or value == "null" or "${" in value or value[:1] in "'\"":
        return argument
    paths = [value] if Path(value).exists() else value.split(",")
    return f"{key}={','.join(QuotedString(path, Quote.single).with_quotes() for path in paths)}"


@hydra.main(version_base="1.3", config_path="pkg://lightsplat.configs", config_name="train")
def _job(config: DictConfig) -> None:
    # Inside the job, because Hydra prints a traceback for whatever leaves it.
    with plain_messages():
        train(config)


def train(config: DictConfig) -> dict[str, Any]:
    """Run one job, and return what it wrote to `metrics.json`."""
    require_number("trainer.max_steps", config.trainer.max_steps, 1, whole=True)
    resume = None if config.resume is None else Path(str(config.resume)).expanduser()
    saved = None if resume is None else _resume.read_checkpoint(resume)
    data_path = config.data.path
    data = _build(config.data, path=None if data_path is None else str(data_path))
    module = _build(config.model, seed=config.seed, default_callbacks=False)
    densifiers = [_build(config.densify)] if config.densify else []
    guards = _guards(config.get("guards"))
    out_dir = _results.choose_out_dir(config, resume)

    stopwatch, exporter = Stopwatch(), SplatExporter(out_dir / "splat.ply")
    checkpoint = LastCheckpoint(out_dir / "checkpoints" / "last.ckpt")
    callbacks = [*guards, *densifiers, stopwatch, exporter, checkpoint]
    trainer = _trainer(config.trainer, out_dir, callbacks)
    # Most mistakes show in these two, so they come before anything is written or launched.
    refuse_unsupported(trainer)
    data.setup("fit")
    if saved is not None:
        _resume.check_same_run(saved, module, data)
    _results.write_config(out_dir, config)
    if saved is None and config.overwrite:
        _results.clear_incidents(out_dir)
    trainer.fit(module, data, ckpt_path=resume, weights_only=True)

    metrics = _results.score_and_preview(out_dir, module, data) | {
        "num_gaussians": len(module.splats["means"]),
        "steps": trainer.global_step,
        "train_seconds": stopwatch.seconds,
        "densification": dict(densifiers[0].counts) if densifiers else {},
        "guards": dict(guards[0].counts) if guards else {},
        "export": exporter.counts,
    }
    _results.write_metrics(out_dir, metrics)
    log.info(_results.summary(out_dir, metrics))
    if guards and guards[0].stopped:
        raise AnomalyError(
            f"The guards stopped the run at step {trainer.global_step:,}. The results are from its "
            f"last good state, and the diagnosis is above and in {out_dir / 'incidents'}."
        )
    return metrics


def _guards(config: DictConfig | None) -> list[Any]:
    return [_build(node) for node in (config or {}).values() if node]


def _build(config: DictConfig, **arguments: Any) -> Any:
    try:
        return hydra.utils.instantiate(config, **arguments, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__
        raise InputError(str(cause if isinstance(cause, InputError) else error)) from error


def _trainer(config: DictConfig, out_dir: Path, callbacks: list[Callback]) -> Trainer:
    options: Any = OmegaConf.to_container(config, resolve=True)
    if options["accelerator"] == "auto":  # Lightning would choose MPS, which has no renderer
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if options["enable_progress_bar"]:
        callbacks = [*callbacks, RunProgressBar()]
    defaults = {
        "default_root_dir": out_dir,
        "logger": CSVLogger(out_dir, name="logs"),
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "num_sanity_val_steps": 0,
        "check_val_every_n_epoch": None if "val_check_interval" in options else 1,
    }
    try:
        return Trainer(**defaults | options, callbacks=callbacks)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise InputError(f"The `trainer` options are not valid: {error}") from error
