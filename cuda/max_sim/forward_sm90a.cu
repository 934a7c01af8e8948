// A job's rows are pieces of queries, and a run is documents that lie end to end.
#include "common/divisor.cuh"
#include "max_sim/piece.cuh"
#include "row_maxima/mainloop.cuh"

namespace jaxops::max_sim {
namespace {

// Each group's own queries, or the one set that all share.
int64_t query_tokens(const Problem& problem) {
  const int64_t sets = problem.queries.group_bytes ? problem.entries.groups : 1;
  return sets * problem.query_count * problem.query_length;
}

// A job is one of an entry's `bands` of pieces, with one of its `shares` of documents. Jobs that
// are under way together differ in their band first, so that most documents are read from L2.
template <bool kFindsWinners, int kRuns_>
struct Scoring {
  static constexpr int kRuns = kRuns_, kTokens = 128, kBoxRows = kPiece;
  static constexpr int kJobPieces = row_maxima::job_rows(kRuns) / kPiece;
  static constexpr int kJobRuns = gemm::kCluster * kRuns;

  Problem problem;
  float* scores;
  Divisor pieces_in_query, group_size, bands, shares;
  int documents_in_run, rows_in_group;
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
    // Small shares fill the last wave, but each fetches its queries anew and ends inside a tile.
    int64_t least_cost = INT64_MAX;
    for (int most_shares = 1; most_shares <= clusters; ++most_shares) {
      const int64_t run = ceil_div(problem.document_count, kJobRuns * most_shares);
      const int64_t share_count = ceil_div(problem.document_count, kJobRuns * run);
      const int64_t tiles = ceil_div(run * problem.document_length, kTokens);
      const int64_t cost = ceil_div(all_bands * share_count, clusters) * (tiles + 1);
      if (cost >= least_cost) continue;
      least_cost = cost, documents_in_run = run;
      shares = Divisor(share_count), jobs = all_bands * share_count;
    }
    bands = Divisor(band_count);
  }

  struct Job : row_maxima::Job {
    int entry, first_piece, first_row, first_document, end_document;
  };

  __device__ Job job(unsigned index, int run) const {
    const int count = problem.document_count, length = problem.document_length;
    const int entry = index / bands / shares, first_piece = index % bands * kJobPieces;
    const int start = index / bands % shares * kJobRuns * documents_in_run;
    const int first = min(start + run * documents_in_run, count);
    const int pieces = problem.query_count * pieces_in_query.value();
    return {{.rows = min(pieces - first_piece, kJobPieces) * kPiece,
             .first_token = (entry * count + first) * length,
             .tiles = ceil_div(min(documents_in_run, count - start) * length, kTokens)},
            entry,
            first_piece,
            int(entry / group_size) * rows_in_group,
            first,
            min(first + documents_in_run, count)};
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

template <bool kFindsWinners>
void score(const Problem& problem, float* scores, cudaStream_t stream) {
  const auto run = [&](const auto& work) {
    const int64_t tokens = problem.documents_in_all() * problem.document_length;
    row_maxima::launch_gemm({problem.queries.first, query_tokens(problem)},
                            {problem.documents, tokens}, problem.width, work, stream);
  };
  // So few pieces would leave a warpgroup idle, and one alone cannot keep up with memory.
  using ForFew = Scoring<kFindsWinners, 2>;
  if (problem.pieces() <= ForFew::kJobPieces) return run(ForFew(problem, scores));
  run(Scoring<kFindsWinners, 1>(problem, scores));
}

}  // namespace

bool suits_hopper(const Problem& problem) {
  const int64_t documents = problem.documents_in_all();
  const int64_t most_jobs = documents * ceil_div(problem.pieces(), Scoring<false, 1>::kJobPieces);
  const int64_t largest = std::max(
      {query_tokens(problem), documents * problem.document_length, problem.width, most_jobs});
  return problem.documents.dtype != Dtype::kFloat32 && problem.width % 8 == 0 &&
         largest <= INT_MAX / 4;
}

void score_pieces_on_hopper(const Problem& problem, float* scores, cudaStream_t stream) {
  (problem.winners ? score<true> : score<false>)(problem, scores, stream);
}

}  // namespace jaxops::max_sim
