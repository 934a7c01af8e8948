#include "attention/bias/disentangled.cuh"
#include "attention/forward.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void forward<Hopper, DisentangledBias>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
