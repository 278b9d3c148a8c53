defaults:
  - _schedule
  - _self_

rule:
  _target_: lightsplat.densification.AdaptiveRule
  threshold: ${default:} # mean screen gradient above which a Gaussian grows; null suits the image size
  split_scale: ${default:} # in scene sizes; larger Gaussians are split, and smaller ones cloned
  min_opacity: ${default:} # fainter Gaussians are pruned
  max_scale: ${default:} # in scene sizes; larger Gaussians are pruned, once opacities have been reset
