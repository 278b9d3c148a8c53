#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cub/scratch.h"

namespace cub {

template <class T> struct DoubleBuffer {
  T *halves[2];
  int selector = 0;

  DoubleBuffer(T *current, T *alternate) : halves{current, alternate} {}

  // The result lands in either half, as CUB's does, and the other is spoilt.
  void reorder(const std::vector<int> &order) {
    std::vector<T> sorted;
    for (const int from : order) sorted.push_back(halves[selector][from]);
    for (T *half : halves) std::fill_n(half, order.size(), T(-1));
    selector ^= order.size() % 2;
    std::copy(sorted.begin(), sorted.end(), halves[selector]);
  }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void *scratch, size_t &size, DoubleBuffer<Key> &keys,
                               DoubleBuffer<Value> &values, int count, int first_bit, int end_bit,
                               cudaStream_t) {
    return with_scratch(scratch, size, size_t(count / 8 + end_bit), [&] {
      const auto digits = [&](int index) {
        return keys.halves[keys.selector][index] % (uint64_t(1) << end_bit) >> first_bit;
      };
      std::vector<int> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(),
                       [&](int a, int b) { return digits(a) < digits(b); });
      keys.reorder(order), values.reorder(order);
    });
  }
};

} // namespace cub
