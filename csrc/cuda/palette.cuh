// The Gaussians' tensors. SH coefficients pass through shared memory, so that global memory is read
// and written in order.
#pragma once

#include "cuda/launch.cuh"

namespace lightsplat::gpu {
namespace {

constexpr int kRows = 128; // Gaussians in a block

template <class Float> struct GaussianTables {
  Table<Float> means, quats, scales, opacities, sh_first, sh_rest;

  GaussianTables(const ProjectSetup &s, const GaussianArrays<Float> &g)
      : means{g.means, s.count, 3}, quats{g.quats, s.count, 4}, scales{g.scales, s.count, 3},
        opacities{g.opacities, s.count, 1}, sh_first{g.sh_first, s.count, 3 * s.sh_first_count},
        sh_rest{g.sh_rest, s.count, 3 * s.sh_rest_count} {}

  // `column` runs through `sh_first` and then `sh_rest`.
  LS_DEVICE Float &coefficient(int64_t row, int column) const {
    return column < sh_first.width ? sh_first(row, column) : sh_rest(row, column - sh_first.width);
  }
};

// A Palette holds the SH coefficients of a block's Gaussians, or their gradients, in shared memory.
template <int Degree> struct Palette {
  static constexpr int kWidth = 3 * (Degree + 1) * (Degree + 1);
  static constexpr int kStride = kWidth | 1; // odd, so that a warp's rows fall in different banks
  Slots<float, kRows * kStride> values;
  Slots<bool, kRows> wanted;

  LS_DEVICE float &own(int column) { return values[int(threadIdx.x) * kStride + column]; }

  LS_DEVICE void load(const GaussianTables<const float> &g, bool own_row) {
    wanted[int(threadIdx.x)] = own_row;
    __syncthreads();
    // A thread loads several values before it stores any, to hide the latency.
    constexpr int kEach = 3 * (Degree + 1);
    const int64_t first_row = int64_t(blockIdx.x) * kRows;
#pragma unroll 1
    for (int first = int(threadIdx.x); first < kRows * kWidth; first += kEach * kRows) {
      float loaded[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int at = first + i * kRows, row = at / kWidth;
        loaded[i] = wanted[row] ? g.coefficient(first_row + row, at % kWidth) : 0;
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int at = first + i * kRows;
        values[at / kWidth * kStride + at % kWidth] = loaded[i];
      }
    }
    __syncthreads();
  }
};

template <> struct Palette<-1> {};

} // namespace
} // namespace lightsplat::gpu
