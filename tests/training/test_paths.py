from pathlib import Path

from support.training import fit

from lightsplat.callbacks import AnomalyDetector, LastCheckpoint, SplatExporter


def test_the_callbacks_take_a_tilde_for_the_home_folder(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    detector = AnomalyDetector(dirpath="~", dump_renders=True)
    fit(2, detector, SplatExporter("~/a.ply"), LastCheckpoint("~/a.ckpt"))
    assert {"a.ply", "a.ckpt", "last_render.pt"} <= {path.name for path in home.iterdir()}
    assert not Path("~").exists()
