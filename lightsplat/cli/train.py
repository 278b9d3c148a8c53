"""`lightsplat train`: one run from `configs/`, into `out_dir`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import InstantiationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf

from lightsplat._log import log
from lightsplat._scene_module import refuse_unsupported
from lightsplat.callbacks import LastCheckpoint, SplatExporter
from lightsplat.cli import _launch, _results, _resume, plain_messages
from lightsplat.cli._run_callbacks import QuietWorkers, Results, RunProgressBar, Stopwatch, quieten
from lightsplat.errors import AnomalyError, InputError, require_number

_PATH_KEYS = ("data.path", "out_dir", "resume", "model.init")


def main(arguments: Sequence[str]) -> None:
    quieten()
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
    """Run one job. Returns what it wrote to `metrics.json`, or nothing on a rank but the first."""
    require_number("trainer.max_steps", config.trainer.max_steps, 1, whole=True)
    resume = None if config.resume in (None, "auto") else Path(str(config.resume)).expanduser()
    out_dir = _results.choose_out_dir(config, resume)
    last = out_dir / "checkpoints" / "last.ckpt"
    if config.resume == "auto" and last.exists():
        resume = last
    saved = None if resume is None else _resume.read_settings(resume)
    data_path = None if config.data.path is None else str(config.data.path)
    data = _build(config.data, path=data_path)
    module = _build(config.model, seed=config.seed, default_callbacks=False)
    guards = _guards(config.get("guards"))
    callbacks = [
        *guards,
        *([_build(config.densify)] if config.densify else []),
        Stopwatch(),
        SplatExporter(out_dir / "splat.ply"),
        LastCheckpoint(last, config.get("checkpoint_every_n_steps", 0)),
        Results(out_dir),
        QuietWorkers(),
    ]
    trainer = _trainer(config.trainer, out_dir, callbacks)

    # Most mistakes show here, before anything is written or launched.
    refuse_unsupported(trainer)
    if _launch.spawns(trainer):  # the workers keep the photos, and this process only checks them
        data.cache_gb = 0
    data.trainer = trainer
    data.setup("fit")
    if saved is not None:
        _resume.check_same_run(saved, module, data)
    if trainer.is_global_zero:
        _results.write_config(out_dir, config)
        if saved is None and config.overwrite:
            _results.clear_incidents(out_dir)
        if config.resume == "auto" and saved is not None:
            log.info(f"Going on from {resume}.")
    if _launch.spawns(trainer):  # sharing the photos would take a file descriptor for each
        data = _build(config.data, path=data_path)
    with _launch.minding_workers(trainer):
        trainer.fit(module, data, ckpt_path=resume, weights_only=True)
    if not trainer.is_global_zero:
        return {}

    metrics: dict[str, Any] = json.loads((out_dir / "metrics.json").read_text())
    log.info(_results.summary(out_dir, metrics))
    if guards and guards[0].stopped:
        raise AnomalyError(
            f"The guards stopped the run at step {metrics['steps']:,}. The results are from its "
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
    given: Any = OmegaConf.to_container(config, resolve=True)
    options = _launch.with_strategy(given)
    if options["enable_progress_bar"]:
        callbacks = [*callbacks, RunProgressBar()]
    defaults: dict[str, Any] = {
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
