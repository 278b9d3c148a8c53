"""Puts the HTML of a page together: the renderer, the scripts in `web/`, and the scene."""

import base64
import gzip
import html
import json
import math
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any, BinaryIO

import numpy as np
from scipy.spatial.transform import Rotation
from torch import Tensor

from lightsplat._native.installation import rebuild_command
from lightsplat.data.scene import Frame
from lightsplat.errors import UnsupportedError
from lightsplat.kernels.conventions import NEAR_PLANE
from lightsplat.viewing.model import Model
from lightsplat.viewing.viewpoints import Viewpoint

WEB = Path(__file__).with_name("web")
RENDERER = Path(__file__).with_name("playcanvas")  # the build fetches it

_DISTANCE = 4.0  # scenes are scaled to this viewing distance, which the controls' speeds suit
_PART_BYTES = 3 << 20  # browsers limit the length of one string


def has_renderer() -> bool:
    return (RENDERER / "integrity").is_file()


def require_renderer() -> None:
    if has_renderer():
        return
    script = Path(__file__).parents[2] / "build_backend" / "web_renderer.py"  # in a checkout
    command = shlex.join([sys.executable, str(script)])
    raise UnsupportedError(
        "A page needs PlayCanvas's engine, which was not fetched from the npm registry when "
        "lightsplat was built. To get it, run this where npm has a network:\n  "
        + (command if script.is_file() else rebuild_command("LIGHTSPLAT_PAGES=1"))
    )


def staged(start: Viewpoint) -> Frame:
    """The frame that a page holds its Gaussians in. It is most precise about the subject."""
    return Frame(tuple(start.target.tolist()), start.distance / _DISTANCE)


def staged_splats(model: Model, start: Viewpoint) -> dict[str, Tensor]:
    return staged(start).splats_to_training(model.in_capture())


def write_document(
    file: BinaryIO,
    model: Model,
    start: Viewpoint,
    title: str,
    *,
    packed: Path | None = None,
    poster: str = "",
    inspection: Mapping[str, Any] | None = None,
) -> None:
    """`model` gives the look. The page is to be given its `staged_splats`.

    Args:
        packed: The Gaussians as a SOG, to embed. Without it the page asks its server for them.
        poster: The URL of a picture that stands in until the scene is drawn.
        inspection: What `web/inspector.js` shows beside the scene.
    """
    settings = {
        "position": ((start.position - start.target) / staged(start).scale).tolist(),
        "rotation": _upright(start).as_quat().tolist(),
        "fov": math.degrees(start.fov),
        # Training never saw what lay inside its near plane, so there may be haze there.
        "near": min(NEAR_PLANE * model.frame.scale / staged(start).scale, _DISTANCE / 4),
        "background": model.background,
        "antialiased": model.antialiased,
        "inspection": inspection,
    }
    modules = {
        "playcanvas": RENDERER / "playcanvas.min.mjs",
        "camera-controls": RENDERER / "camera-controls.mjs",
        "stage": WEB / "stage.js",
    }
    sheets = ["page.css"]
    if inspection is not None:
        modules |= {name: WEB / f"{name}.js" for name in ("inspector", "markers")}
        sheets.append("inspector.css")
    opening = Template(_text(WEB / "page.html")).substitute(
        title=html.escape(title),
        served="" if packed else "'self'",
        style="".join(_text(WEB / name) for name in sheets),
        background=" ".join(str(round(255 * value)) for value in model.background),
        poster=poster and f'<img id="poster" alt="" src="{poster}">',
        licence=html.escape(_text(RENDERER / "LICENSE")),
        # With no `<` in it, no name can end its element.
        settings=json.dumps(settings).replace("<", "\\u003c"),
    )
    file.write(opening.encode(errors="replace"))
    for name, path in modules.items():
        file.write(_embedded(f'data-module="{name}"', gzip.compress(path.read_bytes(), 6, mtime=0)))
    if packed:
        with packed.open("rb") as source:
            while part := source.read(_PART_BYTES):
                file.write(_embedded("data-splats", part))
    file.write(f"<script>\n{_text(WEB / 'open.js')}</script>\n</body>\n</html>\n".encode())


def _upright(start: Viewpoint) -> Rotation:
    """Turns the scene so that up is +y, and the first view looks along -z from above or below."""
    right = start.viewmat()[0, :3].numpy()
    return Rotation.from_matrix(np.stack([right, start.up, np.cross(right, start.up)]))


def _embedded(attribute: str, data: bytes) -> bytes:
    text = base64.b64encode(data).decode()
    return f'<script type="text/plain" {attribute}>{text}</script>\n'.encode()


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")
