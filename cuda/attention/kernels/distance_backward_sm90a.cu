#include "attention/backward.cuh"
#include "attention/bias/distance.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void backward<Hopper, DistanceBias>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
