import math
from pathlib import Path

import gsplat
import numpy as np
import pytest
import torch
from support.scenes import CAPTURES, random_splats

from lightsplat import load_splats, save_splats
from lightsplat.errors import InputError, LightsplatWarning
from lightsplat.formats import ply


@pytest.mark.parametrize("rest", [0, 3, 8, 15])
def test_a_file_loads_as_it_was_saved(rest):
    splats = random_splats(rest=rest)
    assert save_splats(splats, "new/a.PLY") == {"written": 6, "dropped": 0, "mended": 0}
    torch.testing.assert_close(load_splats("new/a.PLY"), splats, atol=0, rtol=0)


def test_the_layout_is_the_original_trainers():
    splats = random_splats()
    save_splats(splats, "a.ply")
    header, body = Path("a.ply").read_bytes().split(b"end_header\n")
    names = [line.split()[-1] for line in header.decode().splitlines()[3:]]
    assert names[:10] == ["x", "y", "z", "nx", "ny", "nz", "f_dc_0", "f_dc_1", "f_dc_2", "f_rest_0"]
    assert names[53:56] == ["f_rest_44", "opacity", "scale_0"]
    first = dict(zip(names, np.frombuffer(body, "<f4").reshape(6, 62)[0], strict=True))
    assert first["f_rest_17"] == splats["shN"][0, 2, 1]
    assert first["rot_0"] == splats["quats"][0, 0]


def test_a_file_that_gsplat_wrote_loads():
    splats = random_splats()
    gsplat.export_splats(**splats, format="ply", save_to="theirs.ply")
    torch.testing.assert_close(load_splats("theirs.ply"), splats, atol=0, rtol=0)


@pytest.mark.captures
@pytest.mark.parametrize(
    ("name", "shape"), [("playbot", (8406, 8, 3)), ("train_3points", (3, 15, 3))]
)
def test_other_programs_files_load(name, shape):
    splats = load_splats(CAPTURES.parent / "formats" / "splats" / f"{name}.ply")
    assert splats["shN"].shape == shape
    assert splats["scales"].median() < 0 < splats["quats"].norm(dim=-1).min()


def test_bad_rows_are_mended_or_dropped_and_counted():
    splats = random_splats(8)
    splats["opacities"][:3] = torch.tensor([math.inf, -math.inf, math.nan])
    splats["scales"][3, 0], splats["scales"][4, 1] = -math.inf, 89
    splats["quats"][5] = 0
    splats["shN"][6, 14, 2] = math.nan
    with pytest.warns(LightsplatWarning, match="dropped 4 .* mended 3"):
        assert save_splats(splats, "a.ply") == {"written": 4, "dropped": 4, "mended": 3}
    loaded = load_splats("a.ply")
    assert all(tensor.isfinite().all() for tensor in loaded.values())
    assert torch.equal(loaded["means"], splats["means"][[0, 1, 3, 7]])
    assert loaded["opacities"][:2].sigmoid().tolist() == pytest.approx([1, 0], abs=1e-6)
    assert splats["opacities"][0] == math.inf


@pytest.mark.parametrize("fault", ["all NaN", "no rows", "full disk"])
def test_a_failed_export_leaves_the_old_file(fault, monkeypatch):
    def fill_disk(file, *_):
        file.write(b"ply")
        raise OSError("No space left on device")

    splats = random_splats(0 if fault == "no rows" else 6)
    save_splats(random_splats(), "a.ply")
    before = Path("a.ply").read_bytes()
    if fault == "full disk":
        monkeypatch.setattr(ply, "write", fill_disk)
    else:
        splats["means"] *= math.nan
    with pytest.raises((InputError, OSError), match=r"nothing was written|No space"):
        save_splats(splats, "a.ply")
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


def test_far_coordinates_keep_their_precision():
    splats = random_splats()
    splats["means"] = splats["means"].double() + 5e6
    with pytest.warns(LightsplatWarning, match="about the origin"):
        save_splats(splats, "a.ply")
    torch.testing.assert_close(load_splats("a.ply")["means"], splats["means"], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            b"vertex 6",
            b"vertex 6000000000000",
            "claims 6,000,000,000,000 vertex rows, but has room for 6",
        ),
        (b"vertex 6", b"vertex -1", "negative count"),
        (b"vertex 6", b"vertex six", "malformed"),
        (b"binary_little_endian", b"ascii", "rows are malformed"),
        (b"float opacity", b"float alpha", "lacks opacity"),
        (b"float nx", b"float x", "malformed"),
        (b"float f_rest_44", b"float extra", "no whole SH degree"),
        (b"end_header", b"", "PLY header"),
    ],
)
def test_a_damaged_file_is_refused(old, new, message):
    path = Path("a.ply")
    save_splats(random_splats(), path)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=f"a.ply.*{message}"):
        load_splats(path)


def test_wrong_requests_are_named():
    with pytest.raises(InputError, match=r"a\.obj"):
        save_splats(random_splats(), "a.obj")
    with pytest.raises(InputError, match="opacities"):
        save_splats(random_splats() | {"opacities": torch.zeros(6, 1)}, "a.ply")
    with pytest.raises(InputError, match=r"absent\.ply"):
        load_splats("absent.ply")
