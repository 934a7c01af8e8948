// Hopper's copy engine, for 16-bit arrays. One thread starts a copy of a whole box.
//
// In shared memory a box is swizzled. With rows of 128 bytes, the 16-byte piece p of row r lies at
// p ^ (r % 8). Loads read zeros outside the array, and stores write nothing there.
#pragma once

#include "common/barrier.cuh"
#include "common/driver.h"

namespace jaxops::tma {

// Describes a part of a dense array of the shape `within`, and the box that a copy moves. All list
// the innermost axis first. A box may also have rows of 64 bytes, which only wgmma reads.
template <int kRank>
CUtensorMap tensor_map(void* data, const int64_t (&shape)[kRank], const int64_t (&within)[kRank],
                       const int (&box)[kRank]) {
  static const auto encode = JAXOPS_DRIVER(cuTensorMapEncodeTiled);
  cuuint64_t sizes[kRank], strides[kRank], bytes = 2;
  cuuint32_t box_sizes[kRank], steps[kRank];
  for (int axis = 0; axis < kRank; ++axis) {
    sizes[axis] = shape[axis];
    strides[axis] = bytes *= within[axis];
    box_sizes[axis] = box[axis];
    steps[axis] = 1;
  }
  const auto swizzle = 2 * box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, data, sizes, strides, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "TMA cannot address the array (driver error ", status, ")");
  return map;
}

template <int kRank>
CUtensorMap tensor_map(void* data, const int64_t (&shape)[kRank], const int (&box)[kRank]) {
  return tensor_map(data, shape, shape, box);
}

// True in one lane of a whole warp, which then starts the warp's copies.
__device__ __forceinline__ bool is_elected() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to bring a box into L2.
__device__ __forceinline__ void prefetch(const CUtensorMap& from, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1,%2}];" ::"l"(&from),
               "r"(column), "r"(row)
               : "memory");
}

// Lets TMA and wgmma see what this thread can see in shared memory, new barriers included.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for all that a warp has written, before one of its lanes starts a copy.
__device__ __forceinline__ void publish_warp() {
  publish_shared();
  __syncwarp();
}

__device__ __forceinline__ void load(void* to, const CUtensorMap& from, int column, int row,
                                     Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2,%3}], [%4];" ::"r"(shared_address(to)),
      "l"(&from), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void load(void* to, const CUtensorMap& from, int4 corner,
                                     Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(shared_address(to)),
      "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void load_bytes(void* to, const void* from, int bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Delivers the box to the same place, and the same barrier, in all kBlocks blocks of the cluster.
template <int kBlocks>
__device__ __forceinline__ void multicast(void* to, const CUtensorMap& from, int column, int row,
                                          Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2,%3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&from), "r"(column), "r"(row), "r"(barrier.address()), "h"(uint16_t{(1 << kBlocks) - 1})
      : "memory");
}

__device__ __forceinline__ void store(const CUtensorMap& to, int column, int row,
                                      const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1,%2}], [%3];" ::"l"(&to),
      "r"(column), "r"(row), "r"(shared_address(from))
      : "memory");
}

__device__ __forceinline__ void store(const CUtensorMap& to, int4 corner, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];" ::"l"(&to),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(shared_address(from))
      : "memory");
}

__device__ __forceinline__ void store_bytes(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

// A store that adds to what is there.
__device__ __forceinline__ void add_floats(float* to, const void* from, int count) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(4 * count)
      : "memory");
}

__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the last kPending of this thread's committed stores have read their shared
// memory.
template <int kPending = 0>
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The same for a warp, which may then write to the buffers again.
template <int kPending = 0>
__device__ __forceinline__ void await_warp_stores() {
  await_stores<kPending>();
  __syncwarp();
}

// Waits until they have all been written too.
__device__ __forceinline__ void complete_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace jaxops::tma
