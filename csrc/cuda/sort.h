// The only uses of CUB, which is slow to compile.
#pragma once

#include "cuda/kernels.h"

namespace lightsplat::gpu {

// Stable, by the keys' lowest `bits`.
int sort_pairs(const SortSpace &space, int bits, Stream stream);
size_t sort_bytes(int64_t count, int bits);

// In place, and inclusive.
void running_sum(int64_t *values, int64_t count, Scratch scratch, Stream stream);
size_t running_sum_bytes(int64_t count);

} // namespace lightsplat::gpu
