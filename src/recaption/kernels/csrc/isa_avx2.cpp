// AVX2 with FMA. Bytes are widened to 16 bits, since AVX2's byte multiply-add saturates.
#include <immintrin.h>

#include "kernels.h"

#define RECAPTION_LANES 8
#include "vectors.h"

namespace recaption {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2;  // 12 sums, 2 weights, 1 activation and 1 product.
using Activation = int16_t;
constexpr int kWeightOffset = 0;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Ints load_pairs(const int8_t* bytes) { return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(bytes)); }

// Written out, because GCC regroups the intrinsics and then copies and spills the sums.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

// Each half of a lane saturates at 16 bits.
INLINE Ints dot_bytes(Ints sum, Ints a, Ints b) {
  return dot_pairs(sum, (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b), splat(0x00010001));
}

INLINE Ints load_weights(const int8_t* bytes) { return load_pairs(bytes); }
INLINE Ints dot_weights(Ints sum, Ints weights, Ints row) { return dot_pairs(sum, weights, row); }

constexpr int kPartialDepth = 32;  // 16 products of a nibble and a byte fit a 16-bit sum.

INLINE Ints dot_nibbles(Ints partial, Ints nibbles, Ints row) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(partial), "=&x"(products) : "x"(nibbles), "x"(row));
  return partial;
}

INLINE Ints finish_partial(Ints partial) {
  return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
}

INLINE Ints load_bytes(const int8_t* bytes) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)));
}

INLINE __m128i narrow(Ints v) {
  return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE void store_narrow(int16_t* to, Ints v) { store(to, narrow(v)); }
INLINE void store_narrow(int8_t* to, Ints v) {
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(narrow(v), narrow(v))));
}

}  // namespace
}  // namespace recaption

#include "kernel_set.h"

const recaption::KernelSet recaption::kAvx2 = kernel_set("avx2");
