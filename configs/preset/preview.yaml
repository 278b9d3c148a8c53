# @package _global_
# A first look, in seconds.
trainer:
  max_steps: 1000
densify:
  max_gaussians: 100000
model:
  sh_degree: 1
