_target_: lightsplat.callbacks.DensificationScheduler
max_gaussians: null # null is what fits the device's memory
start: 0.02 # a float is a share of the run, and an int is a step
stop: 0.6
interval: null # steps between refinements; null scales it to the run
opacity_reset_interval: null # null scales it to the run, and 0 turns resets off
