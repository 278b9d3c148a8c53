defaults:
  - _schedule
  - _self_

rule:
  _target_: lightsplat.densification.MCMCRule
  growth: ${default:} # the share that each refinement adds
  min_opacity: ${default:} # fainter Gaussians are moved
  noise: ${default:} # how far faint Gaussians wander
