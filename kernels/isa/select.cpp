#include "isa/select.h"

#include <sys/auxv.h>

#include <stdexcept>
#include <string>

namespace hm {

#if defined(__x86_64__) && !defined(HM_SCALAR_ONLY)
// Call it only on a CPU that has the instructions.
static const Isa* with_vbmi() {
    static const Isa isa = avx512_vbmi();
    return &isa;
}
#endif

std::vector<const Isa*> supported_isas() {
    std::vector<const Isa*> isas;
#if defined(HM_SCALAR_ONLY)
#elif defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
#ifdef HM_SIMDE  // the tests' build, in which AVX2 stands in for the others' instructions
    if (avx2) isas = {with_vbmi(), &kAvx512Vnni, &kAvxVnni};
#else
    const bool avx512 = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vbmi")) isas.push_back(with_vbmi());
    if (avx512) isas.push_back(&kAvx512Vnni);
    if (avx2 && __builtin_cpu_supports("avxvnni")) isas.push_back(&kAvxVnni);
#endif
    if (avx2) isas.push_back(&kAvx2);
#elif defined(__aarch64__)
    const bool dot = getauxval(AT_HWCAP) & 1 << 20, i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // old headers lack names
    if (dot && i8mm) isas.push_back(&kNeonI8mm);
    if (dot) isas.push_back(&kNeonDot);
#endif
    isas.push_back(&kScalar);
    return isas;
}

const Isa& isa_named(std::string_view name) {
    for (const Isa* isa : supported_isas())
        if (name == isa->name) return *isa;
    throw std::invalid_argument("this CPU cannot run the instruction set " + std::string(name));
}

}  // namespace hm
