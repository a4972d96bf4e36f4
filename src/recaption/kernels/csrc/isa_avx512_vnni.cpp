// AVX-512 with VNNI, which multiplies unsigned by signed bytes: weights are stored plus 128.
#ifdef RECAPTION_EMULATE_AVX512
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
using Activation = int8_t;
constexpr int kWeightOffset = 128;

// GCC copies and spills the sums around the VNNI intrinsics, so the instructions are written out.
#ifdef RECAPTION_EMULATE_AVX512
#define VNNI(name, sum, a, b) sum = (Ints)simde_mm512_##name##_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#else
#define VNNI(name, sum, a, b) asm("vp" #name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Ints load_pairs(const int8_t* bytes) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(bytes)); }

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  VNNI(dpwssd, sum, a, b);
  return sum;
}

INLINE Ints dot_bytes(Ints sum, Ints a, Ints b) {
  VNNI(dpbusd, sum, a, b);
  return sum;
}

INLINE Ints load_weights(const int8_t* bytes) { return load<Ints>(bytes); }

INLINE Ints dot_weights(Ints sum, Ints weights, Ints row) { return dot_bytes(sum, weights, row); }

constexpr int kPartialDepth = 1 << 17;  // The sums are 32 bits wide already.

INLINE Ints dot_nibbles(Ints partial, Ints nibbles, Ints row) { return dot_weights(partial, nibbles, row); }
INLINE Ints finish_partial(Ints partial) { return partial; }

#ifdef RECAPTION_EMULATE_AVX512  // SIMDe lacks this one.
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

#include "kernel_set.h"

const recaption::KernelSet recaption::kAvx512Vnni = kernel_set("avx512_vnni");
