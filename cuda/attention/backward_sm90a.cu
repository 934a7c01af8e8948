#include "flash_disentangled_attention/backward.cuh"
#include "flash_disentangled_attention/hopper.cuh"

namespace jaxops::flash {

template void backward<Hopper>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::flash
