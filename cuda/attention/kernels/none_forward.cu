#include "attention/ampere.cuh"
#include "attention/bias/none.cuh"
#include "attention/forward.cuh"

namespace jaxops::attention {

template void forward<Ampere, NoBias>(const Problem&, cudaStream_t);

}  // namespace jaxops::attention
