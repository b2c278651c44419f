// Experts that are read from a file while a thread fills the pool, for the sanitizers. They give the resident bits.
#include <fcntl.h>
#include <unistd.h>

#include <cmath>
#include <random>
#include <thread>

#include "isa/select.h"
#include "ops/experts.h"
#include "tests/expect.h"

using namespace hm;

constexpr int kExperts = 24, kWidth = 64, kChoices = 3, kPassing = 2;
constexpr size_t kMatrixBytes = sizeof(float) * kWidth * kWidth;

std::vector<float> run(Context& context, const ExpertLayer& layer, int tokens, int seed) {
    std::mt19937 random(seed);
    std::vector<float> x(tokens * kWidth), weights(tokens * kChoices, 0.3f), out(x.size());
    for (float& value : x) value = std::normal_distribution<float>()(random);
    std::vector<int32_t> ids(weights.size());
    for (size_t at = 0; at < ids.size(); ++at) ids[at] = random() % (kExperts / kChoices) * kChoices + at % kChoices;
    const Pool::Lease lease(context.pool);
    Mailbox mailbox;
    mailbox.submit({&layer,
                    {x.data(), tokens, kWidth},
                    {ids.data(), tokens, kChoices},
                    {weights.data(), tokens, kChoices},
                    {out.data(), tokens, kWidth}});
    mailbox.wait(context);
    return out;
}

int main() {
    if (!ExpertReads::are_possible()) return 0;  // as under an emulator
    Context context(some_nodes({2, 1}), *supported_isas().front());
    const auto new_stack = [&](int count) {
        return std::make_shared<Matrix>(context, format_of(Type::F32), count, kWidth, kWidth);
    };

    // Gate, up and down are the same matrices.
    std::mt19937 random(1);
    std::vector<float> values(kExperts * kWidth * kWidth);
    for (float& value : values) value = std::normal_distribution<float>(0, 0.1f)(random);
    const auto stack = new_stack(kExperts);
    {
        const Pool::Lease lease(context.pool);
        stack->load_rows(context, 0, {reinterpret_cast<uint8_t*>(values.data()), kExperts * kWidth, 4 * kWidth});
    }
    const ExpertLayer resident(stack, stack, stack);

    FILE* stream = std::tmpfile();
    const int descriptor = fileno(stream);
    constexpr int kOffset = 100;
    EXPECT(pwrite(descriptor, values.data(), kExperts * kMatrixBytes, kOffset) == kExperts * kMatrixBytes);
    const std::shared_ptr<ExpertFile> file(new ExpertFile{"the file", descriptor, [] { return ""; }});
    ExpertSource source{{kMatrixBytes, kMatrixBytes, kMatrixBytes}, {}, {}};
    for (size_t at = 0; at < kExperts * kStacks; ++at)
        source.places.push_back({file, static_cast<int64_t>(kOffset + at / kStacks * kMatrixBytes)});

    const auto ranking = std::make_shared<Ranking>(kExperts);
    constexpr int kSlots = kExperts / 2 + kPassing;
    const Stacks slots{new_stack(kSlots), new_stack(kSlots), new_stack(kSlots)};
    const auto pool = std::make_shared<ExpertPool>(slots, ranking, kPassing);
    const auto disk = std::make_shared<Disk>(kStacks * kMatrixBytes, 3);
    const auto paging =
        std::make_shared<Paging>(pool, disk, source, 0, kExperts, std::array<std::vector<float>, kStacks>{});
    ExpertLayer paged(paging, 0, {}, {});
    paged.rank_in(ranking, 0);

    std::vector<Filler::Entry> entries;
    for (int expert = 0; expert < kExperts; ++expert) entries.emplace_back(paging, expert);
    Filler filler(entries, kStacks * kMatrixBytes, 2);
    std::thread filling([&] { while (filler.advance(context)); });
    for (int step = 0; step < 40; ++step) {
        const int tokens = step % 8 == 7 ? 50 : 1;
        ranking->begin_step(tokens);
        EXPECT(run(context, paged, tokens, step) == run(context, resident, tokens, step));
    }
    filling.join();
    EXPECT(pool->tier.held() == kExperts / 2 && disk->missed > kExperts);

    EXPECT(ftruncate(descriptor, kOffset) == 0);
    EXPECT(std::isnan(run(context, paged, 50, 0).back()) && disk->fault.find("shorter") != std::string::npos);
    std::fclose(stream);
}
