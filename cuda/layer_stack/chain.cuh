// A kernel's side of a `Chain`, in which it starts while those before it still run.
//
// Up to `await_previous` it may read only the call's operands, and write nothing. From there on,
// all earlier kernels are complete, since each of them has waited in its turn. `embed` starts the
// next kernel only after its wait, so from there on `PlacedTokens` are as good as operands.
#pragma once

#include "common/vector.cuh"
#include "layer_stack/kernels.h"

namespace jaxops::layer_stack {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kMostSharedBytes = 227 * 1024;

__device__ __forceinline__ void start_next() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// ptxas would wait first and work addresses out afterwards, so the wait is made to depend on
// `values`. It always happens, because `address` is not null.
template <class... Values>
__device__ __forceinline__ void await_previous(const void* address, Values... values) {
  const uint64_t bits = (uint64_t(address) | ... | uint64_t(values));
  asm volatile("{.reg .pred p; setp.ne.b64 p, %0, 0; @p griddepcontrol.wait;}" ::"l"(bits)
               : "memory");
}

// Reads kWords that an earlier kernel wrote, past L1.
template <int kWords>
__device__ __forceinline__ Vector<uint32_t, kWords> read_result(const void* from) {
  Vector<uint32_t, kWords> v;
  if constexpr (kWords == 4) {
    asm volatile("ld.global.cg.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(from)
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("ld.global.cg.v2.b32 {%0,%1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1])
                 : "l"(from)
                 : "memory");
  } else {
    asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(v[0]) : "l"(from) : "memory");
  }
  return v;
}

__device__ __forceinline__ int read_integer(const int32_t* from) { return read_result<1>(from)[0]; }

template <int N, class T>
__device__ __forceinline__ Floats<N> read_floats(const T* from) {
  const auto words = read_result<N * sizeof(T) / 4>(from);
  return reinterpret_cast<const Raw<T, N>&>(words).floats();
}

template <class... Parameters>
void add_link(Chain& chain, void (*kernel)(Parameters...), dim3 blocks, int threads,
              int shared_bytes, const std::type_identity_t<Parameters>&... arguments) {
  // Kernels share a multiprocessor only if they agree on how much of its memory is L1.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared));
  if (shared_bytes > 0) {  // Always the most, as other threads launch this kernel too.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMostSharedBytes));
  }
  chain.add(kernel, blocks, threads, shared_bytes, arguments...);
}

}  // namespace jaxops::layer_stack
