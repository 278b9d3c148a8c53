import dataclasses
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import pytest
import torch
from support.browser import needs_chromium, page_at, screenshot_when
from support.captures import write_capture
from support.ranks import free_port
from support.training import assert_same_splats, fit, small_data

from lightsplat import save_splats
from lightsplat.callbacks import LiveViewer
from lightsplat.errors import InputError, UnsupportedError
from lightsplat.gaussians.initial import splats_from_points
from lightsplat.viewing.browser import Browser


def where(pixels, channel):
    """The rows and columns in which one colour stands out."""
    return np.nonzero(2 * pixels[..., channel] - pixels.sum(-1) > 100)


@needs_chromium
@pytest.mark.parametrize("with_capture", [False, True])
def test_view_opens_upright_and_aimed_at_the_scene(with_capture):
    """Green over blue, far from the origin; with the capture, in a world that lies on its side."""
    points = 0.15 * torch.randn(2000, 3, generator=torch.Generator().manual_seed(0))
    points[:1000, 1] -= 0.5
    points[1000:, 1] += 0.5
    to_world = torch.eye(4).double()
    to_world[:3, 3] = 900
    if with_capture:
        to_world[:3, :3] = to_world[:3, :3].roll(1, 0)
        scene = small_data().scene
        views = [
            dataclasses.replace(v, viewmat=v.viewmat @ to_world.inverse()) for v in scene.views
        ]
        write_capture(Path("capture"), dataclasses.replace(scene, views=views))
    splats = splats_from_points(points, torch.eye(3)[1:].repeat_interleave(1000, 0), 0)
    means = points.double() @ to_world[:3, :3].T + to_world[:3, 3]
    save_splats(splats | {"means": means, "opacities": torch.full((2000,), 3.0)}, "a.ply")

    arguments = ["view", "a.ply", *["capture"] * with_capture, "--port", str(free_port())]
    command = [sys.executable, "-m", "lightsplat", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            sockets = psutil.Process(process.pid).net_connections()
            assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
            with page_at(url) as page:
                pixels = screenshot_when(page, lambda p: len(where(p, 1)[0]) > 1500)
                assert page.get_by_text("Cameras", exact=True).count() == with_capture
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    green, blue = (np.median(where(pixels, channel), 1) for channel in (1, 2))
    assert green[0] < 225 < blue[0]
    assert abs(green[1] - 400) < 60
    assert abs(blue[1] - 400) < 60


@needs_chromium
def test_the_live_viewer_follows_the_run():
    viewer = LiveViewer(port=free_port(), every_seconds=0)

    class Watcher(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 1:
                self.page = stack.enter_context(page_at(viewer.url))
                self.page.get_by_text("Cameras", exact=True).wait_for()
            if trainer.global_step in (10, 50):
                count = len(module.splats["means"])
                self.page.get_by_text(f"Step {trainer.global_step}: {count:,} Gaussians").wait_for()
                screenshot_when(self.page, lambda p: p[200:300, 300:450].mean() > 40)
                viewer._next_update = 0
                seen.append(count)

    seen = []
    with ExitStack() as stack:
        fit(100, viewer, Watcher())
    assert seen[0] < seen[1]


def test_an_unwatched_viewer_does_nothing_and_lets_go_of_its_port(monkeypatch):
    monkeypatch.setattr(Browser, "show", lambda *_: pytest.fail("nobody is connected"))
    viewer = LiveViewer(port=free_port(), every_seconds=0)
    assert_same_splats(fit(20, viewer), fit(20))
    assert viewer.url == f"http://127.0.0.1:{viewer.port}"
    assert viewer.port not in {s.laddr.port for s in psutil.Process().net_connections()}


def test_no_free_port_is_an_error_and_no_hang():
    with (
        socket.create_server(("127.0.0.1", 65_535)),
        pytest.raises(InputError, match="cannot listen"),
    ):
        fit(1, LiveViewer(port=65_535))


def test_a_missing_viser_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "viser", None)
    with pytest.raises(UnsupportedError, match="`viewer` extra"):
        LiveViewer()
