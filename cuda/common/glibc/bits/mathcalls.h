// From 2.42 on, glibc declares an `rsqrt` whose exception specification clashes with that of CUDA
// 13.0. This header stands in front of glibc's, and makes that line declare `cbrt` a second time.
// It is included once for each float type, so it has no guard.
#define rsqrt cbrt
#include_next <bits/mathcalls.h>
#undef rsqrt
