#include "attention/ampere.cuh"
#include "attention/backward.cuh"

namespace jaxops::attention {

template void backward<Ampere>(const Problem&, const Gradients&, cudaStream_t);

}  // namespace jaxops::attention
