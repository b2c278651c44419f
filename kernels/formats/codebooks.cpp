#include "formats/codebooks.h"

#include <algorithm>
#include <stdexcept>

#include "formats/format.h"

namespace hm {

Codebooks codebooks;

namespace {

template <size_t Count>
void fill(uint32_t (&codewords)[Count], const CodebookSource& source, Type type, size_t width,
          const std::vector<int>& levels, int divisor = 1) {
    const std::vector<int> values = source(format_of(type).name, Count * width, levels);
    if (values.size() != Count * width) throw std::invalid_argument("a codebook has the wrong size");
    std::fill_n(codewords, Count, 0);
    for (size_t at = 0; at < values.size(); ++at) {
        const auto level = std::find(levels.begin(), levels.end(), values[at]);
        // The vector kernels' 16-bit sums rely on these levels.
        if (level == levels.end()) throw std::invalid_argument("a codebook has an unknown value");
        const uint32_t field = width == 4 ? *level / divisor : level - levels.begin();
        codewords[at / width] |= field << (at % 4 * 8 + at % width / 4 * 4);
    }
}

}  // namespace

void fill_codebooks(const CodebookSource& source) {
    const std::vector<int> iq1(kIq1Levels, kIq1Levels + 3), iq2(kIq2Levels, kIq2Levels + 3);
    fill(codebooks.iq1, source, Type::IQ1_S, 8, iq1);
    fill(codebooks.iq2_xxs, source, Type::IQ2_XXS, 8, iq2);
    fill(codebooks.iq2_xs, source, Type::IQ2_XS, 8, iq2);
    fill(codebooks.iq2_s, source, Type::IQ2_S, 8, iq2);
    fill(codebooks.iq3_xxs, source, Type::IQ3_XXS, 4, {4, 12, 20, 28, 36, 44, 52, 62}, 2);
    fill(codebooks.iq3_s, source, Type::IQ3_S, 4, {1, 3, 5, 7, 9, 11, 13, 15});
}

std::vector<uint32_t> codewords_of(Type type) {
    const auto all = [](const auto& codewords) { return std::vector(std::begin(codewords), std::end(codewords)); };
    switch (type) {
        case Type::IQ1_S:
        case Type::IQ1_M:
            return all(codebooks.iq1);
        case Type::IQ2_XXS:
            return all(codebooks.iq2_xxs);
        case Type::IQ2_XS:
            return all(codebooks.iq2_xs);
        case Type::IQ2_S:
            return all(codebooks.iq2_s);
        case Type::IQ3_XXS:
            return all(codebooks.iq3_xxs);
        case Type::IQ3_S:
            return all(codebooks.iq3_s);
        default:
            return {};
    }
}

}  // namespace hm
