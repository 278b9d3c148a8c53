# @package _global_
# The best quality, from a long run.
trainer:
  max_steps: 30000
densify:
  detail: 1.6
