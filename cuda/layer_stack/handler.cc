#include "layer_stack/handler.h"

#include <climits>
#include <string>

#include "ffi/layer_norm.h"
#include "ffi/staging.h"
#include "layer_stack/kernels.h"

namespace jaxops::layer_stack {
namespace {

int read_int(const Call& call, std::string_view name, int64_t least, int64_t most) {
  const int64_t value = call.attribute<int64_t>(name);
  require(least <= value && value <= most, name, " must be from ", least, " to ", most);
  return value;
}

// An optional float32 array, by rows. Those of an absent one are null.
class Rows {
 public:
  Rows(const Call& call, std::string_view name, int rows, int width)
      : data_(call.optional(name, int64_t{rows} * width, Dtype::kFloat32).as<float>()),
        width_(width) {}

  const float* at(int row, int column = 0) const {
    return data_ ? data_ + row * width_ + column : nullptr;
  }

 private:
  const float* data_;
  int width_;
};

// A kernel for each layer, as `NAME[LAYER]`. With a width of 0 there are none.
class Kernels {
 public:
  Kernels(const Call& call, const std::string& name, int layers, int depth, int width, Dtype dtype)
      : depth_(depth), width_(width), data_(layers) {
    for (int layer = 0; width && layer < layers; ++layer) {
      const Buffer& own = call[name + '[' + std::to_string(layer) + ']'];
      data_[layer] = own.exactly(depth * width, dtype).as<uint16_t>();
    }
  }

  template <class... Others>
  Matrices at(int layer, const Others&... beside) const {
    return {{data_[layer], beside.data_[layer]...}, {width_, beside.width_...}, depth_};
  }

