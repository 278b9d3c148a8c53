"""How the callbacks reach into a splat module, which may be someone else's."""

from operator import attrgetter
from typing import Any

from lightning.pytorch import LightningModule

from lightsplat.errors import InputError


def module_attribute(module: LightningModule, path: str, option: str) -> Any:
    """The attribute at a dotted `path`, which the callback's `option` names."""
    try:
        return attrgetter(path)(module)
    except AttributeError:
        raise InputError(
            f"{type(module).__name__} has no attribute `{path}`. Add it, or pass the callback "
            f"the right name as `{option}`."
        ) from None
