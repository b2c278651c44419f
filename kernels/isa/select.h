// Choosing an instruction set at run time, and proving it against the scalar twin.
#pragma once

#include <string_view>
#include <vector>

#include "isa/isa.h"

namespace hm {

// Those that this CPU runs, fastest first. The last is always the scalar one.
std::vector<const Isa*> supported_isas();

const Isa& isa_named(std::string_view name);

// Runs each kernel and its scalar twin on random data, and throws, naming the kernel, if they differ.
void check_against_scalar(const Isa& isa, int cols, int tokens, unsigned seed);

// The same for the integer matmuls, with every weight byte and every activation alike, and as large as they go.
void check_extremes(const Isa& isa, int tokens, uint8_t weights, float activations);

}  // namespace hm
