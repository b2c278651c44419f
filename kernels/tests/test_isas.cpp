// Every instruction set that this CPU runs, against the scalar twins, over all token-group sizes.
#include "isa/select.h"
#include "tests/expect.h"

using namespace hm;

int main() {
    Isa broken = kScalar;
    broken.matmuls[static_cast<int>(Type::Q6_K)].multiply = [](const TileJob& job) {
        kScalar.matmuls[static_cast<int>(Type::Q6_K)].multiply(job);
        job.out[3] *= 1.01f;
    };
    EXPECT(throws([&] { check_against_scalar(broken, 256, 1, 0); }));

    if (supported_isas().size() == 1) return kSkipped;
    for (const Isa* isa : supported_isas())
        for (int tokens = 1; isa != &kScalar && tokens <= kMaxTileTokens; tokens += tokens < 16 ? 1 : 12)
            check_against_scalar(*isa, 256 * (1 + tokens % 3), tokens, tokens);
}
