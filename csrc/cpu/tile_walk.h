// How both blend passes step through a tile. They share this code so that they agree on which
// pixels a splat reaches.
#pragma once

#include <algorithm>

#include "cpu/blend.h"

namespace lightsplat {

constexpr int kTileVectors = kTilePixels / kLanes;

// Stamps are read in depth order, which is no order in memory.
constexpr int kPrefetchDistance = 6;

struct Tile {
  int tile_x, tile_y;
  int left, top, width, height; // in pixels, cut to the image
  Entry *entries;
  int32_t size;

  Tile(const BlendSetup &setup, int64_t index)
      : tile_x(int(index % setup.grid.across())), tile_y(int(index / setup.grid.across())),
        left(tile_x * kTileSize), top(tile_y * kTileSize),
        width(std::min(kTileSize, setup.grid.width - left)),
        height(std::min(kTileSize, setup.grid.height - top)),
        entries(setup.entries + setup.tile_starts[index]),
        size(int32_t(setup.tile_starts[index + 1] - setup.tile_starts[index])) {}

  static constexpr int offset(int column, int row) {
    return (column * kTileSize + row) * kColumnWidth;
  }

  // Calls visit(place in the tile, place in the image) for each pixel.
  template <class Visit> LS_INLINE void for_each_pixel(int image_width, Visit visit) const {
    for (int y = 0; y < height; ++y)
      for (int x = 0; x < width; x += kColumnWidth) {
        const int inner = offset(x / kColumnWidth, y);
        const int64_t outer = int64_t(top + y) * image_width + left + x;
        for (int i = 0; i < std::min(kColumnWidth, width - x); ++i) visit(inner + i, outer + i);
      }
  }

  LS_INLINE void prefetch(const BlendSetup &setup, int32_t position) const {
    if (position < 0 || position >= size) return;
    __builtin_prefetch(setup.stamps + entries[position].splat);
    __builtin_prefetch(setup.colors + int64_t(entries[position].splat) * setup.channels);
  }
};

// One splat down one column, a vector of pixels at a time.
struct ColumnWalk {
  Floats dy, u_at_mean_row;
  float u_dy, v_dy, peak;

  LS_INLINE ColumnWalk(const Stamp &s, const Tile &tile, int column, int row)
      : u_dy(s.u_dy), v_dy(s.v_dy), peak(s.peak) {
    const Floats lane_x = to_floats(lane_indices() % kColumnWidth) + 0.5f;
    const Floats lane_y = to_floats(lane_indices() / kColumnWidth) + 0.5f;
    u_at_mean_row = s.u_dx * (lane_x + float(tile.left + column * kColumnWidth) - s.mean_x);
    dy = lane_y + float(tile.top + row) - s.mean_y;
  }

  LS_INLINE Floats u() const { return u_at_mean_row + u_dy * dy; }

  // Zero under 1/255, and not yet capped.
  LS_INLINE Floats alpha() const {
    const Floats across = u(), down = v_dy * dy;
    const Floats exponent = peak - down * down - across * across;
    return keep(exponent >= 0, scaled_exp2(exponent, float(kMinAlpha)));
  }

  LS_INLINE void advance() { dy += float(kRowsPerVector); }
};

// Few splats are opaque enough to reach the cap on alpha, so the rest get loops without it.
LS_INLINE bool may_be_capped(const Stamp &s) { return s.peak > 7.99f; }

// Calls body with the channel count as a constant where it is a common one, and otherwise with 0.
template <class Body> void with_fixed_channels(int channels, Body body) {
  switch (channels) {
  case 1:
    return body(std::integral_constant<int, 1>{});
  case 3:
    return body(std::integral_constant<int, 3>{});
  case 4:
    return body(std::integral_constant<int, 4>{});
  default:
    return body(std::integral_constant<int, 0>{});
  }
}

} // namespace lightsplat
