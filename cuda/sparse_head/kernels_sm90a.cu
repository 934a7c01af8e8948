// A job's rows are 256 words, and each block has one tile of tokens.
//
// A text may lie in many tiles. But no weight is negative, and such floats are ordered as their
// bits are, with NaN on top. So `out` starts as zeros, and a tile's few weights above zero go in by
// an atomic maximum of integers, whose result does not depend on the order.
#include "common/divisor.cuh"
#include "row_maxima/mainloop.cuh"
#include "sparse_head/kernels.h"

namespace jaxops::sparse_head {
namespace {

using namespace row_maxima;

// All the words pass over a band of this many bytes of tokens, which stays in L2 meanwhile.
constexpr int64_t kBandBytes = 8 << 20;

struct Pooling {
  static constexpr int kRuns = 1, kTokens = 192, kJobRows = job_rows(kRuns);
  static constexpr int kBoxRows = kJobRows / kCluster;

  Problem problem;
  // A job has a pair of tiles. Only the last band may have fewer pairs.
  Divisor length, pairs_in_band, pairs_in_last_band, jobs_in_band;
  int tokens;
  unsigned last_band, jobs;

  explicit Pooling(const Problem& problem)
      : problem(problem), length(problem.length), tokens(problem.rows * problem.length) {
    const int64_t pairs = ceil_div(tokens, kCluster * kTokens),
                  blocks = ceil_div(problem.words, kJobRows),
                  bytes = bytes_of(tokens * problem.width, problem.vectors.dtype),
                  band = ceil_div(pairs, ceil_div(bytes, kBandBytes));
    require(pairs * blocks <= INT_MAX, "there are too many tokens and words for one launch");
    last_band = (pairs - 1) / band, jobs = pairs * blocks;
    pairs_in_band = Divisor(band), pairs_in_last_band = Divisor(pairs - last_band * band);
    jobs_in_band = Divisor(band * blocks);
  }

  struct Job : row_maxima::Job {
    int first_word;
  };

  __device__ Job job(unsigned index, int run) const {
    const unsigned band = index / jobs_in_band, within = index % jobs_in_band;
    const Divisor pairs = band == last_band ? pairs_in_last_band : pairs_in_band;
    const int pair = band * pairs_in_band.value() + within % pairs;
    const int first_word = within / pairs * kJobRows;
    return {{.rows = min(int(problem.words) - first_word, kJobRows),
             .first_token = (pair * kCluster + run) * kTokens,
             .tiles = 1},
            first_word};
  }

  __device__ int first_row(const Job& job, int box) const {
    return job.first_word + box * kBoxRows;
  }

  class Epilogue {
   public:
    __device__ Epilogue(const Pooling& work, const Job& job, int warp, int lane)
        : work_(work), lane_(lane), word_(job.first_word + warp * kRows + own_row(lane)) {
      if (work.problem.bias && word_ < work.problem.words)
        bias_ = fetch<1>(work.problem.bias, word_);
    }

    __device__ __forceinline__ void begin(int first_token) {
      first_token_ = first_token + lane_;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int token = first_token_ + i * kWarpSize;
        texts_[i] = token < work_.tokens ? work_.problem.text_indices[token] : kNone;
      }
    }

    __device__ __forceinline__ void finish(const Sums<kTokens>& sums) {
      const Problem& problem = work_.problem;
      const unsigned count = problem.texts_in_row;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const unsigned row = (first_token_ + i * kWarpSize) / work_.length;
        texts_[i] = texts_[i] < count ? row * count + texts_[i] : kNone;
      }
      const float bias = bias_.floats()[0];
      for (unsigned text = first_text_from(0); text != kNone; text = first_text_from(text + 1)) {
        Maxima</*kFindsPlaces=*/false> maxima;
        maxima.take(sums, Mask<kTokens>([&](int i) { return texts_[i] == text; }), 0, lane_);
        const float logit = maxima.of_own_row(lane_).value + bias;
        if (!(logit <= 0) && word_ < problem.words) {
          auto* weight = reinterpret_cast<unsigned*>(problem.out + text * problem.words + word_);
          atomicMax(weight, __float_as_uint(log1pf(logit)));
        }
      }
    }

   private:
    static constexpr unsigned kNone = UINT_MAX;
    static constexpr int kOwn = Mask<kTokens>::kWords;

    // The lowest of the tile's texts that is at least `least`.
    __device__ __forceinline__ unsigned first_text_from(unsigned least) const {
      unsigned first = kNone;
#pragma unroll
      for (unsigned text : texts_) first = text >= least ? min(first, text) : first;
      return __reduce_min_sync(kWholeWarp, first);
    }

    const Pooling& work_;
    const int lane_, word_;
    AnyRaw<1> bias_{.dtype = Dtype::kFloat32};
    // The lane's first token, and the text of that and of every 32nd after it.
    int first_token_;
    unsigned texts_[kOwn];
  };
};

}  // namespace

void forward(const Problem& problem, cudaStream_t stream) {
  const int64_t tokens = problem.rows * problem.length, texts = problem.rows * problem.texts_in_row;
  require(std::max({tokens, texts, problem.words}) <= INT_MAX / 2,
          "there cannot be more than 2^30 tokens, texts or words");
  check(cudaMemsetAsync(problem.out, 0, bytes_of(texts * problem.words, Dtype::kFloat32), stream));
  launch_gemm({problem.table, problem.words}, {problem.vectors, tokens}, problem.width,
              Pooling(problem), stream);
}

}  // namespace jaxops::sparse_head
