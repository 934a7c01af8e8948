// Loads every kernel before a program starts.
//
// CUDA loads a kernel at its first launch, and may have to wait for running kernels to do so. If
// one of those is a collective that waits for this thread's next launch, both wait for ever.
#pragma once

namespace jaxops {

// Each .cu file is a module of its own, which is found by way of any of its kernels.
bool add_module(void (*kernel)());

// Loads all that the current GPU has code for, the first time that it is called there.
void load_kernels();

// How many kernels the current GPU has code for, and how many of those it has loaded.
struct KernelCount {
  int all, loaded;
};
KernelCount count_kernels();

}  // namespace jaxops
