// Bands turn a product that is indexed by distance into one indexed by token, and back.
//
// In a tile, (row, column) lies at the distance column - row. A warp's 16 rows touch 80 distances,
// out of the two blocks `lower` (-64 to -1) and `upper` (0 to 63).
#pragma once

#include "flash_disentangled_attention/tiles.cuh"

namespace jaxops::flash {

enum Half { kLower, kUpper };

// One side's tokens times the window of its table. (row, column) is kept at column - row % 16 + 16.
struct alignas(16) Band {
  static constexpr int kPitch = 88;  // 8 spare elements spread the rows over the banks
  uint16_t cells[kTile * kPitch];

  __device__ uint16_t* rows_of(const Seat& seat) { return cells + seat.warp * 16 * kPitch; }

  // Keeps what this warp needs of one block. `part(i)` gives the ith 16 distances.
  template <Half kHalf, class Part>
  __device__ __forceinline__ void store(const Seat& seat, Part part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_needed = kHalf == kLower ? i + seat.warp >= 3 : i + seat.warp <= 3;
      store_fragment<kPitch>(rows_of(seat) + 16 * (seat.warp - 3) + 16 * (4 * kHalf + i), part(i),
                             seat.lane, is_needed);
    }
  }

  // An element of the thread's share of the tile, if the band's rows are the tile's rows.
  __device__ __forceinline__ uint16_t by_row(const Seat& seat, int row, int column) const {
    const uint16_t* first = cells + seat.row(0) * kPitch + seat.first_column() - seat.lane / 4 + 16;
    return first[8 * row * (kPitch - 1) + column];
  }

  // The same if the band's rows are the tile's columns.
  __device__ __forceinline__ uint16_t by_column(const Seat& seat, int row, int column) const {
    const uint16_t* first = cells + seat.first_column() * (kPitch - 1) + seat.row(0) + 16;
    return first[column * kPitch - column % 16 + 8 * row];
  }
};

// One block of distances of the scores' gradient. Two neighbouring tiles each give a triangle of
// it.
struct alignas(16) GradientBand {
  static constexpr int kPitch = 72;
  uint16_t cells[kTile * kPitch];

  // Writes the elements of a tile whose distances lie in that half of its window.
  template <Half kHalf>
  __device__ __forceinline__ void store(const Seat& seat, const Fragments& tile) {
    const int lead = seat.row(0) - seat.first_column();
    uint16_t* first = cells + seat.row(0) * kPitch - lead + (kHalf == kLower ? kTile : 0);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = i / 2 % 2, column = i / 4 * 8 + i % 2;
      if ((column - 8 * row < lead) == (kHalf == kLower)) {
        first[8 * row * (kPitch - 1) + column] = tile.pair(row, column) >> column % 2 * 16;
      }
    }
  }

  __device__ __forceinline__ Fragments by_token(const Seat& seat) const {
    Fragments rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) rows.parts[i] = load_fragment(row_address(seat, seat.warp, i));
    return rows;
  }

  __device__ __forceinline__ Fragments by_distance(const Seat& seat) const {
    Fragments rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Fragment f = load_fragment<true>(row_address(seat, i, seat.warp));
      rows.parts[i] = {f[0], f[2], f[1], f[3]};
    }
    return rows;
  }

 private:
  __device__ uint32_t row_address(const Seat& seat, int down, int across) const {
    return shared_address(cells + (16 * down + seat.lane % 16) * kPitch + 16 * across +
                          seat.lane / 16 * 8);
  }
};

}  // namespace jaxops::flash
