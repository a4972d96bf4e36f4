// Any little-endian CPU: the compiler's generic 128-bit vectors, and no intrinsics.
#include "kernels.h"

#define RECAPTION_LANES 4
#include "vectors.h"

namespace recaption {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr int kTileRows = 4, kTileVectors = 2;
using Activation = int16_t;
constexpr int kWeightOffset = 0;

typedef int8_t BytePairs __attribute__((vector_size(2 * kLanes)));
typedef int16_t ShortPairs __attribute__((vector_size(4 * kLanes)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Ints first_of_pairs(Ints v) { return (Ints)((Unsigned)v << 16) >> 16; }
INLINE Ints second_of_pairs(Ints v) { return v >> 16; }

INLINE Ints load_pairs(const int8_t* bytes) {
  return (Ints) __builtin_convertvector(load<BytePairs>(bytes), ShortPairs);
}

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return sum + first_of_pairs(a) * first_of_pairs(b) + second_of_pairs(a) * second_of_pairs(b);
}

INLINE Ints load_weights(const int8_t* bytes) { return load_pairs(bytes); }

INLINE Ints dot_weights(Ints sum, Ints weights, Ints row) {
  const Ints products = (Ints)((ShortPairs)weights * (ShortPairs)row);  // Two bytes' product fits 16 bits.
  return sum + first_of_pairs(products) + second_of_pairs(products);
}

INLINE void store_narrow(int16_t* to, Ints v) { store(to, __builtin_convertvector(v, Shorts)); }
INLINE void store_narrow(int8_t* to, Ints v) { store(to, __builtin_convertvector(v, Bytes)); }

}  // namespace
}  // namespace recaption

#include "kernel_set.h"

const recaption::KernelSet recaption::kPortable = kernel_set("portable");
