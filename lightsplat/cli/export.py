"""`lightsplat export`: write a run, a checkpoint or a splat file as a page or another format."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from lightsplat.cli import _amounts, _arguments, _devices
from lightsplat.errors import InputError
from lightsplat.finishing.recipe import Recipe
from lightsplat.viewing.axes import UP_AXES

if TYPE_CHECKING:
    from lightsplat.finishing.report import Report


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(_amounts.with_box_joined(arguments, "--crop"))
    recipe = Recipe(**{each.name: getattr(options, each.name) for each in fields(Recipe)})
    options.out = options.out.expanduser()

    from lightsplat.finishing.pipeline import require_writable
    from lightsplat.viewing.page import is_page

    require_writable(options.out)
    if recipe.title is not None and not is_page(options.out):
        raise InputError("Only a page has a `--title`. Leave it out, or write an .html file.")
    _arguments.refuse_to_overwrite(options.out, options.overwrite)
    _arguments.settle_capture_options(options)
    if recipe.levels or recipe.removes or is_page(options.out):
        print(*describe(_finish(options, recipe), options.out), sep="\n")
    else:
        print(_wrote(_convert(options), options.out))


def finish_run(run: Path, out: Path, recipe: Recipe, device: str = "auto") -> "Report":
    """What the command does for a run's folder, with the run's settings. It replaces `out`."""
    options = _parser().parse_args([f"--device={device}", "--", str(run), str(out)])
    _arguments.settle_capture_options(options)
    return _finish(options, recipe)


def describe(report: "Report", out: Path) -> Iterator[str]:
    """What was done and what it cost, a line at a time."""
    if (upright := report.upright) is not None:
        unit = "No good GPS gives a scale, so the unit is the capture's."
        if metres := upright.metres_per_unit:
            unit = f"By GPS, the capture's unit is {metres:.4g} m. It is now 1 m, and +z is north."
        yield f"Levelled: up was ({', '.join(f'{x:.3f}' for x in upright.up)}). {unit}"
    for before, stage in pairwise(report.stages):
        if stage.name == "written":
            line = _wrote(stage.gaussians, out)
        else:
            line = f"{stage.name.title()}: {stage.gaussians:,} of {before.gaussians:,} stay."
        if stage.psnr is not None:
            where = "where the crop covers" if stage.within_crop else "on"
            line += f" PSNR {stage.psnr:.2f} dB {where} the {report.scored_on} photos"
            line += f" ({stage.change:+.2f} dB)."
        yield line


def _wrote(count: int, out: Path) -> str:
    return f"Wrote {count:,} Gaussians to {out} ({out.stat().st_size / 1e6:,.2f} MB)."


def _parser() -> argparse.ArgumentParser:
    parser = _arguments.parser_for("export", __doc__)
    _arguments.add_splats(parser)
    add = parser.add_argument
    add("out", type=Path, help=".html, .ply, .compressed.ply, .splat, .spz, .sog or .glb")
    add("--overwrite", action="store_true", help="replace OUT")
    add("--title", help="of a page (default: its file's name)")
    add("--sh-degree", type=int, choices=range(4), help="drop the higher bands")
    add(
        "--spz-axes",
        choices=("rub", "rdf"),
        default="rub",
        help="of an SPZ on either side; try rdf if the scene comes out upside down",
    )
    add(
        "--activated",
        choices=("auto", "none", "scales", "opacities", "both"),
        default="auto",
        help="what a PLY holds as linear values, not as logs or logits (default: tell by them)",
    )

    add = parser.add_argument_group("finishing").add_argument
    add("--level", action="store_true", help="set upright and centre; with good GPS, in metres")
    add("--up", choices=list(UP_AXES), help="level by this axis of the source, as in --up=-z")
    add("--clean", action="store_true", help="remove haze and Gaussians that no photo needs")
    add(
        "--crop",
        type=_amounts.box,
        nargs="?",
        const=True,
        default=False,
        metavar="X0 Y0 Z0 X1 Y1 Z1",
        help="keep the subject, or this box in the export's coordinates",
    )
    add("--max-gaussians", type=_amounts.count, metavar="N", help="thin to this many, as in 500k")
    add("--max-size", type=_amounts.size, metavar="SIZE", help="thin to this size, as in 20MB")
    add("--refit-steps", type=int, metavar="N", help="of thinning (default: 1200, or 8 a photo)")
    add("--capture", type=Path, help="its folder, or `builtin` (default: the run's)")
    _arguments.add_capture_options(parser)
    _arguments.add_look_options(parser)
    _devices.add_option(parser)
    return parser


def _finish(options: argparse.Namespace, recipe: Recipe) -> "Report":
    from lightsplat.finishing.pipeline import finish

    device = _devices.to_render_on(options.device if recipe.removes else "cpu")
    scene = None if options.capture is None else _arguments.scene_of(options)
    model = _arguments.model_of(
        options, scene, spz_axes=recipe.spz_axes, activated=options.activated
    )
    model = replace(model, record=replace(model.record, run=_arguments.to_record(options)))
    training, held_out = ((), ()) if scene is None else scene.split(options.holdout_every)
    return finish(model.to(device), options.out, recipe, training, held_out)


def _convert(options: argparse.Namespace) -> int:
    """Reads no capture, and leaves a file's values as they are. Returns how many it wrote."""
    from lightsplat.formats import load_splat_file, read_record, save_with_record
    from lightsplat.viewing.model import is_checkpoint, open_model, resolve

    if is_checkpoint(source := resolve(options.splats)):
        model = open_model(source)
        splats, marked, record = model.in_capture(), model.antialiased, model.record
    else:
        reading = {"spz_axes": options.spz_axes, "activated": options.activated}
        (splats, marked), record = load_splat_file(source, **reading), read_record(source)
    if options.sh_degree is not None:
        splats["shN"] = splats["shN"][:, : (options.sh_degree + 1) ** 2 - 1]
    record = replace(record, run=_arguments.to_record(options))
    marked = marked or options.antialiased
    return save_with_record(splats, options.out, record, options.spz_axes, marked)["written"]
