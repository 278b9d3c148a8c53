// The first stage of rendering: N Gaussians through one camera. All arrays are dense, row-major.
#pragma once

#include <cstdint>

#include "math/visibility.h"

namespace lightsplat {

// `Float` is `const float` for values, and `float` for results and gradients being written.
template <class Float> struct GaussianArrays {
  Float *means;     // [N, 3]
  Float *quats;     // [N, 4]
  Float *scales;    // [N, 3]
  Float *opacities; // [N]
  Float *sh_first;  // [N, first_count, 3]; null if the caller has its own colours
  Float *sh_rest;   // [N, rest_count, 3]; if there are any, first_count is 1
};

template <class Float> struct SplatArrays {
  Float *means;      // [N, 2]
  Float *depths;     // [N]
  Float *footprints; // [N, 3]
  Float *opacities;  // [N]
  Float *colors;     // [N, channels]
};

struct ProjectSetup {
  int64_t count;
  int sh_degree; // -1 for no colours
  int sh_first_count, sh_rest_count;
  const float *viewmat;    // [4, 4]
  const float *intrinsics; // [3, 3]
  const float *eye;        // [3], the camera's position
  Viewport viewport;
  double blur;
  bool antialiased;
  int threads;
};

// Writes every element of `splats`, `radii` [N, 2] and `bad` [N]; rows not drawn get zeros.
void project_forward(const ProjectSetup &setup, const GaussianArrays<const float> &gaussians,
                     const SplatArrays<float> &splats, int32_t *radii, bool *bad);

// Writes every element of `v_gaussians`, `v_viewmat` [4, 4] and `v_eye` [3].
void project_backward(const ProjectSetup &setup, const GaussianArrays<const float> &gaussians,
                      const int32_t *radii, const float *colors,
                      const SplatArrays<const float> &v_splats,
                      const GaussianArrays<float> &v_gaussians, float *v_viewmat, float *v_eye);

} // namespace lightsplat
