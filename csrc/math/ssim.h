// SSIM at one pixel, from the local means of a render x and a target y in [0, 1].
#pragma once

#include "math/common.h"

namespace lightsplat {

constexpr int kSsimRadius = 5;
constexpr double kSsimSigma = 1.5;

// One dimension of the separable window.
struct SsimWindow {
  float weights[kSsimRadius + 1]; // by distance from the centre

  SsimWindow() {
    const auto bell = [](int x) { return std::exp(-x * x / (2 * kSsimSigma * kSsimSigma)); };
    double total = 0;
    for (int x = -kSsimRadius; x <= kSsimRadius; ++x) total += bell(x);
    for (int x = 0; x <= kSsimRadius; ++x) weights[x] = float(bell(x) / total);
  }
};

template <class T> struct Ssim {
  T value;
  T d_mean, d_squares, d_product; // derivatives by the means of x, x^2 + y^2 and xy

  LS_INLINE Ssim(T mean_x, T mean_y, T mean_squares, T mean_product) {
    constexpr float c1 = 0.01f * 0.01f, c2 = 0.03f * 0.03f;
    const T cross = mean_x * mean_y, power = mean_x * mean_x + mean_y * mean_y;
    const T luminance = 2 * cross + c1, structure = 2 * (mean_product - cross) + c2;
    const T inv_power = 1 / (power + c1);
    // Rounding can take the variances below zero where a render is very bright.
    const T inv_variance = 1 / (greater(mean_squares - power, T{}) + c2);
    const T inv_both = inv_power * inv_variance;
    value = luminance * structure * inv_both;
    d_mean = 2 * (mean_y * (structure - luminance) * inv_both -
                  mean_x * value * (inv_power - inv_variance));
    d_squares = -value * inv_variance;
    d_product = 2 * luminance * inv_both;
  }
};

} // namespace lightsplat
