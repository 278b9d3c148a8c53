defaults:
  - _schedule
  - _self_

rule:
  _target_: lightsplat.densification.AdaptiveRule
  threshold: null # mean screen gradient above which a Gaussian grows; null suits the image size
  split_scale: 0.01 # in scene sizes; larger Gaussians are split, and smaller ones cloned
  min_opacity: 0.005 # fainter Gaussians are pruned
  max_scale: 0.1 # in scene sizes; larger Gaussians are pruned, once opacities have been reset
