defaults:
  - _schedule
  - _self_

rule:
  _target_: lightsplat.densification.MCMCRule
  growth: 0.05 # the share that each refinement adds
  min_opacity: 0.005 # fainter Gaussians are moved
  noise: 80.0 # how far faint Gaussians wander
