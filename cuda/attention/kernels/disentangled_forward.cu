#include "attention/ampere.cuh"
#include "attention/bias/disentangled.cuh"
#include "attention/forward.cuh"

namespace jaxops::attention {

template void forward<Ampere, DisentangledBias>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
