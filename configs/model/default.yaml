_target_: lightsplat.SplatModule
sh_degree: ${default:} # the degree that colour grows to
ssim_weight: ${default:} # SSIM's share of the loss
lr: ${default:} # base rates by tensor name, such as {means:1e-4}
cooldown: ${default:} # the share of the run, at its end, over which all rates fall to a tenth
init: ${default:} # points, sparse, random, or a splat file in the capture's coordinates
random_points: ${default:} # Gaussians at most, in a start without the capture's points
coarse_to_fine: ${default:} # train the first part of the run at a smaller size
absgrad: ${default:} # densify by the magnitudes of the pixels' gradients, which cannot cancel
antialiased: ${default:} # fade splats that are smaller than a pixel
compensate_exposure: ${default:} # learn each training photo's exposure and white balance
bilateral_grid: ${default:} # learn how each training photo's colours differ by place and brightness
refine_poses: ${default:} # learn a correction to each training photo's pose
mask_transients: ${default:} # leave what moved out of the loss; null does so if the capture shows the need
depth_map_weight: ${default:} # of the error against the capture's depth maps
use_priors: ${default:} # fade what few photos ask for, bound sizes, and keep the depth smooth
floater_weight: ${default:} # of a penalty on opacity; try 0.01
needle_weight: ${default:} # of a penalty on long, thin Gaussians; try 0.1
background: ${default:} # black, white, random or [r,g,b]
backend: ${default:} # auto, native, gsplat or reference
lazy_adam: ${default:} # update only the Gaussians that a step draws
fused_step: ${default:} # keep no dense gradients unless something reads them
