#include "attention/bias/none.cuh"
#include "attention/forward.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void forward<Hopper, NoBias>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