 private:
  int depth_, width_;
  std::vector<const uint16_t*> data_;
};

Tokens read_tokens(const Call& call, int rows, int length, int width, Dtype dtype) {
  const int64_t texts = call["ends"].dim(-1);
  require(texts <= length, "ends must have at most one entry for each token");
  const auto integers = [&](std::string_view name, int each) {
    return call.optional(name, rows * each, Dtype::kInt32).as<int32_t>();
  };
  const auto table = [&](std::string_view name) -> Table {
    if (!call.has(name)) return {};
    const int64_t entries = call[name].dim(-2);
    return {call[name].exactly(entries * width, dtype).as<uint16_t>(), entries};
  };
  const float word_scale = call.attribute<float>("word_scale");
  require(std::isfinite(word_scale) && word_scale > 0, "word_scale must be finite and above 0");
  const int count = rows * length;
  auto* const placed = call["placed_tokens"].array(5 * count, Dtype::kInt32).as<int32_t>();
  return {.length = length,
          .texts = int(texts),
          .ids = integers("ids", length),
          .type_ids = integers("type_ids", length),
          .ends = integers("ends", texts),
          .key_counts = integers("key_counts", texts),
          .words = table("word_table"),
          .types = table("type_table"),
          .positions = table("position_table"),
          .word_scale = word_scale,
          .first_position = read_int(call, "first_position", 0, INT_MAX),
          .placed = {placed, placed + count, placed + 2 * count, placed + 3 * count,
                     placed + 4 * count}};
}

const float* read_rotation(const Call& call, std::string_view name, int length, int dim) {
  const int64_t positions = call.has(name) ? call[name].dim(-2) : length;
  require(length <= positions && positions <= INT_MAX, name, " needs a row for each column of ids");
  return Rows(call, name, positions, dim).at(0);
}

Attention read_attention(const Call& call, int rows, const Tokens& given, Dtype dtype) {
  const int length = given.length;
  const int dim = read_int(call, "D", 32, 256), heads = read_int(call, "H", 1, kMostDepth / dim);
  const int key_heads = read_int(call, "Hk", 1, heads), tokens = rows * length;
  require((dim & (dim - 1)) == 0, "D must be a power of 2");
  require(heads % key_heads == 0, "Hk must divide H");
  const float scale = call.attribute<float>("scale");
  require(std::isfinite(scale) && scale > 0, "scale must be finite and above 0, but is ", scale);
  const int64_t columns = call.has("distance_bias") ? call["distance_bias"].dim(-1) : 1;
  require(columns % 2 == 1 && heads * columns <= INT_MAX, "distance_bias must have 2R + 1 columns");
  return {.rows = rows,
          .length = length,
          .heads = heads,
          .key_heads = key_heads,
          .head_dim = dim,
          .qkv = call["qkv"].array(tokens * (heads + 2 * key_heads) * dim, dtype).as<uint16_t>(),
          .out = call["context"].array(tokens * heads * dim, dtype).as<uint16_t>(),
          .positions = given.placed.positions,
          .segments = given.placed.segments,
          .key_segments = given.placed.key_segments,
          .left = length,
          .right = call.attribute<bool>("is_causal") ? 0 : length,
          .scale = scale,
          .distance_bias = Rows(call, "distance_bias", heads, columns).at(0),
          .reach = int(columns / 2),
          .rotation = read_rotation(call, "rotation", length, dim),
          .eps = read_eps(call)};
}

Problem read_problem(const Call& call) {
  const Buffer& ids = call["ids"].with_own_dims(1);
  const Batch batch = call.batch(ids);
  require(batch.groups == 1, "the kernels take one set of weights, but got ", batch.groups);
  require(ids.size() <= kMostTokens, "ids has more than ", kMostTokens, " tokens");
  const auto read_width = [&](std::string_view name, int most) {
    const int64_t width = call[name].dim(-1);
    require(width % kWidthStep == 0 && width <= most, name, " has a width that no kernel takes");
    return int(width);
  };
  const int width = read_width("word_table", kMostWidth);
  const int inner_width = read_width("inner", kMostDepth);
  const int rows = ids.size(), length = ids.dim(-1);
  const int64_t layers = call["gammas"].dim(-2) / 2;
  require(0 < layers && layers <= kMostLayers, "gammas must be for 1 to ", kMostLayers, " layers");
  const Dtype dtype = call["out"].floats(rows * width).dtype;
  require(dtype != Dtype::kFloat32, "out must have a dtype of 16 bits");

  const Tokens tokens = read_tokens(call, batch.size(), length, width, dtype);
  const Attention global = read_attention(call, batch.size(), tokens, dtype);
  Attention local = global;
  const int window = read_int(call, "window", 0, INT_MAX);
  local.left = window, local.right = std::min(window, global.right);
  if (call.has("local_rotation"))
    local.rotation = read_rotation(call, "local_rotation", length, global.head_dim);
  const uint64_t local_layers = call.attribute<int64_t>("local_layers");

  const bool is_gated = call.attribute<bool>("is_gated");
  const int context_width = global.heads * global.head_dim;
  const int qkv_width = context_width + 2 * global.key_heads * global.head_dim;
  const int up_width = (1 + is_gated) * inner_width;
  const int key_width = call.has("key[0]") ? global.key_heads * global.head_dim : 0;
  const int second_width = is_gated && call.has("second[0]") ? inner_width : 0;
  const Kernels query(call, "query", layers, width, qkv_width - 2 * key_width, dtype),
      key(call, "key", layers, width, key_width, dtype),
      value(call, "value", layers, width, key_width, dtype),
      output(call, "output", layers, context_width, width, dtype),
      first(call, "first", layers, width, up_width - second_width, dtype),
      second(call, "second", layers, width, second_width, dtype),
      down(call, "down", layers, inner_width, width, dtype);
  const Rows biases(call, "biases", layers, qkv_width + up_width + 2 * width),
      gammas(call, "gammas", 2 * layers + 1, width), betas(call, "betas", 2 * layers + 1, width),
      output_gammas(call, "output_gammas", 2 * layers, width),
      head_gammas(call, "head_gammas", 2 * layers, global.head_dim);

  auto* const normed = call["out"].exactly(rows * width, dtype).as<uint16_t>();
  auto* const inner = call["inner"].array(rows * inner_width, dtype).as<uint16_t>();
  auto* const partial_sums =
      call["partial_sums"].array(kMostSplits * rows * width, Dtype::kFloat32).as<float>();
  const auto activation = Activation(read_int(call, "activation", 0, int(Activation::kCount) - 1));
  const Residual residual{.rows = rows,
                          .width = width,
                          .partial_sums = partial_sums,
                          .eps = global.eps,
                          .is_post_norm = call.attribute<bool>("is_post_norm"),
                          .stream = call["stream"].array(rows * width, Dtype::kFloat32).as<float>(),
                          .out = normed};
  const auto ending = [&](int sublayer, const float* bias) {
    Residual own = residual;
    own.bias = bias, own.output_gamma = output_gammas.at(sublayer);
    own.gamma = gammas.at(sublayer + 1), own.beta = betas.at(sublayer + 1);
    return own;
  };

  Problem problem{dtype, tokens, residual};
  problem.after_tokens.gamma = gammas.at(0), problem.after_tokens.beta = betas.at(0);
  problem.after_tokens.is_post_norm = call.attribute<bool>("norms_embeddings");
  problem.layers.reserve(layers);
  for (int i = 0; i < layers; ++i) {
    Layer& layer = problem.layers.emplace_back(Layer{
        .qkv = {.rows = rows,
                .x = normed,
                .weights = query.at(i, key, value),
                .bias = biases.at(i),
                .out = global.qkv},
        .attention = local_layers >> i & 1 ? local : global,
        .output =
            {.rows = rows, .x = global.out, .weights = output.at(i), .partial_sums = partial_sums},
        .after_attention = ending(2 * i, biases.at(i, qkv_width)),
        .up = {.rows = rows,
               .x = normed,
               .weights = first.at(i, second),
               .bias = biases.at(i, qkv_width + width),
               .activation = activation,
               .is_gated = is_gated,
               .out = inner},
        .down = {.rows = rows, .x = inner, .weights = down.at(i), .partial_sums = partial_sums},
        .after_feed_forward = ending(2 * i + 1, biases.at(i, qkv_width + width + up_width))});
    layer.attention.head_gammas = head_gammas.at(2 * i);
  }
  return problem;
}

void handle_forward(const Call& call) { read_chain(call).launch(call.stream()); }

const Registered<aligned<handle_forward>> kForward("layer_stack_forward");

}  // namespace

Chain read_chain(const Call& call) {
  const Problem problem = read_problem(call);
  if constexpr (JAXOPS_SM90A) return chain_of(problem);
  refuse("this build has no kernels for Hopper");
}

}  // namespace jaxops::layer_stack
