// Near to far, one splat at a time, over just the rows of each column that its outline reaches.
#include <vector>

#include "cpu/parallel.h"
#include "cpu/tile_walk.h"

namespace lightsplat {
namespace {

// Bits [first, end) of a column's rows.
LS_INLINE uint32_t row_mask(int first, int end) {
  return uint32_t(((uint64_t(1) << end) - 1) >> first << first);
}

// The rows of each column that the splat's outline reaches.
LS_INLINE void reached_rows(const Stamp &s, const Tile &tile, uint32_t (&rows)[kColumns]) {
  constexpr float kMargin = 0.01f; // pixels
  const Floats4 zero = {}, full = spread<Floats4>(float(kTileSize));
  for (int group = 0; group < kColumns; group += 4) {
    const Floats4 columns = Floats4{0, 1, 2, 3} + float(group);
    const Floats4 left = columns * float(kColumnWidth) + (float(tile.left) + 0.5f) - s.mean_x;
    const Floats4 right = left + float(kColumnWidth - 1);
    const Floats4 top_dx = clamped(spread<Floats4>(-s.lowest_dx), left, right);
    const Floats4 bottom_dx = clamped(spread<Floats4>(s.lowest_dx), left, right);
    const Floats4 top_room = 1 - (top_dx * s.inv_reach) * (top_dx * s.inv_reach);
    const Floats4 bottom_room = 1 - (bottom_dx * s.inv_reach) * (bottom_dx * s.inv_reach);
    const float center = s.mean_y - (float(tile.top) + 0.5f);
    const Floats4 top = center + s.tilt * top_dx - s.thickness * root(greater(top_room, zero));
    const Floats4 bottom =
        center + s.tilt * bottom_dx + s.thickness * root(greater(bottom_room, zero));
    const Ints4 first = __builtin_convertvector(clamped(top + (1 - kMargin), zero, full), Ints4);
    const Ints4 end = __builtin_convertvector(clamped(bottom + (1 + kMargin), zero, full), Ints4) &
                      (greater(top_room, bottom_room) >= 0);
    for (int i = 0; i < 4; ++i) rows[group + i] = row_mask(first[i], end[i]);
  }
}

template <int FixedChannels> class TileBlender {
public:
  // `scratch` holds 1 + channels planes of a tile.
  TileBlender(const BlendSetup &blend, int64_t index, float *scratch)
      : setup(blend), tile(blend, index), end(blend.ends[index]), live(scratch),
        sums(scratch + kTilePixels) {
    std::fill_n(scratch, (1 + channels()) * kTilePixels, 0.f);
    std::fill_n(end.transmittance, kTilePixels, 0.f);
    std::fill_n(end.stop, kTilePixels, tile.size);
    tile.for_each_pixel(setup.grid.width, [&](int inner, int64_t) { live[inner] = 1; });
    for (int column = 0; column < kColumns; ++column)
      open_rows[column] = column * kColumnWidth < tile.width ? row_mask(0, tile.height) : 0;
  }

  void blend() {
    for (int32_t position = 0; position < tile.size; ++position) {
      tile.prefetch(setup, position + kPrefetchDistance);
      Entry &entry = tile.entries[position];
      const Stamp &stamp = setup.stamps[entry.splat];
      uint32_t rows[kColumns], columns = 0, any_open = 0;
      reached_rows(stamp, tile, rows);
      for (int column = 0; column < kColumns; ++column) {
        any_open |= open_rows[column];
        rows[column] &= open_rows[column];
        columns |= uint32_t(rows[column] != 0) << column;
      }
      if (!any_open) return;
      for (; columns; columns &= columns - 1) {
        const int column = __builtin_ctz(columns);
        const int first = __builtin_ctz(rows[column]) / kRowsPerVector * kRowsPerVector;
        const int last = kTileSize - __builtin_clz(rows[column]);
        entry.first_row[column] = uint8_t(first), entry.end_row[column] = uint8_t(last);
        if (may_be_capped(stamp))
          blend_column<true>(stamp, position, column, first, last);
        else
          blend_column<false>(stamp, position, column, first, last);
      }
    }
  }

  void write(float *image, float *alpha) {
    for (int at = 0; at < kTilePixels; at += kLanes) {
      const Floats transmittance = load(end.transmittance + at) + load(live + at);
      store(end.transmittance + at, transmittance);
      if (!setup.background) continue;
      for (int c = 0; c < channels(); ++c) {
        float *sum = sums + c * kTilePixels + at;
        store(sum, load(sum) + transmittance * setup.background[c]);
      }
    }
    tile.for_each_pixel(setup.grid.width, [&](int inner, int64_t outer) {
      alpha[outer] = 1 - end.transmittance[inner];
      for (int c = 0; c < channels(); ++c)
        image[outer * channels() + c] = sums[c * kTilePixels + inner];
    });
  }

private:
  const BlendSetup &setup;
  const Tile tile;
  TileEnd &end;
  float *const live; // transmittance while a pixel is open, then zero
  float *const sums; // [channels, pixels]
  uint32_t open_rows[kColumns];

  int channels() const { return FixedChannels ? FixedChannels : setup.channels; }

  template <bool Capped>
  LS_INLINE void blend_column(const Stamp &stamp, int32_t position, int column, int first,
                              int last) {
    // Copies, because the compiler must assume that the stores below could change the originals.
    const int count = channels();
    const float *color = setup.colors + int64_t(tile.entries[position].splat) * count;
    float fixed_color[FixedChannels + 1];
    if constexpr (FixedChannels > 0) std::copy_n(color, count, fixed_color), color = fixed_color;
    float *pixels = live + Tile::offset(column, first);

    ColumnWalk walk(stamp, tile, column, first);
    for (int row = first; row < last; row += kRowsPerVector, pixels += kLanes, walk.advance()) {
      Floats alpha = walk.alpha();
      if constexpr (Capped) alpha = lesser(alpha, spread(float(kMaxAlpha)));
      const Floats before = load(pixels);
      Floats weight = alpha * before, after = (1 - alpha) * before;
      const Ints closing = (after <= float(kMinTransmittance)) & (before > 0);
      if (__builtin_expect(any(closing), 0)) {
        const int at = Tile::offset(column, row);
        store(end.transmittance + at, closing ? before : load(end.transmittance + at));
        store(end.stop + at, closing ? spread<Ints>(position) : load<Ints>(end.stop + at));
        weight = keep(~closing, weight), after = keep(~closing, after);
        if (!any(after > 0)) open_rows[column] &= ~row_mask(row, row + kRowsPerVector);
      }
      store(pixels, after);
      for (int c = 0; c < count; ++c) {
        float *sum = pixels + (1 + c) * kTilePixels;
        store(sum, load(sum) + weight * color[c]);
      }
    }
  }
};

} // namespace

void blend_forward(const BlendSetup &setup, float *image, float *alpha) {
  with_fixed_channels(setup.channels, [&](auto fixed) {
    for_each_task(
        setup.threads, setup.grid.count(),
        [&] { return std::vector<Floats>(size_t(1 + setup.channels) * kTileVectors); },
        [&](int64_t index, std::vector<Floats> &scratch) {
          TileBlender<fixed.value> blender(setup, index, reinterpret_cast<float *>(scratch.data()));
          blender.blend();
          blender.write(image, alpha);
        });
  });
}

} // namespace lightsplat
