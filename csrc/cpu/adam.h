// Adam over one tensor, in a single pass through memory.
#pragma once

#include <cstdint>

#include "math/adam.h"

namespace lightsplat {

void adam_update(const AdamStep &step, int64_t size, const float *grads, float *params,
                 float *means, float *mean_squares, int threads);

} // namespace lightsplat
