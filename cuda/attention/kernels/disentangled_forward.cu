#include "attention/ampere.cuh"
#include "attention/forward.cuh"

namespace jaxops::attention {

template void forward<Ampere>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
