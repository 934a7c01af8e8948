#include "attention/bias/distance.cuh"
#include "attention/forward.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void forward<Hopper, DistanceBias>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
