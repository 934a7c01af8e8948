#include "attention/ampere.cuh"
#include "attention/backward.cuh"
#include "attention/bias/distance.cuh"

namespace jaxops::attention {

template void backward<Ampere, DistanceBias>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
