#include "attention/backward.cuh"
#include "attention/bias/disentangled.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void backward<Hopper, DisentangledBias>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
