// VNNI on 256 bits, without AVX-512: Intel's client chips from Alder Lake on, and Sierra Forest.
#include "avx2_bytes.h"
#include "kernels.h"

#ifdef RECAPTION_EMULATE_VNNI
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#define RECAPTION_VNNI(name, sum, a, b) \
  sum = (Ints)simde_mm256_##name##_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
#else
// Without {vex}, the assembler picks the AVX-512 encoding, which these chips lack.
#define RECAPTION_VNNI(name, sum, a, b) asm("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

#include "vnni.h"
// The kernels build on the functions above.
#include "kernel_set.h"

const recaption::KernelSet recaption::kAvxVnni = kernel_set("avx_vnni");
