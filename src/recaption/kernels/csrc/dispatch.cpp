#include <vector>

#include "kernels.h"

#ifdef RECAPTION_X86
#include <cpuid.h>
#endif

namespace recaption {
namespace {

#ifdef RECAPTION_X86
#ifdef RECAPTION_EMULATE_VNNI
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// These builtins also check that the operating system saves the registers.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512_vnni() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

// Leaf 7, subleaf 1, bit 4 of EAX. Clang could build for it long before its builtin knew of it.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned subleaves, features, unused;
  return __get_cpuid_count(7, 0, &subleaves, &unused, &unused, &unused) && subleaves >= 1 &&
         __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && (features & 1 << 4);
}
#endif

}  // namespace

const KernelSet* const* supported_kernel_sets() {
  static const std::vector<const KernelSet*> sets = [] {
    std::vector<const KernelSet*> found;
#ifdef RECAPTION_X86
    const bool avx2 = has_avx2();
    if (avx2 && (kEmulated || has_avx512_vnni())) found.push_back(&kAvx512Vnni);
#ifdef RECAPTION_AVX_VNNI
    if (avx2 && (kEmulated || has_avx_vnni())) found.push_back(&kAvxVnni);
#endif
    if (avx2) found.push_back(&kAvx2);
#endif
    found.push_back(&kPortable);
    found.push_back(nullptr);
    return found;
  }();
  return sets.data();
}

}  // namespace recaption
