# Set one to null, as in guards.clamp=null, to leave it out.
detector:
  _target_: lightsplat.callbacks.AnomalyDetector
  action: recover # recover, warn or raise
  patience: 25 # bad steps in a row before the run stops
  loss_spike_factor: 10.0 # a loss this many times its usual size is a spike
  gradient_spike_factor: 100.0 # the same for the gradients' norm
  max_bundles: 3 # replay bundles to write at most
  dump_renders: false # write the renderer's inputs before each launch; slow
  snapshots: null # device (as for null), cpu or off
  check_every_n_steps: null # null is a hundredth of the run, from 20 to 100
clamp:
  _target_: lightsplat.callbacks.GradientClamp
  max_value: null # of each entry
  max_norm: null # of what scope names
  scope: global # global, group or row
  adaptive: null # a multiple of the running median norm
  outlier_factor: 100.0 # times the recent peak norm
repair:
  _target_: lightsplat.callbacks.NaNRepair
