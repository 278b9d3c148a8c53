_target_: lightning.pytorch.loggers.CSVLogger
name: logs # the folder in out_dir
