// Multiplies factored gradients out in shared memory, and stores them or hands them to Adam.
#include "cuda/factors.cuh"
#include "cuda/palette.cuh"

namespace lightsplat::gpu {
namespace {

// A block's gradients, with each row's geometry before its SH coefficients.
template <int Degree> struct Gradients {
  static constexpr int kWidth = kGeometryColumns + 3 * (Degree + 1) * (Degree + 1);
  static constexpr int kStride = kWidth | 1; // odd, so that a warp's rows fall in different banks
  Slots<float, kRows * kStride> values;
};

// One of the Gaussians' tensors, and where its columns start among those of Gradients.
struct Target {
  Table<float> values, means, mean_squares;
  int first_column;
};

// A thread takes so many values at a time, so that their loads are in flight together.
constexpr int kEach = 4;

struct Cell {
  bool exists;
  int64_t row;
  int column;
  float gradient; // zero if it does not exist
};

struct Store {
  LS_DEVICE void operator()(int, const Target &t, const Cell (&cells)[kEach]) const {
#pragma unroll
    for (const Cell &c : cells)
      if (c.exists) t.values(c.row, c.column) = c.gradient;
  }
};

struct LazyAdam {
  AdamStep steps[kGaussianTensors];

  LS_DEVICE void operator()(int tensor, const Target &t, const Cell (&cells)[kEach]) const {
    float value[kEach] = {}, mean[kEach] = {}, square[kEach] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (const Cell &c = cells[i]; c.gradient != 0) {
        value[i] = t.values(c.row, c.column), mean[i] = t.means(c.row, c.column);
        square[i] = t.mean_squares(c.row, c.column);
      }
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (const Cell &c = cells[i]; c.gradient != 0) {
        steps[tensor].apply(c.gradient, value[i], mean[i], square[i]);
        t.values(c.row, c.column) = value[i], t.means(c.row, c.column) = mean[i];
        t.mean_squares(c.row, c.column) = square[i];
      }
  }
};

struct Targets {
  Target each[kGaussianTensors] = {};

  void set(const FactorShape &shape, int index, float *values, float *means, float *mean_squares) {
    const int width = shape.width(index);
    each[index] = {{values, shape.count, width},
                   {means, shape.count, width},
                   {mean_squares, shape.count, width},
                   0};
    for (int before = 0; before < index; ++before) each[index].first_column += shape.width(before);
  }
};

template <int Degree, class Use>
__global__ void __launch_bounds__(kRows)
    use_factors_kernel(Factors factors, Targets targets, Use use, View<const double> applied) {
  if (applied && applied(0) == 0) return;
  using Block = Gradients<Degree>;
  auto &block = shared<Block>();
  const int64_t own_row = thread_index(), first_row = int64_t(blockIdx.x) * kRows;
  const auto own = [&](int column) -> float & {
    return block.values[int(threadIdx.x) * Block::kStride + column];
  };
  if (own_row < factors.count && factors.drawn(own_row)) {
    for (int column = 0; column < kGeometryColumns; ++column)
      own(column) = factors.geometry(own_row, column);
    if constexpr (Degree >= 0)
      factors.multiply_out<Degree>(own_row,
                                   [&](int i) -> float & { return own(kGeometryColumns + i); });
  } else {
    for (int column = 0; column < Block::kWidth; ++column) own(column) = 0;
  }
  __syncthreads();

  const int rows = int(lesser<int64_t>(factors.count - first_row, kRows));
#pragma unroll
  for (int i = 0; i < kGaussianTensors; ++i) {
    const Target &target = targets.each[i];
    const int width = target.values.width;
    for (int first = int(threadIdx.x); first < rows * width; first += kEach * kRows) {
      Cell cells[kEach];
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        const int at = first + k * kRows, row = at / width, column = at % width;
        const int source = target.first_column + column;
        const bool has_gradient = row < rows && source < Block::kWidth;
        cells[k] = {row < rows, first_row + row, column,
                    has_gradient ? block.values[row * Block::kStride + source] : 0};
      }
      use(i, target, cells);
    }
  }
}

template <class Use>
void use_factors(const char *name, const FactorShape &shape, uint8_t *buffer,
                 const Targets &targets, const Use &use, const double *applied, Stream stream) {
  with_degree(shape.sh_degree, [&](auto degree) {
    constexpr int kDegree = decltype(degree)::value;
    launch<Gradients<kDegree>>(name, use_factors_kernel<kDegree, Use>,
                               one_thread_each(shape.count, kRows), stream, Factors(shape, buffer),
                               targets, use, View<const double>{applied, 1});
  });
}

} // namespace

int64_t factor_bytes(const FactorShape &shape) {
  return shape.count *
         ((kGeometryColumns + kViewColumns * shape.views) * int64_t(sizeof(float)) + 1);
}

void expand_factors(const FactorShape &shape, uint8_t *factors, const GaussianArrays<float> &v,
                    Stream stream) {
  float *const tensors[] = {v.means, v.quats, v.scales, v.opacities, v.sh_first, v.sh_rest};
  Targets targets;
  for (int i = 0; i < kGaussianTensors; ++i) targets.set(shape, i, tensors[i], nullptr, nullptr);
  use_factors("expand_factors", shape, factors, targets, Store{}, nullptr, stream);
}

void adam_from_factors(const FactorShape &shape, uint8_t *factors,
                       const std::vector<AdamTensor> &tensors, const double *applied,
                       Stream stream) {
  Targets targets;
  LazyAdam adam;
  for (const AdamTensor &t : tensors) {
    if (!shape.has_gradient(t.index)) continue;
    targets.set(shape, t.index, t.values, t.means, t.mean_squares);
    adam.steps[t.index] = t.step;
  }
  use_factors("adam_from_factors", shape, factors, targets, adam, applied, stream);
}

} // namespace lightsplat::gpu
