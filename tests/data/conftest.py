import dataclasses

import pytest
from support.captures import write_capture

from lightsplat.data.builtin import builtin_scene


@pytest.fixture
def scene():
    whole = builtin_scene(2)
    points, colors = whole.points[::8], whole.colors[::8]
    return dataclasses.replace(whole, views=whole.views[:10], points=points, colors=colors)


@pytest.fixture
def capture(tmp_path, scene):
    return write_capture(tmp_path / "capture", scene)
