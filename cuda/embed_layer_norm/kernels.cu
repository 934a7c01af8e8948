#include "common/rounded_layer_norm.cuh"
#include "embed_layer_norm/kernels.h"

namespace jaxops::embed_layer_norm {
namespace {

template <class T, int N>
struct Terms {
  Raw<T, N> word, type, position;

  __device__ Floats<N> floats() const { return word.floats() + type.floats() + position.floats(); }
};

// The row of one table that a token names.
template <class T>
struct Entry {
  const Lookup& lookup;
  const T* values;
  float* gradient;
  bool is_valid;

  __device__ Entry(const Lookup& lookup, int id, int64_t group, int64_t width)
      : lookup(lookup),
        values(opaque(lookup.table.of(group).as<T>() + id * width)),
        gradient(lookup.d_table.of(group).as<float>() + id * width),
        is_valid(!lookup.table || (id >= 0 && id < lookup.rows)) {}

  template <int N>
  __device__ Raw<T, N> fetch(int64_t column) const {
    return fetch_if<N>(bool(lookup.table), values + column);
  }

  template <int N>
  __device__ void add_gradient(int64_t column, const Floats<N>& dz) const {
    if (lookup.d_table) atomic_add(gradient + column, dz);
  }
};

template <class T>
struct Row {
  Entry<T> word, type, position;
  bool is_masked;
  int type_id;

  __device__ bool is_present() const {
    return !is_masked & word.is_valid & type.is_valid & position.is_valid;
  }
  __device__ float filler() const { return is_masked ? 0 : NAN; }

  template <int N>
  __device__ Terms<T, N> fetch(int64_t column) const {
    return {word.template fetch<N>(column), type.template fetch<N>(column),
            position.template fetch<N>(column)};
  }

  template <int N>
  __device__ void keep(int64_t, const Floats<N>&) const {}

  template <int N>
  __device__ Floats<N> send(int64_t column, const Floats<N>& dz, Floats<N>& aside) const {
    word.add_gradient(column, dz);
    position.add_gradient(column, dz);
    // Nearly all tokens have type 0 or 1, and their atomics would queue. So those are summed first.
    if (type_id == 0) return dz;
    if (type_id == 1) {
      aside = aside + dz;
    } else {
      type.add_gradient(column, dz);
    }
    return {};
  }
};

template <class T>
struct Source {
  using Element = T;
  static constexpr Norm kNorm = Norm::kLayer;
  static constexpr bool kIsContiguous = false;
  Embeddings from;
  int64_t width;

  bool is_aligned() const {
    return all_aligned(from.word.table, from.type.table, from.position.table, from.word.d_table,
                       from.type.d_table, from.position.d_table);
  }

  // A token's rows are not known until its ids have been read.
  __device__ void prefetch(int64_t, int64_t) const {}

  template <int N>
  __device__ void collect(int64_t group, int64_t column, const Floats<N>& of_second_type) const {
    if (total(generate<N>([&](int i) { return fabsf(of_second_type[i]); })) == 0) return;
    Entry<T>(from.type, 1, group, width).add_gradient(column, of_second_type);
  }

  __device__ Row<T> row(int64_t token, int64_t group) const {
    const auto given = [&](const int32_t* ids, int otherwise) {
      return ids ? ids[token] : otherwise;
    };
    const int word = given(from.word.ids, 0), type = given(from.type.ids, 0);
    const bool is_masked = given(from.mask, 1) == 0;
    int position = given(from.position.ids, 0);
    if (from.position.table && !from.position.ids) {
      position = (from.position_stride == 1 ? token : token / from.position_stride) % from.length;
    }
    return {{from.word, word, group, width},
            {from.type, type, group, width},
            {from.position, position, group, width},
            is_masked,
            type};
  }
};

}  // namespace

void forward(const Embeddings& embeddings, const LayerNorm& norm, Array out, cudaStream_t stream) {
  with_float_type(embeddings.word.table.first.dtype, [&]<class T>() {
    layer_norm::launch_forward(Source<T>{embeddings, norm.width}, norm, out, stream);
  });
}

void forward_and_round(const Embeddings& embeddings, const LayerNorm& norm, Array out,
                       RoundedRows rounded, cudaStream_t stream) {
  with_half_type(out.dtype, [&]<class T>() {
    layer_norm::launch_and_round(Source<T>{embeddings, norm.width}, norm, out, rounded, stream);
  });
}

void backward(const Embeddings& embeddings, const LayerNorm& norm,
              const LayerNormGradients& gradients, cudaStream_t stream) {
  // The row of type 0 is summed as a bias is.
  LayerNormGradients to = gradients;
  to.d_bias = embeddings.type.d_table;
  with_float_type(embeddings.word.table.first.dtype, [&]<class T>() {
    layer_norm::launch_backward(Source<T>{embeddings, norm.width}, norm, to, stream);
  });
}

}  // namespace jaxops::embed_layer_norm
