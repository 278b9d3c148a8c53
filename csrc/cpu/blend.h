// The second stage of rendering: one image from its tiles' lists.
#pragma once

#include "cpu/tiles.h"

namespace lightsplat {

// What the forward pass leaves for the backward pass, in the tile's own pixel order.
struct alignas(64) TileEnd {
  float transmittance[kTilePixels];
  int32_t stop[kTilePixels]; // the pixel took no entry from this position on
  int32_t taken;             // no pixel took one from here on, and those entries are not filled in
};

struct BlendSetup {
  TileGrid grid;
  int64_t count;
  int channels;
  const Stamp *stamps;        // [count]
  const float *colors;        // [count, channels]
  const float *background;    // [channels], or null for zeros
  const int64_t *tile_starts; // [tiles + 1]
  Entry *entries;
  TileEnd *ends; // [tiles]
  int threads;
};

// Writes every element of `image` [height, width, channels] and `alpha` [height, width].
void blend_forward(const BlendSetup &setup, float *image, float *alpha);

// Floats of scratch that the backward pass needs for each entry. Whole cache lines, because a
// splat's slots lie side by side, and so do the tiles that different threads work on.
constexpr int slot_size(int channels) { return (8 + channels + 15) / 16 * 16; }

// `v_alpha` may be null for zeros, and `absgrad` [count, 2] if it is not wanted. Writes every
// element of that and of `v_splats`, whose depths it does not use.
void blend_backward(const BlendSetup &setup, const SplatArrays<const float> &splats,
                    const float *v_image, const float *v_alpha, float *slots,
                    const SplatArrays<float> &v_splats, float *absgrad);

} // namespace lightsplat
