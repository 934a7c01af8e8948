// scores[i, j] = factor * (c2c[i, j] + c2p[i, slot(i - j)] + p2c[j, slot(i - j)]).
#pragma once

#include "common/arrays.h"

namespace jaxops::disentangled_attention {

struct Problem {
  Batch matrices;
  int queries, keys;
  int slots;  // the length of a row of c2p and p2c
  Weight factor;
};

// c2c [matrices, queries, keys], c2p [matrices, queries, slots] and p2c [matrices, keys, slots].
struct Terms {
  Array c2c, c2p, p2c;
};

// The slot of distance r is slots[reach + r]. Beyond `reach` it no longer changes.
struct SlotTable {
  const int32_t* slots;
  int reach;
};

void forward(const Problem& problem, const Terms& terms, SlotTable table, Array scores,
             cudaStream_t stream);

// Slot s holds the distances from starts[s] up to starts[s + 1]. Absent gradients are skipped.
void backward(const Problem& problem, Array d_scores, const int32_t* starts, const Terms& gradients,
              cudaStream_t stream);

}  // namespace jaxops::disentangled_attention
