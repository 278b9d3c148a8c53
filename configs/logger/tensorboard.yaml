_target_: lightning.pytorch.loggers.TensorBoardLogger
name: logs # the folder in out_dir
default_hp_metric: false # whether to log a placeholder metric beside the config
