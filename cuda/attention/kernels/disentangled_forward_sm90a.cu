#include "attention/forward.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void forward<Hopper>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
