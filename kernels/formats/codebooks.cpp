#include "formats/codebooks.h"

#include <algorithm>
#include <stdexcept>

#include "formats/format.h"

namespace hm {

Codebooks codebooks;

namespace {

// Our levels are the file format's over `divisor`.
template <int Count>
void fill(Codebook<Count>& codebook, const CodebookSource& source, Type type, size_t width, const int8_t* own_levels,
          int level_count, int divisor = 1) {
    std::vector<int> levels(own_levels, own_levels + level_count);
    for (int& level : levels) level *= divisor;
    const std::vector<int> values = source(format_of(type).name, Count * width, levels);
    if (values.size() != Count * width) throw std::invalid_argument("a codebook has the wrong size");
    codebook = {};
    for (size_t at = 0; at < values.size(); ++at) {
        const uint32_t number = std::find(levels.begin(), levels.end(), values[at]) - levels.begin();
        // The vector kernels' 16-bit sums rely on these levels.
        if (number == levels.size()) throw std::invalid_argument("a codebook has an unknown value");
        const size_t codeword = at / width, weight = at % width;
        if (width == 4) {
            codebook.words[codeword] |= own_levels[number] << 8 * weight;
            codebook.planes[weight % 2][codeword] |= number << weight / 2 * 4;
        } else {
            codebook.words[codeword] |= number << (weight % 4 * 8 + weight / 4 * 4);
            codebook.planes[weight / 4][codeword] |= number << weight % 4 * 2;
        }
    }
}

}  // namespace

void fill_codebooks(const CodebookSource& source) {
    fill(codebooks.iq1, source, Type::IQ1_S, 8, kIq1Levels, 3);
    fill(codebooks.iq2_xxs, source, Type::IQ2_XXS, 8, kIq2Levels, 3);
    fill(codebooks.iq2_xs, source, Type::IQ2_XS, 8, kIq2Levels, 3);
    fill(codebooks.iq2_s, source, Type::IQ2_S, 8, kIq2Levels, 3);
    fill(codebooks.iq3_xxs, source, Type::IQ3_XXS, 4, kIq3XxsLevels, 8, 2);
    fill(codebooks.iq3_s, source, Type::IQ3_S, 4, kIq3SLevels, 8);
}

std::vector<uint32_t> codewords_of(Type type) {
    const auto all = [](const auto& book) { return std::vector(std::begin(book.words), std::end(book.words)); };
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
