// mean((1 - w) * |x - y| + w * (1 - SSIM)), with an 11x11 window and zeros beyond the edges.
#pragma once

#include "stages.h"

namespace lightsplat {

// `partials` is [images, height, 3, width, channels].
double loss_forward(const LossSetup &setup, int threads);

// Writes every element of `v_render`.
void loss_backward(const LossSetup &setup, float v_loss, float *v_render, int threads);

} // namespace lightsplat
