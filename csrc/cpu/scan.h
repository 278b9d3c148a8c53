// The norms of many tensors, in one pass through memory.
#pragma once

#include <vector>

#include "stages.h"

namespace lightsplat {

// Each span's Euclidean norm. It is finite exactly when all of the span's values are.
std::vector<double> norms(const std::vector<Span> &spans, int threads);

} // namespace lightsplat
