// The ops on ragged shapes and exactly sized buffers, for the sanitizers, with the same bits on any threads and nodes.
// Their values are checked against outside references in the Python tests.
#include <numeric>
#include <random>

#include "isa/select.h"
#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/recurrent.h"
#include "ops/route.h"
#include "tests/expect.h"

using namespace hm;

struct Buffer : std::vector<float> {
    Buffer(int rows, int cols) : std::vector<float>(rows * cols), view{data(), rows, cols} {}
    Rows<float> view;
};

std::vector<float> run_layer(const Isa& isa, bool latent, const std::vector<size_t>& threads) {
    constexpr int kTokens = 141, kHidden = 256, kExperts = 3, kHeadDim = 32;
    Context context(some_nodes(threads), isa);
    Pool::Lease lease(context.pool);
    std::mt19937 random(1);
    const auto fill = [&](Buffer& buffer) {
        for (float& value : buffer) value = std::normal_distribution<float>(0, 0.3f)(random);
    };
    const auto matrix = [&](Type type, int count, int rows, int cols) {
        const Format& format = format_of(type);
        Buffer weights(count * rows, cols);
        fill(weights);
        std::vector<uint8_t> bytes(count * rows * format.row_bytes(cols));
        const Rows<uint8_t> blocks{bytes.data(), count * rows, static_cast<int>(format.row_bytes(cols))};
        const Rows<const uint8_t> floats{reinterpret_cast<uint8_t*>(weights.view.data), count * rows, 4 * cols};
        quantize_rows(context, format, format_of(Type::F32), floats, blocks);
        auto tiled = std::make_shared<Matrix>(context, format, count, rows, cols);
        tiled->load_rows(context, 0, blocks);
        return tiled;
    };

    Buffer x(kTokens, kHidden), kv(kTokens, 2 * kHeadDim), attended(kTokens, kHidden), last(1, kHidden);
    fill(x);
    linear(context, {{matrix(Type::Q6_K, 1, 2 * kHeadDim, kHidden).get(), nullptr, kv.view}}, x.view);
    const KvCache cache(context, 2, 2, kHeadDim, kHeadDim, latent);
    std::vector<int32_t> slots(kTokens);
    std::iota(slots.begin(), slots.end(), 0);
    write_kv(context, cache, kv.view, kv.view, slots.data());
    const int32_t prompt[] = {0, kTokens}, one[] = {0, 1}, pages[] = {0, 1};
    attention(context, cache, {prompt, prompt + 1, {pages, 1, 2}}, {}, x.view, 0.2f, attended.view);
    attention(context, cache, {one, prompt + 1, {pages, 1, 2}}, {}, {x.view[kTokens - 1], 1, kHidden}, 0.2f, last.view);
    EXPECT(std::equal(last.begin(), last.end(), attended.view[kTokens - 1]));

    Buffer logits(kTokens, kExperts), weights(kTokens, 2), out(kTokens, kHidden);
    std::vector<int32_t> ids(2 * kTokens);
    const Rows<int32_t> chosen{ids.data(), kTokens, 2};
    linear(context, {{matrix(Type::Q8_0, 1, kExperts, kHidden).get(), nullptr, logits.view}}, attended.view);
    route(context, {}, nullptr, logits.view, chosen, weights.view);
    const ExpertLayer layer(matrix(Type::Q4_K, kExperts, 96, kHidden), matrix(Type::Q8_0, kExperts, 96, kHidden),
                            matrix(Type::Q8_0, kExperts, kHidden, 96));
    Mailbox mailbox;
    mailbox.submit({&layer, attended.view, chosen, weights.view, out.view});
    mailbox.wait(context);
    EXPECT(throws([&] { mailbox.wait(context); }));
    return out;
}

// A prompt in two segments, a token with two drafts, and a token after one of those was accepted. The outputs must be
// those of the same tokens in one segment.
std::vector<float> run_recurrence(const Isa& isa, const std::vector<size_t>& threads, bool in_steps) {
    Context context(some_nodes(threads), isa);
    Pool::Lease lease(context.pool);
    std::mt19937 random(1);
    constexpr DeltaHeads kHeads{1, 2, 32, 64, false};
    constexpr int kChannels = 2 * 32 + 2 * 64, kLogged = 2 * (32 + 64 + 1), kRows = 10;
    Buffer x(kRows, kChannels), taps(4, kChannels), gates(kRows, 2), mixed(kRows, kChannels), out(kRows, 2 * 64);
    for (Buffer* buffer : {&x, &taps, &gates})
        for (float& value : *buffer) value = std::normal_distribution<float>(0, 1)(random);
    Buffer inputs(2, 3 * kChannels), input_log(kMaxDrafts, kChannels), states(2, 2 * 32 * 64), log(kMaxDrafts, kLogged);
    const float rates[] = {-0.1f, -0.01f}, biases[] = {0, 1};
    const auto run = [&](std::vector<int32_t> table) {
        const Rows<const int32_t> segments{table.data(), static_cast<int>(table.size() / 7), 7};
        causal_conv(context, {inputs.view, input_log.view, segments}, taps.view, x.view, mixed.view);
        delta_rule(context, {states.view, log.view, segments}, kHeads, rates, biases, mixed.view, gates.view,
                   gates.view, out.view);
    };
    if (in_steps) {
        run({0, 5, 0, -1, 1, 0, 0, 5, 2, 0, 1, 0, 0, 0});
        run({7, 1, 2, 0, 0, 0, 0});
        run({9, 1, 0, 0, 0, 0, 1});
    } else {
        run({0, kRows, 0, -1, 0, 0, 0});
    }
    EXPECT(throws([&] { run({0, 1, 0, 2, 0, 0, 0}); }));
    return out;
}

int main() {
    for (const Isa* isa : supported_isas())
        EXPECT(run_recurrence(*isa, {1}, false) == run_recurrence(*isa, {2, 1}, true));
    for (const Isa* isa : supported_isas())
        for (bool latent : {false, true}) EXPECT(run_layer(*isa, latent, {1}) == run_layer(*isa, latent, {2, 1, 3}));
}
