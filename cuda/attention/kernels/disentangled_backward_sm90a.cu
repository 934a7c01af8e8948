#include "attention/backward.cuh"
#include "attention/hopper.cuh"

namespace jaxops::attention {

template void backward<Hopper>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
