defaults:
  - _schedule
  - _self_

rule:
  _target_: lightsplat.densification.AdaptiveRule
  threshold: ${default:} # mean screen gradient above which a Gaussian grows; null suits the image size and the run
  long_axis: ${default:} # halve along the longest axis; false clones or splits at random, as the paper does
  split_scale: ${default:} # in scene sizes; without long_axis, smaller Gaussians are cloned
  min_opacity: ${default:} # fainter Gaussians are pruned
  max_scale: ${default:} # in scene sizes; larger Gaussians are pruned, once opacities have been reset
