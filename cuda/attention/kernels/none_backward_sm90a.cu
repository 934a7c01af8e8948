#include "attention/backward.cuh"
#include "attention/bias/none.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void backward<Hopper, NoBias>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
