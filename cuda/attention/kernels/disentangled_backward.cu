#include "attention/ampere.cuh"
#include "attention/backward.cuh"
#include "attention/bias/disentangled.cuh"

namespace jaxops::attention {

template void backward<Ampere, DisentangledBias>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
