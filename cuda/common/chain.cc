#include "common/chain.h"

namespace jaxops {

void Chain::launch(cudaStream_t stream) const {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  for (const Link& link : links_) {
    const unsigned attributes = &link != &links_.front();
    const cudaLaunchConfig_t config{link.blocks, link.threads, link.shared_bytes,
                                    stream,      &overlap,     attributes};
    check(cudaLaunchKernelExC(&config, link.kernel, link.arguments.data()));
  }
}

cudaGraphExec_t Chain::instantiate() const {
  cudaGraph_t graph;
  check(cudaGraphCreate(&graph, 0));
  const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
  const cudaGraphEdgeData overlap{.from_port = cudaGraphKernelNodePortProgrammatic,
                                  .type = cudaGraphDependencyTypeProgrammatic};
  cudaGraphNode_t previous = nullptr, node;
  for (const Link& link : links_) {
    const cudaKernelNodeParams parameters{link.kernel, link.blocks, link.threads, link.shared_bytes,
                                          link.arguments.data()};
    check(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters));
    if (previous) check(cudaGraphAddDependencies(graph, &previous, &node, &overlap, 1));
    previous = node;
  }
  cudaGraphExec_t instance;
  check(cudaGraphInstantiate(&instance, graph));
  return instance;
}

}  // namespace jaxops
