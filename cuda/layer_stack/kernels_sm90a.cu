#include "layer_stack/attention.cuh"
#include "layer_stack/gemm.cuh"
#include "layer_stack/residual.cuh"

namespace jaxops::layer_stack {

void forward(const Problem& problem, cudaStream_t stream) {
  const Layer& first = problem.layers.front();
  const Tiles qkv = choose_tiles(first.qkv), output = choose_tiles(first.output);
  const Tiles up = choose_tiles(first.up), down = choose_tiles(first.down);
  with_half_type(problem.dtype, [&]<class T>() {
    Chain chain(stream);
    add_residual<T>(chain, problem.start, 0);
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
}

}  // namespace jaxops::layer_stack
