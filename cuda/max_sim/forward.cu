// For any card, float type and width. A warp scores a piece of a query with a document, and waits
// for no other. A block's warps share the document through L1.
#include "attention/ampere.cuh"
#include "max_sim/channels.cuh"
#include "max_sim/piece.cuh"

namespace jaxops::max_sim {
namespace {

using row_maxima::row_of;

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kTokens = 64;

// Up to kTokens vectors, end to end. The last stands in for any that would follow it.
template <class Channels, class T = typename Channels::T>
class Tokens {
 public:
  __device__ Tokens(const T* first, int64_t count, int width)
      : first_(opaque(first)), last_(min(count, int64_t{kTokens}) - 1), width_(width) {}

  // 16 bytes of each of the tokens `token(0)` to `token(kCount - 1)`.
  template <int kCount, class Token>
  __device__ __forceinline__ auto read(int channel, Token token) const {
    constexpr int kStep = 16 / sizeof(T);
    Vector<Raw<T, kStep>, kCount> parts;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T* vector = opaque(first_ + int64_t{min(token(i), last_)} * width_);
      parts[i] = Channels::template read<kStep>(vector, channel, width_);
    }
    return parts;
  }

 private:
  const T* first_;
  int last_, width_;
};

// A sum is the same in any order of the channels, so in 16 bits a lane's share of two matmuls can
// be eight that are adjacent.
template <class Channels, class T>
__device__ __forceinline__ void multiply(Sums<kTokens>& sums, Tokens<Channels, T> query,
                                         Tokens<Channels, T> document, int width, int lane) {
  for (int first = 0; first < width; first += 32) {
    const int channel = first + lane % 4 * 8;
    const auto rows = query.template read<4>(channel, [&](int slot) { return row_of(slot, lane); });
    const auto tokens =
        document.template read<kTokens / 8>(channel, [&](int i) { return 8 * i + lane / 4; });
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int half = step % 2, k = step / 2 * 2;
      const Fragment &upper = rows[half].bits, &lower = rows[half + 2].bits;
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) {
        attention::Ampere::step<T>(sums[half] + 4 * i,
                                   {upper[k], lower[k], upper[k + 1], lower[k + 1]},
                                   tokens[i].bits[k], tokens[i].bits[k + 1]);
      }
    }
  }
}

// 32 channels of kCount tokens in shared memory, in fours that are swizzled across the banks.
template <int kCount>
struct Staged {
  Floats<4> fours[kCount][8];

  __device__ Floats<4>& at(int token, int four) { return fours[token][four ^ token % 8]; }

  template <class Channels>
  __device__ __forceinline__ void fill(Tokens<Channels> from, int first_channel, int lane) {
    const auto token = [&](int i) { return 4 * i + lane / 8; };
    const auto parts = from.template read<kCount / 4>(first_channel + lane % 8 * 4, token);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) at(token(i), lane % 8) = parts[i].bits;
  }
};

// The tensor cores would round float32. Without them a lane needs every channel of its tokens, and
// such reads are quick only from shared memory.
template <class Channels>
__device__ __forceinline__ void multiply(Sums<kTokens>& sums, Tokens<Channels, float> query,
                                         Tokens<Channels, float> document, int width, int lane) {
  __shared__ Staged<kPiece> rows_of_warps[kWarps];
  __shared__ Staged<kTokens> tokens_of_warps[kWarps];
  auto& rows = rows_of_warps[threadIdx.x / kWarpSize];
  auto& tokens = tokens_of_warps[threadIdx.x / kWarpSize];
  for (int first = 0; first < width; first += 32) {
    __syncwarp();
    rows.fill(query, first, lane);
    tokens.fill(document, first, lane);
    __syncwarp();
#pragma unroll 2
    for (int four = 0; four < 8; ++four) {
      Floats<4> own[4];
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) own[slot] = rows.at(row_of(slot, lane), four);
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const Floats<4> token = tokens.at(row_maxima::column_of(i, lane), four);
#pragma unroll
        for (int step = 0; step < 16; ++step) {
          const int slot = step % 4, k = step / 4;
          row_maxima::element(sums, slot, i) += own[slot][k] * token[k];
        }
      }
    }
  }
}

template <class Channels, class T = typename Channels::T>
__global__ __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 3) void score(
    const __grid_constant__ Problem problem, float* scores) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t item = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int64_t document = item / problem.pieces(), piece = item % problem.pieces();
  if (document >= problem.documents_in_all()) return;
  const int64_t entry = document / problem.document_count, width = problem.width;
  const int64_t query = piece / problem.pieces_in_query(), length = problem.document_length;
  const int part = piece % problem.pieces_in_query();
  const T* queries = problem.queries.of(problem.entries.group_of(entry)).as<T>();
  const Tokens<Channels> rows(queries + (query * problem.query_length + part * kPiece) * width,
                              problem.query_length - part * kPiece, width);
  Maxima<true> maxima;
  for (int64_t place = 0; place < length; place += kTokens) {
    const int64_t first = document * length + place;
    const Mask<kTokens> mask([&](int word) {
      const int token = word * kWarpSize + lane;
      return token < length - place &&
             (!problem.document_mask || problem.document_mask[first + token]);
    });
    if (!mask.any()) continue;
    Sums<kTokens> sums = {};
    const Tokens<Channels> columns(problem.documents.as<T>() + first * width, length - place,
                                   width);
    multiply(sums, rows, columns, width, lane);
    maxima.take(sums, mask, place, lane);
  }
  Piece(problem, entry, query, part, lane).write(scores, document % problem.document_count, maxima);
}

__global__ void add(const float* scores, int64_t pairs, int pieces, float* out) {
  const int64_t pair = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pair >= pairs) return;
  float sum = 0;
  for (int piece = 0; piece < pieces; ++piece) sum += scores[pair * pieces + piece];
  out[pair] = sum;
}

}  // namespace

void score_pieces(const Problem& problem, float* scores, cudaStream_t stream) {
  const Grid grid{ceil_div(problem.documents_in_all() * problem.pieces(), kWarps), kThreads};
  with_channels(problem,
                [&]<class Channels>() { launch(score<Channels>, grid, stream, problem, scores); });
}

void add_pieces(const Problem& problem, const float* scores, float* out, cudaStream_t stream) {
  launch(add, {ceil_div(problem.pairs(), kThreads), kThreads}, stream, scores, problem.pairs(),
         int(problem.pieces_in_query()), out);
}

}  // namespace jaxops::max_sim
