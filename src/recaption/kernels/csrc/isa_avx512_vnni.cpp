// AVX-512 with VNNI, which multiplies unsigned by signed bytes: weights are stored plus 128.
#ifdef RECAPTION_EMULATE_VNNI
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#include "kernels.h"

#define RECAPTION_LANES 16
#include "vectors.h"

namespace recaption {
namespace {

constexpr int kTileRows = 6, kTileVectors = 4;  // 24 sums, 4 weights and 1 activation.
constexpr int kWeightOffset = 128;

#ifdef RECAPTION_EMULATE_VNNI
#define RECAPTION_VNNI(name, sum, a, b) \
  sum = (Ints)simde_mm512_##name##_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#else
#define RECAPTION_VNNI(name, sum, a, b) asm("vp" #name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Ints load_pairs(const int8_t* bytes) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(bytes)); }

#ifdef RECAPTION_EMULATE_VNNI  // SIMDe lacks this one.
INLINE Ints load_bytes(const int8_t* bytes) {
  return __builtin_convertvector(load<Bytes>(bytes), Ints) & 255;
}
#else
INLINE Ints load_bytes(const int8_t* bytes) { return (Ints)_mm512_cvtepu8_epi32(load<__m128i>(bytes)); }
#endif

INLINE void store_narrow(int16_t* to, Ints v) { store(to, __builtin_convertvector(v, Shorts)); }
INLINE void store_narrow(int8_t* to, Ints v) { store(to, __builtin_convertvector(v, Bytes)); }

}  // namespace
}  // namespace recaption

#include "vnni.h"
// The kernels build on the functions above.
#include "kernel_set.h"

const recaption::KernelSet recaption::kAvx512Vnni = kernel_set("avx512_vnni");
