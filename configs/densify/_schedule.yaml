_target_: lightsplat.callbacks.DensificationScheduler
max_gaussians: ${default:} # null is what fits the device's memory
start: ${default:} # when refinement starts: a float is a share of the run, and an int is a step
stop: ${default:} # when refinement stops, in the same way
interval: ${default:} # steps between refinements; null scales it to the run
opacity_reset_interval: ${default:} # steps between opacity resets; 0 is none, and null scales it to the run
detail: ${default:} # from 0 to 3: how much more the adaptive rule grows where many photos agree
