#include "layer_stack/attention.cuh"
#include "layer_stack/gemm.cuh"
#include "layer_stack/residual.cuh"
#include "layer_stack/tokens.cuh"

namespace jaxops::layer_stack {

Chain chain_of(const Problem& problem) {
  const Layer& first = problem.layers.front();
  const Tiles qkv = choose_tiles(first.qkv), output = choose_tiles(first.output);
  const Tiles up = choose_tiles(first.up), down = choose_tiles(first.down);
  Chain chain;
  with_half_type(problem.dtype, [&]<class T>() {
    add_tokens<T>(chain, problem.tokens, problem.after_tokens);
    for (const Layer& layer : problem.layers) {
      add_gemm<T>(chain, layer.qkv, qkv);
      add_attention<T>(chain, layer.attention);
      add_gemm<T>(chain, layer.output, output);
      add_residual<T>(chain, layer.after_attention, output.splits(layer.output));
      add_gemm<T>(chain, layer.up, up);
      add_gemm<T>(chain, layer.down, down);
      add_residual<T>(chain, layer.after_feed_forward, down.splits(layer.down));
    }
  });
  return chain;
}

}  // namespace jaxops::layer_stack
