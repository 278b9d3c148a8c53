#pragma once

#include <numeric>

#include "cub/scratch.h"

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t InclusiveSum(void *scratch, size_t &size, const T *input, T *output, int count,
                                  cudaStream_t) {
    return with_scratch(scratch, size, size_t(count / 4 + 1),
                        [&] { std::partial_sum(input, input + count, output); });
  }
};

} // namespace cub
