// wgmma's widest instruction, which reads the left operand once for 256 columns.
#pragma once

#include "common/wgmma.cuh"

namespace jaxops::wgmma {

#define JAXOPS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAXOPS_16(i) JAXOPS_4(i), JAXOPS_4(i + 4), JAXOPS_4(i + 8), JAXOPS_4(i + 12)
#define JAXOPS_64(i) JAXOPS_16(i), JAXOPS_16(i + 16), JAXOPS_16(i + 32), JAXOPS_16(i + 48)
#define JAXOPS_WGMMA(type)                                                              \
  asm volatile(                                                                         \
      "{.reg .pred p; setp.ne.b32 p, %128, 0; "                                         \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type                      \
      " {"                                                                              \
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                          \
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                \
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                \
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"                \
      "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"                \
      "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"                \
      "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"    \
      "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127" \
      "}, %129, %130, p, 1, 1, 0, 1;}"                                                  \
      : JAXOPS_64(0), JAXOPS_64(64)                                                     \
      : "r"(int(accumulate)), "l"(a), "l"(b))

// As `multiply`, for a row-major b in 16 bits.
template <class T>
__device__ __forceinline__ void multiply_four_panels(float (&d)[128], uint64_t a, uint64_t b,
                                                     bool accumulate) {
  if constexpr (std::is_same_v<T, half>) {
    JAXOPS_WGMMA("f16");
  } else {
    JAXOPS_WGMMA("bf16");
  }
}

#undef JAXOPS_WGMMA
#undef JAXOPS_64
#undef JAXOPS_16
#undef JAXOPS_4

}  // namespace jaxops::wgmma
