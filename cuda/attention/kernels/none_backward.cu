#include "attention/ampere.cuh"
#include "attention/backward.cuh"
#include "attention/bias/none.cuh"

namespace jaxops::attention {

template void backward<Ampere, NoBias>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
