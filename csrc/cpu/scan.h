// The norms of many tensors, in one pass through memory.
#pragma once

#include <cstdint>
#include <vector>

namespace lightsplat {

struct Span {
  const float *values;
  int64_t size;
};

// Each span's Euclidean norm. It is finite exactly when all of the span's values are.
std::vector<double> norms(const std::vector<Span> &spans, int threads);

} // namespace lightsplat
