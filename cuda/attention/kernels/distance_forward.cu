#include "attention/ampere.cuh"
#include "attention/bias/distance.cuh"
#include "attention/forward.cuh"

namespace jaxops::attention {

template void forward<Ampere, DistanceBias>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
