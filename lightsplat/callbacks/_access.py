"""How the callbacks reach into a splat module, which may be someone else's."""

from operator import attrgetter
from typing import Any

from lightning.pytorch import LightningModule

from lightsplat.errors import InputError


def coloured_splats(module: LightningModule, path: str) -> Any:
    splats = module_attribute(module, path, "splats_attr")
    if "sh0" not in splats:
        raise InputError(
            f"`{path}` has no `sh0`, so its colours are not known. Store them so, or leave out the "
            "callbacks that draw the splats."
        )
    return splats


def module_attribute(module: LightningModule, path: str, option: str) -> Any:
    """The attribute at a dotted `path`, which the callback's `option` names."""
    try:
        return attrgetter(path)(module)
    except AttributeError:
        raise InputError(
            f"{type(module).__name__} has no attribute `{path}`. Add it, or pass the callback "
            f"the right name as `{option}`."
        ) from None
