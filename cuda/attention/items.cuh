// How a pass is cut into work items.
#pragma once

#include "attention/pipeline.cuh"

namespace jaxops::attention {

// Entries that are too short to occupy every warpgroup are stacked: an item is then that of
// several, as if they were one sequence whose tiles meet only those of their own entry.
template <class Bias>
Items items_of(const Problem& problem, Pass pass, int groups) {
  const Side& own = problem.sides[pass == kKeyGradients ? kKeys : kQueries];
  const int tiles = own.tiles, heads = own.tokens.heads;
  const Batch& entries = problem.entries;
  const bool may_stack = tiles <= 2 &&
                         tiles == problem.sides[pass == kKeyGradients ? kQueries : kKeys].tiles &&
                         !(Bias::kHasTables && pass == kForward) && groups % tiles == 0;
  const bool keeps_weights =
      may_stack && (entries.groups == 1 || entries.group_size % (groups / tiles) == 0);
  const int stacked = keeps_weights ? groups / tiles : 1, in_row = ceil_div(tiles, groups);
  const int rows = ceil_div(entries.size(), stacked);
  // Rows go one by one while their tokens are in L2, but the last two waves must end on short
  // items.
  const int last_rows = problem.is_lopsided()
                            ? std::min<int>(rows, ceil_div(2 * multiprocessors(), heads * in_row))
                            : 0;
  return {.count = rows * heads * in_row,
          .heads = Divisor(heads),
          .in_row = Divisor(in_row),
          .stacked = stacked,
          .tile_bits = tiles / 2,
          .heads_per_key = Divisor(problem.heads_per_key),
          .runs_backwards = problem.is_lopsided() && own.behind > own.ahead,
          .early_rows = rows - last_rows,
          .last_rows = Divisor(std::max(last_rows, 1))};
}

// How many times over the queries fill the GPU.
template <class Bias>
int64_t waves(const Problem& problem, Sizes sizes) {
  return ceil_div(items_of<Bias>(problem, kForward, sizes.groups).count,
                  multiprocessors() * sizes.blocks_per_multiprocessor);
}

// A step of three warpgroups takes about 5/4 of the time of a step of two.
template <class Bias>
bool suits_three_groups(const Problem& problem) {
  return 5 * waves<Bias>(problem, {.groups = 3}) < 4 * waves<Bias>(problem, {.groups = 2});
}

}  // namespace jaxops::attention
