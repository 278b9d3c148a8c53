// The first stage of rendering: N Gaussians through one camera.
#pragma once

#include "stages.h"

namespace lightsplat {

// Writes every element of `splats`, `radii` [N, 2] and `bad` [N]; rows not drawn get zeros.
void project_forward(const ProjectSetup &setup, const GaussianArrays<const float> &gaussians,
                     const SplatArrays<float> &splats, int32_t *radii, bool *bad, int threads);

// Writes every element of `v_gaussians`, `v_viewmat` [4, 4] and `v_eye` [3].
void project_backward(const ProjectSetup &setup, const GaussianArrays<const float> &gaussians,
                      const int32_t *radii, const float *colors,
                      const SplatArrays<const float> &v_splats,
                      const GaussianArrays<float> &v_gaussians, float *v_viewmat, float *v_eye,
                      int threads);

} // namespace lightsplat
