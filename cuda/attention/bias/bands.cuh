// Bands turn a product that is indexed by distance into one indexed by token, and back.
//
// In a tile, (row, column) lies at the distance column - row, out of the two blocks `lower` (-64 to
// -1) and `upper` (0 to 63). With row = 16 warp + 8 r + g and column = 8 n + c,
//
//   distance = 8 (n - 2 warp - r - (c < g)) + (c - g) mod 8.
//
// Tables lie in `paired_order`, so a thread holds whole runs of distances that are 8 apart, two to
// a register. The shift then has three parts, and each is cheap: r + (c < g) moves halves between
// two registers, the warp picks a fragment, and (c - g) mod 8 picks a lane. So shared memory is
// only ever accessed in whole words, with no bank conflicts.
#pragma once

#include "attention/tiles.cuh"

namespace jaxops::attention {

enum Half { kLower, kUpper };

// Carries a stream of fragments, in which each word follows the same word of the one before.
class Shifter {
 public:
  // Word i of each fragment is put `halves(i)` elements later: 0, 1 or 2.
  template <class Halves>
  __device__ __forceinline__ Fragment delay(const Fragment& next, Halves halves) {
    Fragment delayed;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      delayed[i] = __funnelshift_rc(last_[i], next[i], 32 - 16 * halves(i));
    last_ = next;
    return delayed;
  }

 private:
  Fragment last_{};
};

// One side's tokens times the window of its table.
struct Band {
  Fragment cells[4][4][kWarpSize];  // by 16 rows, 16 columns and the lane that wrote

  // Only this warp writes to it, so between uses it can hold sums on their way out.
  __device__ void* part_of(const ThreadPosition& thread) { return cells[thread.warp]; }

  // Shifts each row of one block's product by the row's index within its warp.
  __device__ __forceinline__ static Fragments skew(const ThreadPosition& thread,
                                                   const Fragments& product, Shifter& shifter) {
    const auto halves = [&](int i) {
      return i % 2 + (thread.first_column() + i / 2 + thread.lane / 4) / 8;
    };
    Fragments skewed;
#pragma unroll
    for (int i = 0; i < 4; ++i) skewed.parts[i] = shifter.delay(product.parts[i], halves);
    return skewed;
  }

  // Keeps what falls within the tile. The upper block's remainder is the next tile's lower part.
  template <Half kHalf>
  __device__ __forceinline__ void store(const ThreadPosition& thread, const Fragments& skewed) {
    Fragment* first = &cells[thread.warp][0][place(thread.lane / 4) + thread.lane % 4] +
                      (thread.warp - (kHalf == kLower ? 4 : 0)) * kWarpSize;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i + thread.warp >= 4) == (kHalf == kLower)) first[i * kWarpSize] = skewed.parts[i];
    }
  }

  // The thread's share of the tile, if the band's rows are the tile's rows. Like the product, it
  // is in `paired_order`.
  __device__ __forceinline__ Fragments by_row(const ThreadPosition& thread) const {
    return gather([&](int part, int odd) {
      return words(cells[thread.warp][part], thread.lane / 4, thread.first_column() + odd);
    });
  }

  // The same if the band's rows are the tile's columns. Each word then holds two rows.
  __device__ __forceinline__ Fragments by_column(const ThreadPosition& thread) const {
    return gather([&](int part, int odd) {
      return words(cells[part][thread.warp], thread.first_column() + odd, thread.lane / 4);
    });
  }

 private:
  // Where the quad of row g writes. Rows 2 and 3 of every 4 swap, to spread reads over the banks.
  __device__ static int place(int g) { return 4 * (g ^ g / 2 % 2); }

  // Rows g and g + 8 of a square, each at its columns c and c + 8.
  __device__ static uint2 words(const Fragment* square, int g, int c) {
    return reinterpret_cast<const uint2*>(square + place(g))[(c - g) & 7];
  }

  template <class Words>
  __device__ __forceinline__ static Fragments gather(Words words_of) {
    Fragments tile;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint2 even = words_of(part, 0), odd = words_of(part, 1);
      tile.parts[part] = {even.x, even.y, odd.x, odd.y};
    }
    return tile;
  }
};

// Two blocks of distances of the scores' gradient, in `paired_order`. Each tile completes one of
// them and begins the other.
class GradientBand {
 public:
  static constexpr int kPitch = kTile + 4;  // 4 spare words spread the rows over the banks
  struct alignas(16) Cells {
    uint32_t words[kTile * kPitch];
  };

  __device__ explicit GradientBand(Cells& cells) : cells_(cells) {}

  __device__ __forceinline__ void push(const ThreadPosition& thread, const Fragments& tile) {
    lower_ ^= 1;
    const int g = thread.lane / 4;
    // Of the thread's two columns, the one at an even distance comes first.
    const auto column = [&](int i) { return thread.first_column() + ((i / 2 ^ g) & 1); };
    const auto halves = [&](int i) { return 2 - i % 2 - (column(i) < g); };
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      Fragment paired;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        paired[i] = __byte_perm(tile.parts[part][i % 2], tile.parts[part][2 + i % 2],
                                column(i) % 2 ? 0x7632 : 0x5410);
      }
      const Fragment shifted = shifter_.delay(paired, halves);
      uint32_t* to = cells_.words + 8 * ((4 * lower_ + 3 + part - thread.warp) & 7);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = thread.row(0) * kPitch + ((column(i) - g) & 7) / 2;
        to[first + i % 2 * 8 * kPitch + i / 2 * 4] = shifted[i];
      }
    }
  }

  // The block that the last tile completed, as the left operand of a matmul.
  __device__ __forceinline__ Fragments by_token(const ThreadPosition& thread) const {
    Fragments rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) rows.parts[i] = load_fragment(row_address(thread, thread.warp, i));
    return rows;
  }

  __device__ __forceinline__ Fragments by_distance(const ThreadPosition& thread) const {
    Fragments rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Fragment f = load_fragment<true>(row_address(thread, i, thread.warp));
      rows.parts[i] = {f[0], f[2], f[1], f[3]};
    }
    return rows;
  }

 private:
  __device__ uint32_t row_address(const ThreadPosition& thread, int down, int across) const {
    const int of_lane = thread.lane % 16 * kPitch + thread.lane / 16 * 4;
    return shared_address(cells_.words + 16 * down * kPitch + 32 * lower_ + 8 * across) +
           4 * of_lane;
  }

  Cells& cells_;
  Shifter shifter_;
  int lower_ = 0;  // which block the last tile completed
};

}  // namespace jaxops::attention
