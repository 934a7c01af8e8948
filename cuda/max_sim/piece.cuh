// A warp's piece of a query, which turns its tokens' maxima in a document into a score.
#pragma once

#include "max_sim/kernels.h"
#include "row_maxima/maxima.cuh"

namespace jaxops::max_sim {

using row_maxima::Mask;
using row_maxima::Maxima;
using row_maxima::Sums;

static_assert(kPiece == row_maxima::kRows);

class Piece {
 public:
  // Piece `part` of a query. One past the last query has no token.
  __device__ Piece(const Problem& problem, int64_t entry, int64_t query, int part, int lane)
      : problem_(problem),
        first_pair_(problem.pair(entry, query, 0)),
        part_(part),
        token_(part * kPiece + row_maxima::own_row(lane)),
        lane_(lane),
        is_real_(query < problem.query_count && token_ < problem.query_length) {
    if (is_real_ && problem.query_mask) {
      const Array mask = problem.query_mask.of(problem.entries.group_of(entry));
      is_real_ = mask.as<int>()[query * problem.query_length + token_];
    }
  }

  template <bool kFindsWinners>
  __device__ __forceinline__ void write(float* scores, int64_t document,
                                        const Maxima<kFindsWinners>& maxima) const {
    const int64_t pair = first_pair_ + document;
    const auto [best, winner] = maxima.of_own_row(lane_);
    const bool counts = is_real_ && !maxima.is_empty();
    const float score = warp_sum(counts ? best : 0);
    if (lane_ == 0) scores[pair * problem_.pieces_in_query() + part_] = score;
    if (kFindsWinners && problem_.winners && token_ < problem_.query_length) {
      problem_.winners[pair * problem_.query_length + token_] =
          counts ? winner : problem_.document_length;
    }
  }

 private:
  const Problem& problem_;
  const int64_t first_pair_;
  const int part_, token_, lane_;
  int is_real_;
};

}  // namespace jaxops::max_sim
