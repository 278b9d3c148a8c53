defaults:
  - _self_
  - densify: adaptive # adaptive, mcmc or none
  - guards: default # default or none
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # decides the start, the order of the views and densification
out_dir: null # null makes a new folder under runs/
overwrite: false # replace the results of an earlier run in out_dir
resume: null # a checkpoint to go on from; auto takes out_dir's last, if there is one
checkpoint_every_n_steps: 0 # 0 saves only after each 1,000 steps, at the end and on a signal

data:
  _target_: lightsplat.SceneDataModule
  path: null # a folder with a COLMAP model or transforms.json; null is the built-in scene
  downscale: null # divides the photos' size on disk; null does so only over 1,600 pixels a side
  holdout_every: 8 # holds out images 0, 8, 16...; 0 trains on all
  batch_size: 1 # training images in a batch, on each device
  masks: true # use the capture's masks; false, or the folder that holds them
  cache_gb: null # for decoded photos, beyond which they stream; null is a quarter of the memory

model:
  _target_: lightsplat.SplatModule
  sh_degree: 3 # the degree that colour grows to
  ssim_weight: 0.2 # SSIM's share of the loss
  lr: null # base rates by tensor name, such as {means:1e-4}
  init: points # points, random, or a splat file in the capture's coordinates
  random_points: 20000 # Gaussians in a random start
  coarse_to_fine: true # train the first part of the run at half size
  antialiased: false # fade splats that are smaller than a pixel
  background: black # black, white, random or [r,g,b]
  backend: auto # auto, native, gsplat or reference

trainer: # any other argument of Lightning's Trainer can be added, as +trainer.NAME=VALUE
  max_steps: 7000
  accelerator: auto # CUDA if there is one, and otherwise the CPU
  devices: 1 # under torchrun, those that it starts
  strategy: auto # ddp for several devices; sharded for a scene that outgrows one
  precision: 32-true
  accumulate_grad_batches: 1
  log_every_n_steps: 50
  enable_progress_bar: true

hydra: # out_dir holds everything, so Hydra writes nothing of its own
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  output_subdir: null
  job:
    chdir: false
