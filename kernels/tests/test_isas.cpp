// Instruction sets against the scalar twins, over all token-group sizes and at the values most likely to overflow.
#include <random>

#include "formats/format.h"
#include "isa/select.h"
#include "tests/expect.h"

using namespace hm;

// With no argument, shows that the check can fail. With an instruction set's name, runs it or skips.
int main(int count, char** arguments) {
    // The real codebooks come from Python. These are random, but for the largest values in their last codewords.
    std::mt19937 random;
    fill_codebooks([&](const char*, size_t size, const std::vector<int>& levels) {
        std::vector<int> values(size, levels.back());
        for (size_t i = 0; i < size - 8; ++i) values[i] = levels[random() % levels.size()];
        return values;
    });
    if (count == 1) {
        Isa broken = kScalar;
        broken.matmuls[static_cast<int>(Type::Q6_K)].multiply = [](const TileJob& job) {
            kScalar.matmuls[static_cast<int>(Type::Q6_K)].multiply(job);
            job.out[3] *= 1.01f;
        };
        EXPECT(throws([&] { check_against_scalar(broken, 256, 1, 0); }));
        return 0;
    }
    if (throws([&] { isa_named(arguments[1]); })) return kSkipped;
    const Isa& isa = isa_named(arguments[1]);
    for (int tokens = 1; tokens <= kMaxTileTokens; tokens += tokens < 10 ? 1 : 27)
        check_against_scalar(isa, 256 * (1 + tokens % 3), tokens, tokens);
    for (int tokens : {1, 2, 4, 7, 13})
        for (int weights : {0xff, 0x80, 0x7f})
            for (float activations : {-1e3f, 1e3f}) check_extremes(isa, tokens, weights, activations);
}
