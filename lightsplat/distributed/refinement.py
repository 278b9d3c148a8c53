"""One refinement that every rank plans alike, whether the Gaussians are replicated or sharded."""

from lightsplat.densification import Rule, Situation
from lightsplat.densification.gradients import ScreenGradients
from lightsplat.densification.pruning import broken_rows
from lightsplat.distributed.layout import Layout, WholeGeometry
from lightsplat.gaussians.rows import Table


def refine(
    layout: Layout, rule: Rule, splats: Table, gradients: ScreenGradients, situation: Situation
) -> dict[str, int]:
    """Plan over all the Gaussians, and apply the edit. Returns the rule's counts."""
    seen = layout.ranks.table([gradients.image_size, gradients.absolute]).max(0)
    gradients.image_size, gradients.absolute = int(seen[0]), bool(seen[1])
    if layout.shards is None:
        edit, counts = rule.refine(splats, gradients, situation)
    else:
        whole = WholeGeometry(splats, layout.shards, broken_rows(splats))
        edit, counts = rule.refine(whole, gradients.mapped(layout.whole), situation)
        del whole  # before the edit doubles the table
    layout.edit(edit, splats, None)
    gradients.reset(len(splats["means"]), splats["means"].device)
    return counts
