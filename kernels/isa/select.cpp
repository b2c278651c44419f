#include "isa/select.h"

#include <sys/auxv.h>

#include <stdexcept>
#include <string>

namespace hm {

std::vector<IsaChoice> built_isas() {
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
#ifdef HM_SIMDE  // the tests' build, in which AVX2 stands in for the others' instructions
    const bool avx512_vnni = avx2, avx_vnni = avx2;
#else
    const bool avx512_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool avx_vnni = avx2 && __builtin_cpu_supports("avxvnni");
#endif
    return {{&kAvx512Vnni, avx512_vnni}, {&kAvxVnni, avx_vnni}, {&kAvx2, avx2}, {&kScalar, true}};
#elif defined(__aarch64__)
    const bool dot = getauxval(AT_HWCAP) & 1 << 20, i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // old headers lack names
    return {{&kNeonI8mm, dot && i8mm}, {&kNeonDot, dot}, {&kScalar, true}};
#else
    return {{&kScalar, true}};
#endif
}

std::vector<const Isa*> supported_isas() {
    std::vector<const Isa*> isas;
    for (const IsaChoice& choice : built_isas())
        if (choice.runs_here) isas.push_back(choice.isa);
    return isas;
}

const Isa& isa_named(std::string_view name) {
    for (const Isa* isa : supported_isas())
        if (name == isa->name) return *isa;
    throw std::invalid_argument("this CPU cannot run the instruction set " + std::string(name));
}

}  // namespace hm
