_target_: lightning.pytorch.loggers.WandbLogger
project: lightsplat # the W&B project
entity: null # the team; null is the account's default
name: null # the run's name; null is that of out_dir
group: null # null groups the jobs of a sweep
tags: null # a list of words
offline: false # record without an account, for `wandb sync`
log_model: false # upload splat.ply and the checkpoint as an artifact
