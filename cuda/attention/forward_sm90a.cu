#include "flash_disentangled_attention/forward.cuh"
#include "flash_disentangled_attention/hopper.cuh"

namespace jaxops::flash {

template void forward<Hopper>(const Problem&, cudaStream_t);

}  // namespace jaxops::flash
