// mean((1 - w) * |x - y| + w * (1 - SSIM)), with an 11x11 window and zeros beyond the edges.
#pragma once

#include <cstdint>

namespace lightsplat {

struct LossSetup {
  int64_t images;
  int height, width, channels;
  const float *render, *target; // [images, height, width, channels]
  float *partials;              // [images, height, 3, width, channels], from forward to backward
  float ssim_weight;
  int threads;
};

double loss_forward(const LossSetup &setup);

// Writes every element of `v_render`.
void loss_backward(const LossSetup &setup, float v_loss, float *v_render);

} // namespace lightsplat
