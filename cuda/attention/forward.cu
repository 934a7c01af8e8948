#include "flash_disentangled_attention/ampere.cuh"
#include "flash_disentangled_attention/forward.cuh"

namespace jaxops::flash {

template void forward<Ampere>(const Problem&, cudaStream_t);

}  // namespace jaxops::flash
