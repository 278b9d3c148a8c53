// Far to near, undoing the forward pass. Each entry's sums go to a slot of their own, and each
// splat then adds up its slots in order: no atomics, and the same bits at any thread count.
#include <vector>

#include "cpu/parallel.h"
#include "cpu/tile_walk.h"

namespace lightsplat {
namespace {

// A slot holds these sums over pixels, where g is the gradient of log(alpha); then the colour's.
enum Sum { kG, kGU, kGY, kGUU, kGUY, kGYY, kAbsX, kAbsY, kSums };
static_assert(slot_size(0) == kSums);

// The planes of a tile's scratch. "Behind" is the colour seen through the entries undone so far,
// dotted with the pixel's gradient.
enum Plane { kTransmittance, kBehind, kStop, kPixelGradient };

template <int FixedChannels, bool AbsGrad> class TileUnblender {
public:
  TileUnblender(const BlendSetup &blend, int64_t index, Floats *scratch, const float *v_image,
                const float *v_alpha)
      : setup(blend), tile(blend, index), planes(reinterpret_cast<float *>(scratch)),
        spare_sums(scratch + (kPixelGradient + channels()) * kTileVectors) {
    const TileEnd &end = setup.ends[index];
    if (tile.width * tile.height < kTilePixels)
      std::fill_n(planes, (kPixelGradient + channels()) * kTilePixels, 0.f);
    std::memcpy(planes + kTransmittance * kTilePixels, end.transmittance, sizeof end.transmittance);
    std::memcpy(planes + kStop * kTilePixels, end.stop, sizeof end.stop);
    tile.for_each_pixel(setup.grid.width, [&](int inner, int64_t outer) {
      float behind = v_alpha ? -v_alpha[outer] : 0;
      for (int c = 0; c < channels(); ++c) {
        const float v = v_image[outer * channels() + c];
        planes[(kPixelGradient + c) * kTilePixels + inner] = v;
        if (setup.background) behind += v * setup.background[c];
      }
      planes[kBehind * kTilePixels + inner] = behind;
    });
  }

  void unblend(float *slots) {
    const int stride = slot_size(channels());
    for (int32_t position = tile.size - 1; position >= 0; --position) {
      tile.prefetch(setup, position - kPrefetchDistance);
      const Entry &entry = tile.entries[position];
      const Stamp &stamp = setup.stamps[entry.splat];
      const int64_t within =
          int64_t(tile.tile_y - stamp.tile_y) * stamp.tiles_across + tile.tile_x - stamp.tile_x;
      float *slot = slots + (stamp.first_slot + within) * stride;
      uint32_t columns = 0;
      for (int column = 0; column < kColumns; ++column)
        columns |= uint32_t(entry.end_row[column] != 0) << column;
      if (!columns)
        std::fill_n(slot, stride, 0.f);
      else if (may_be_capped(stamp))
        unblend_entry<true>(stamp, position, columns, slot);
      else
        unblend_entry<false>(stamp, position, columns, slot);
    }
  }

private:
  const BlendSetup &setup;
  const Tile tile;
  float *const planes;
  Floats *const spare_sums; // for the colour, when it has too many channels for registers

  int channels() const { return FixedChannels ? FixedChannels : setup.channels; }

  template <bool Capped>
  LS_INLINE void unblend_entry(const Stamp stamp, int32_t position, uint32_t columns, float *slot) {
    const Entry &entry = tile.entries[position];
    const int count = channels(), padded_count = slot_size(count) - kSums;
    const float *color = setup.colors + int64_t(entry.splat) * count;
    float fixed_color[FixedChannels + 1];
    if constexpr (FixedChannels > 0) std::copy_n(color, count, fixed_color), color = fixed_color;
    Floats sum[kSums] = {}, fixed_sums[4];
    Floats *v_color = FixedChannels ? fixed_sums : spare_sums;
    for (int c = 0; c < padded_count; ++c) v_color[c] = Floats{};
    const float v_dy_squared = stamp.v_dy * stamp.v_dy;

    for (; columns; columns &= columns - 1) {
      const int column = __builtin_ctz(columns);
      const int first = entry.first_row[column], last = entry.end_row[column];
      float *pixels = planes + Tile::offset(column, first);
      ColumnWalk walk(stamp, tile, column, first);
      for (int row = first; row < last; row += kRowsPerVector, pixels += kLanes, walk.advance()) {
        const Ints open = position < Ints(load(pixels + kStop * kTilePixels));
        const Floats uncapped = keep(open, walk.alpha());
        const Floats alpha = Capped ? lesser(uncapped, spread(float(kMaxAlpha))) : uncapped;
        const Floats before = load(pixels + kTransmittance * kTilePixels) / (1 - alpha);
        const Floats weight = alpha * before, behind = load(pixels + kBehind * kTilePixels);
        Floats contrast = -behind;
        for (int c = 0; c < count; ++c) {
          const Floats v = load(pixels + (kPixelGradient + c) * kTilePixels);
          contrast += v * color[c];
          v_color[c] += v * weight;
        }
        store(pixels + kTransmittance * kTilePixels, before);
        store(pixels + kBehind * kTilePixels, behind + alpha * contrast);

        Floats g = weight * contrast;
        if constexpr (Capped) g = keep(uncapped <= float(kMaxAlpha), g);
        const Floats u = walk.u(), gu = g * u, gy = g * walk.dy;
        sum[kG] += g, sum[kGU] += gu, sum[kGY] += gy;
        sum[kGUU] += gu * u, sum[kGUY] += gu * walk.dy, sum[kGYY] += gy * walk.dy;
        if constexpr (AbsGrad) {
          sum[kAbsX] += magnitude(gu);
          sum[kAbsY] += magnitude(gu * stamp.u_dy + gy * v_dy_squared);
        }
      }
    }
    store(slot, sums(sum[0], sum[1], sum[2], sum[3]));
    store(slot + 4, sums(sum[4], sum[5], sum[6], sum[7]));
    for (int c = 0; c < padded_count; c += 4)
      store(slot + kSums + c, sums(v_color[c], v_color[c + 1], v_color[c + 2], v_color[c + 3]));
  }
};

// From a splat's slots to its gradients. `total` is scratch of one slot's size.
LS_INLINE void gather_splat(const BlendSetup &setup, const SplatArrays<const float> &splats,
                            int64_t row, const float *slots, float *total,
                            const SplatArrays<float> &v, float *absgrad) {
  const Stamp &s = setup.stamps[row];
  const int stride = slot_size(setup.channels);
  for (int at = 0; at < stride; at += 4) {
    Floats4 part = {};
    for (int64_t slot = s.first_slot; slot < s.first_slot + s.tile_count(); ++slot)
      part += load<Floats4>(slots + slot * stride + at);
    store(total + at, part);
  }
  for (int c = 0; c < setup.channels; ++c) v.colors[row * setup.channels + c] = total[kSums + c];

  // log(alpha) = log(opacity) - log(2) * (u^2 + v^2). A splat in no tile has sums of zero.
  constexpr float k = 1.38629436112f; // 2 log(2)
  const bool drawn = s.tile_count() > 0;
  const float sigma_x = drawn ? splats.footprints[3 * row] : 1;
  const float sigma_y = drawn ? splats.footprints[3 * row + 2] : 1;
  const auto or_zero = [&](float value) { return drawn ? value : 0.f; };
  v.opacities[row] = or_zero(total[kG] / splats.opacities[row]);
  v.means[2 * row] = or_zero(k * s.u_dx * total[kGU]);
  v.means[2 * row + 1] = or_zero(k * (s.u_dy * total[kGU] + s.v_dy * (s.v_dy * total[kGY])));
  v.footprints[3 * row] = k * total[kGUU] / sigma_x;
  v.footprints[3 * row + 1] = or_zero(k * s.u_dx * total[kGUY]);
  v.footprints[3 * row + 2] = or_zero(k * s.v_dy * (s.v_dy * total[kGYY]) / sigma_y);
  if (absgrad) {
    absgrad[2 * row] = or_zero(k * s.u_dx * total[kAbsX]);
    absgrad[2 * row + 1] = k * total[kAbsY];
  }
}

} // namespace

void blend_backward(const BlendSetup &setup, const SplatArrays<const float> &splats,
                    const float *v_image, const float *v_alpha, float *slots,
                    const SplatArrays<float> &v_splats, float *absgrad) {
  const size_t stride = size_t(slot_size(setup.channels));
  const size_t scratch_size = size_t(kPixelGradient + setup.channels) * kTileVectors + stride;
  with_fixed_channels(setup.channels, [&](auto fixed) {
    for_each_task(
        setup.threads, setup.grid.count(), [&] { return std::vector<Floats>(scratch_size); },
        [&](int64_t index, std::vector<Floats> &scratch) {
          if (absgrad)
            TileUnblender<fixed.value, true>(setup, index, scratch.data(), v_image, v_alpha)
                .unblend(slots);
          else
            TileUnblender<fixed.value, false>(setup, index, scratch.data(), v_image, v_alpha)
                .unblend(slots);
        });
  });
  for_each_chunk(setup.threads, setup.count, 2048, [&](int64_t begin, int64_t end) {
    std::vector<float> total(stride);
    for (int64_t row = begin; row < end; ++row)
      gather_splat(setup, splats, row, slots, total.data(), v_splats, absgrad);
  });
}

} // namespace lightsplat
