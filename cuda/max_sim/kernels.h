// ColBERT's score of each query with each document, and its gradients.
#pragma once

#include "common/arrays.h"

namespace jaxops::max_sim {

// A warp takes a piece of a query, which is this many of its tokens.
constexpr int kPiece = 32;

// All addresses are multiples of 16 bytes. Each entry of the batch has its own documents, and its
// group's queries.
struct Problem {
  Batch entries;
  int64_t query_count, query_length, document_count, document_length, width;
  Weight queries;            // [A, Q, E]
  Weight query_mask;         // int32 [A, Q], or null
  Array documents;           // [entries, N, L, E], in the dtype of `queries`
  const int* document_mask;  // [entries, N, L], or null
  int* winners;              // [entries, A, N, Q], or null if no gradient needs them

  __host__ __device__ int64_t pieces_in_query() const { return ceil_div(query_length, kPiece); }
  __host__ __device__ int64_t pieces() const { return query_count * pieces_in_query(); }
  __host__ __device__ int64_t documents_in_all() const { return entries.size() * document_count; }
  __host__ __device__ int64_t pairs() const { return documents_in_all() * query_count; }

  // The index of a query and a document in `[entries, A, N]`.
  __device__ int64_t pair(int64_t entry, int64_t query, int64_t document) const {
    return (entry * query_count + query) * document_count + document;
  }
};

// Each of these writes `scores`, [entries, A, N, pieces in a query], and the winners.
void score_pieces(const Problem& problem, float* scores, cudaStream_t stream);
void score_pieces_on_hopper(const Problem& problem, float* scores, cudaStream_t stream);

// Whether the second of them takes such arrays.
bool suits_hopper(const Problem& problem);

void add_pieces(const Problem& problem, const float* scores, float* out, cudaStream_t stream);

// `d_out` is [entries, A, N]. `d_queries` may be float32.
void query_gradient(const Problem& problem, const float* d_out, Weight d_queries,
                    cudaStream_t stream);
void document_gradient(const Problem& problem, const float* d_out, Array d_documents,
                       cudaStream_t stream);

}  // namespace jaxops::max_sim
