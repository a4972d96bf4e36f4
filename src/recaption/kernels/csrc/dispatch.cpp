#include <vector>

#include "kernels.h"

namespace recaption {

const KernelSet* const* supported_kernel_sets() {
  static const std::vector<const KernelSet*> sets = [] {
    std::vector<const KernelSet*> found;
#ifdef RECAPTION_X86
    // These builtins also check that the operating system saves the registers.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef RECAPTION_EMULATE_AVX512
    const bool vnni = true;
#else
    const bool vnni = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
    if (vnni) found.push_back(&kAvx512Vnni);
    if (avx2) found.push_back(&kAvx2);
#endif
    found.push_back(&kPortable);
    found.push_back(nullptr);
    return found;
  }();
  return sets.data();
}

}  // namespace recaption
