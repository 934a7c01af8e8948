// A job's rows are eight pieces of queries, and its tokens are documents that lie end to end.
#include "common/divisor.cuh"
#include "max_sim/piece.cuh"
#include "row_maxima/mainloop.cuh"

namespace jaxops::max_sim {
namespace {

using gemm::kCluster;

constexpr int kJobPieces = row_maxima::kJobRows / kPiece;

// Each group's own queries, or the one set that all share.
int64_t query_tokens(const Problem& problem) {
  const int64_t sets = problem.queries.group_bytes ? problem.entries.groups : 1;
  return sets * problem.query_count * problem.query_length;
}

// An entry's pieces come in `bands`, and its documents in `runs`, of which a block takes one half.
// Jobs that are under way together differ in their band first, so documents are read from L2.
template <bool kFindsWinners, int kTokens_>
struct Scoring {
  static constexpr int kTokens = kTokens_, kBoxRows = kPiece;

  Problem problem;
  float* scores;
  Divisor pieces_in_query, group_size, bands, runs;
  int half_run, rows_in_group;
  unsigned jobs;

  Scoring(const Problem& problem, float* scores)
      : problem(problem),
        scores(scores),
        pieces_in_query(problem.pieces_in_query()),
        group_size(problem.entries.group_size),
        rows_in_group(problem.queries.group_bytes ? problem.query_count * problem.query_length
                                                  : 0) {
    const int64_t band_count = ceil_div(problem.pieces(), kJobPieces);
    const int64_t all_bands = problem.entries.size() * band_count, clusters = gemm::clusters();
    // Short runs fill the last wave, but each fetches its queries anew and ends inside a tile.
    int64_t least_cost = INT64_MAX;
    for (int most_runs = 1; most_runs <= clusters; ++most_runs) {
      const int64_t half = ceil_div(problem.document_count, kCluster * most_runs),
                    run_count = ceil_div(problem.document_count, kCluster * half),
                    cost = ceil_div(all_bands * run_count, clusters) *
                           (ceil_div(half * problem.document_length, kTokens) + 1);
      if (cost >= least_cost) continue;
      least_cost = cost, half_run = half, runs = Divisor(run_count), jobs = all_bands * run_count;
    }
    bands = Divisor(band_count);
  }

  struct Job : row_maxima::Job {
    int entry, first_piece, first_row, first_document, end_document;
  };

  __device__ Job job(unsigned index) const {
    const int count = problem.document_count, length = problem.document_length;
    const int entry = index / bands / runs, first_piece = index % bands * kJobPieces;
    const int start = index / bands % runs * kCluster * half_run;
    const int first = min(start + gemm::rank_in_cluster() * half_run, count);
    const int pieces = problem.query_count * pieces_in_query.value();
    return {{.rows = min(pieces - first_piece, kJobPieces) * kPiece,
             .first_token = (entry * count + first) * length,
             .tiles = ceil_div(min(half_run, count - start) * length, kTokens)},
            entry,
            first_piece,
            int(entry / group_size) * rows_in_group,
            first,
            min(first + half_run, count)};
  }

  // A query's last piece reads on into the next query.
  __device__ int first_row(const Job& job, int box) const {
    const unsigned piece = job.first_piece + box;
    return job.first_row + piece / pieces_in_query * int(problem.query_length) +
           piece % pieces_in_query * kPiece;
  }

  class Epilogue {
   public:
    __device__ Epilogue(const Scoring& work, const Job& job, int warp, int lane)
        : work_(work),
          piece_(work.problem, job.entry, (job.first_piece + warp) / work.pieces_in_query,
                 (job.first_piece + warp) % work.pieces_in_query, lane),
          lane_(lane),
          end_token_(job.first_token +
                     (job.end_document - job.first_document) * int(work.problem.document_length)),
          end_document_(job.end_document),
          document_(job.first_document) {}

    __device__ __forceinline__ void begin(int first_token) {
      const int* mask = work_.problem.document_mask;
#pragma unroll
      for (int word = 0; word < Mask<kTokens>::kWords; ++word) {
        const int token = first_token + word * kWarpSize + lane_;
        is_real_[word] = mask && token < end_token_ ? mask[token] : 1;
      }
    }

    __device__ __forceinline__ void finish(const Sums<kTokens>& sums) {
      const int length = work_.problem.document_length;
      for (; document_ < end_document_ && place_ > -kTokens; ++document_, place_ -= length) {
        const Mask<kTokens> mask([&](int word) {
          return is_real_[word] && unsigned(place_ + word * kWarpSize + lane_) < length;
        });
        maxima_.take(sums, mask, place_, lane_);
        if (place_ + kTokens < length) break;
        piece_.write(work_.scores, document_, maxima_);
        maxima_ = {};
      }
      place_ += kTokens;
    }

   private:
    const Scoring& work_;
    const Piece piece_;
    const int lane_, end_token_, end_document_;
    // The first document that is not finished, and where in it the tile begins, or how far before.
    int document_, place_ = 0;
    int is_real_[Mask<kTokens>::kWords];
    Maxima<kFindsWinners> maxima_;
  };
};

template <bool kFindsWinners, int kTokens>
void score(const Problem& problem, float* scores, cudaStream_t stream) {
  row_maxima::launch_gemm({problem.queries.first, query_tokens(problem)},
                          {problem.documents, problem.documents_in_all() * problem.document_length},
                          problem.width, Scoring<kFindsWinners, kTokens>(problem, scores), stream);
}

}  // namespace

bool suits_hopper(const Problem& problem) {
  // The last of these bounds the number of jobs.
  const int64_t longest = std::max(
      {query_tokens(problem), problem.width, problem.documents_in_all() * problem.document_length,
       problem.documents_in_all() * ceil_div(problem.pieces(), kJobPieces)});
  return problem.documents.dtype != Dtype::kFloat32 && problem.width % 8 == 0 &&
         longest <= INT_MAX / 4;
}

void score_pieces_on_hopper(const Problem& problem, float* scores, cudaStream_t stream) {
  if (problem.winners) return score<true, 128>(problem, scores, stream);
  if (row_maxima::knob("K_TOKENS", 128) == 192) return score<false, 192>(problem, scores, stream);
  score<false, 128>(problem, scores, stream);
}

}  // namespace jaxops::max_sim
