"""The far sphere of Gaussians that training starts with is no part of the subject, and no junk."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.training import small_data
from torch.nn.functional import normalize

from lightsplat import save_splats
from lightsplat.data.scene import Frame
from lightsplat.finishing.cleaning import clean
from lightsplat.finishing.cropping import crop_to_subject
from lightsplat.finishing.shots import shots_of
from lightsplat.finishing.thinning import thin
from lightsplat.formats.similarity import Similarity
from lightsplat.gaussians.initial import splats_from_points
from lightsplat.gaussians.surfaces import is_sky
from lightsplat.viewing.model import Model, open_model
from lightsplat.viewing.viewpoints import starting_view


def ground(backdrop):
    generator = torch.Generator().manual_seed(0)
    near = (torch.rand(4000, 3, generator=generator) - 0.5) * torch.tensor([2, 0.02, 2])
    points = torch.cat([near, 26 * normalize(torch.randn(backdrop, 3, generator=generator))])
    return splats_from_points(points, torch.rand(points.shape, generator=generator), 0)


def test_a_crop_leaves_it_out():
    cropped = crop_to_subject(Model(ground(1500), Frame()), [], Similarity())
    assert cropped.count == 4000


def test_a_file_without_its_capture_is_framed_as_if_it_were_not_there():
    for name, count in (("with.ply", 1500), ("without.ply", 0)):
        save_splats(ground(count), name)
    first, second = (open_model(Path(name)).frame.scale for name in ("with.ply", "without.ply"))
    assert first == pytest.approx(second, rel=0.05)
    start = starting_view(ground(1500))
    assert abs(start.up[1]) > 0.999
    assert np.linalg.norm(start.position) < 4


def test_cleaning_keeps_it_where_no_photo_has_looked():
    scene = small_data(100).scene
    model, views = Model(ground(1500), scene.normalised_frame()), scene.views[:2]
    cleaned = clean(model, views, shots_of(model, views), steps=0)
    assert is_sky(cleaned.splats["means"]).sum() == 1500
    assert cleaned.count < model.count


@pytest.mark.parametrize(("count", "has_room"), [(3000, True), (2000, False), (1000, False)])
def test_thinning_keeps_it_unless_it_would_crowd_out_the_scene(count, has_room):
    scene = small_data(100).scene
    model = Model(ground(300), scene.normalised_frame())
    in_view = model.frame.points_to_training(scene.points).mean(0)
    model.splats["means"][:4000].mul_(0.3).add_(in_view)
    model.splats["opacities"][:4000] = -3  # so that each of them shows
    thinned = thin(model, model, shots_of(model, scene.views[:2]), count, steps=0)
    assert thinned.count == count
    kept = is_sky(thinned.splats["means"]).sum()
    assert kept == 300 if has_room else kept < 50
