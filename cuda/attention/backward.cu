#include "flash_disentangled_attention/ampere.cuh"
#include "flash_disentangled_attention/backward.cuh"

namespace jaxops::flash {

template void backward<Ampere>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::flash
