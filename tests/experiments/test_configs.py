import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from importlib import resources
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from support.captures import write_capture
from support.training import small_data

from lightsplat import load_splats
from lightsplat.cli import main

QUICK = ["data.downscale=4", "trainer.max_steps=12"]

OWN_CODE = """
import lightning as L
from lightning.pytorch.loggers import CSVLogger
from lightsplat import SplatModule

class Flat(SplatModule):
    def __init__(self, weight=1.0, sh_degree=0):
        super().__init__(sh_degree=sh_degree)
        self.weight = weight

class Marker(L.Callback):
    def on_train_end(self, trainer, module):
        open("marker", "w").write(f"{module.weight} {module.seed} {type(trainer.logger).__name__}")

class Notebook(CSVLogger):
    pass
"""


def test_every_option_has_help_and_takes_its_default_from_its_class(capsys):
    main(["train", "--help"])
    described = set(re.findall(r"(?m)^    ([\w.]+)=\S+ +\w", capsys.readouterr().out))

    def leaves(node, prefix=""):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            elif key != "_target_":
                yield f"{prefix}{key}", value, node.get("_target_", "")

    with initialize_config_module("lightsplat.configs", version_base="1.3"):
        for choices in ([], ["densify=mcmc", "logger=wandb", "callbacks=viewer"]):
            for name, value, target in leaves(OmegaConf.to_container(compose("train", choices))):
                assert name in described
                assert value == "${default:}" or not target.startswith("lightsplat"), name


@pytest.mark.parametrize(
    "preset",
    [path.name[:-5] for path in resources.files("lightsplat.configs").joinpath("preset").iterdir()],
)
@pytest.mark.parametrize("densify", [[], ["densify=none"]])
def test_each_preset_runs(preset, densify):
    if densify and preset == "paper":
        densify = ["densify.rule.threshold=0.001"]
    main(["train", f"preset={preset}", *QUICK, *densify, "out_dir=run"])
    assert json.loads(Path("run/metrics.json").read_text())["steps"] == 12


def test_a_saved_config_reproduces_its_run_from_anywhere(tmp_path, monkeypatch):
    write_capture(tmp_path / "capture", small_data().scene)
    options = ["data.path=capture", "trainer.max_steps=25", "densify=mcmc", "seed=3"]
    main(["train", *options, "out_dir=first", "overwrite=true"])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    main(["train", "-cp", "../first/config.yaml"])
    (again,) = Path().glob("runs/*/splat.ply")
    assert again.read_bytes() == Path("../first/splat.ply").read_bytes()
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_a_group_cannot_be_chosen_on_a_saved_config():
    main(["train", *QUICK, "logger=null", "out_dir=first"])
    assert not Path("first/logs").exists()
    with pytest.raises(SystemExit, match="no groups to choose from"):
        main(["train", "-cp", "first", "-cn", "config", "densify=mcmc"])


@pytest.mark.parametrize(
    ("text", "message"), [("seed: 3", "@package"), ("# @package _global_\nsead: 3", "`seed`")]
)
def test_a_preset_that_would_do_nothing_is_refused(text, message):
    Path("preset").mkdir()
    Path("preset/mine.yaml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["train", "--config-dir", ".", "preset=mine"])


def test_a_users_own_configs_and_classes_plug_in():
    Path("own_code.py").write_text(OWN_CODE)
    Path("conf/preset").mkdir(parents=True)
    Path("conf/preset/mine.yaml").write_text(
        "# @package _global_\nmodel: {_target_: own_code.Flat, weight: 2.5}\n"
        "logger: {_target_: own_code.Notebook}\n"
    )
    marker = "+callbacks.marker._target_=own_code.Marker"
    main(["train", "preset=mine", "--config-dir", "conf", marker, *QUICK, "seed=4", "out_dir=run"])
    assert Path("marker").read_text() == "2.5 4 Notebook"
    assert load_splats("run/splat.ply")["shN"].shape[1] == 0
    assert set(OmegaConf.load("run/config.yaml").model) == {"_target_", "weight", "sh_degree"}


def test_the_printed_config_has_values(capsys):
    main(["train", "--cfg", "job", "seed=7"])
    config = OmegaConf.create(capsys.readouterr().out)
    assert (config.seed, config.model.sh_degree, config.trainer.max_steps) == (7, 3, 7000)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "lightsplat", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    modules = result.stderr
    assert "usage: lightsplat" in result.stdout
    assert "argparse" in modules.split()
    assert not {"torch", "numpy", "hydra"} & set(modules.split())


def test_a_terminal_gets_one_bar_and_no_warnings():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "lightsplat", "train", *QUICK, "out_dir=run"]
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    process = subprocess.Popen(command, stderr=theirs)
    os.close(theirs)
    output = b""
    with suppress(OSError):
        while piece := os.read(ours, 4096):
            output += piece
    assert process.wait() == 0
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in output.decode().split("\n")]
    (bar,) = [line for line in shown if "/12" in line]
    assert re.search(r"12/12 .* steps/s, .* left, loss .*, PSNR .* Gaussians", bar)
    assert "warn" not in output.decode().lower()
    assert any(line.endswith("run/splat.ply") for line in shown)
