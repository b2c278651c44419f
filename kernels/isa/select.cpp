#include "isa/select.h"

#include <stdexcept>
#include <string>

namespace hm {

std::vector<const Isa*> supported_isas() {
    std::vector<const Isa*> isas;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c"))
        isas.push_back(&kAvx2);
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
