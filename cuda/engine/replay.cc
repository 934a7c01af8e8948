#include "engine/replay.h"

#include <map>
#include <mutex>

#include "common/modules.h"
#include "engine/on_device.h"

namespace jaxops {
namespace {

struct Lane {
  cudaStream_t stream;
  cudaEvent_t event;
};

Lane lane_of_current_gpu() {
  static std::mutex mutex;
  static std::map<int, Lane> lanes;
  int device;
  check(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  if (!lanes.contains(device)) {
    Lane lane;
    check(cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&lane.event, cudaEventDisableTiming));
    lanes[device] = lane;
  }
  return lanes[device];
}

}  // namespace

Replay::Replay(int device, const std::function<Chain()>& make_chain) : device_(device) {
  const OnDevice scope(device);
  load_kernels();
  stream_ = lane_of_current_gpu().stream;
  graph_ = make_chain().instantiate();
}

Replay::~Replay() {
  try {
    const OnDevice scope(device_);
    check(cudaStreamSynchronize(stream_));
    check(cudaGraphExecDestroy(graph_));
  } catch (const std::runtime_error&) {
    // The GPU is lost or the process is ending, so nothing needs freeing.
  }
}

void Replay::launch() const {
  const OnDevice scope(device_);
  check(cudaGraphLaunch(graph_, stream_));
}

void await_replays(cudaStream_t stream) {
  // Another thread may record the event in between, which only makes the wait cover more.
  const Lane lane = lane_of_current_gpu();
  check(cudaEventRecord(lane.event, lane.stream));
  check(cudaStreamWaitEvent(stream, lane.event));
}

}  // namespace jaxops
