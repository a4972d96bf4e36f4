// AVX2 with FMA. Its byte multiply-add gives 16-bit sums, and saturates: see short_rows.h.
#include "avx2_bytes.h"
#include "kernels.h"

#define RECAPTION_SHORT_SUMS

namespace recaption {
namespace {

// Written out, because GCC regroups the intrinsics and then copies and spills the sums.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

INLINE Ints multiply_bytes(Ints a, Ints b) { return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }

// Each half of a lane saturates at 16 bits.
INLINE Ints dot_bytes(Ints sum, Ints a, Ints b) {
  return dot_pairs(sum, multiply_bytes(a, b), splat(0x00010001));
}

constexpr int kPartialDepth = 32;  // 16 products of a nibble and a byte fit a 16-bit sum.

// Zen spreads two multiplies and then two adds over its pipes better than it does the same in turns.
// Being volatile keeps a tile's steps in order; reordered, they run out of registers.
INLINE void add_partials(Ints (&partials)[2], const Ints (&weights)[2], Ints row) {
  Ints products;
  asm volatile("vpmaddubsw %2, %4, %3\n\tvpmaddubsw %2, %5, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
               : "+x"(partials[0]), "+x"(partials[1]), "+&x"(row), "=&x"(products)
               : "x"(weights[0]), "x"(weights[1]));
}

INLINE void add_pair_products(Ints (&sums)[2], const Ints (&codes)[2], Ints pair) {
  Ints products;
  asm("vpmaddwd %2, %4, %3\n\tvpmaddwd %2, %5, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "+&x"(pair), "=&x"(products)
      : "x"(codes[0]), "x"(codes[1]));
}

INLINE Ints finish_partial(Ints partial) {
  return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
}

INLINE Ints multiplier(Ints factor) { return (factor & 0xffff) | (Ints)((Unsigned)factor << 16); }

// Written out, or GCC would keep the sum in a register and spill a partial one.
INLINE void add_multiple(Ints& sum, Ints partial, const Ints& multiplier) {
  asm("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovdqa %1, %0"
      : "+m"(sum), "+x"(partial)
      : "x"(multiplier));
}

}  // namespace
}  // namespace recaption

#include "kernel_set.h"

const recaption::KernelSet recaption::kAvx2 = kernel_set("avx2");
