#include "ops/recurrent.h"

#include <cstring>

#include "ops/scalars.h"

namespace hm {
namespace {

constexpr int kChannelsPerTask = 256;
constexpr float kLengthEpsilon = 1e-6f;

// A sequence's segments. Each goes on from the state that the one before has left, so one task takes them all.
using Chain = std::vector<Segment>;

std::vector<Chain> checked_chains(const States& states, int rows) {
    require(states.segments.cols * sizeof(int32_t) == sizeof(Segment), "the table of segments has the wrong width");
    std::vector<Chain> chains;
    for (int i = 0; i < states.segments.rows; ++i) {
        Segment own;
        std::memcpy(&own, states.segments[i], sizeof own);
        if (own.tokens == 0) continue;  // a draft's row
        require(std::min({own.first_row, own.tokens, own.drafts, own.replays, own.target, own.source + 1}) >= 0 &&
                    int64_t{own.first_row} + own.tokens + own.drafts <= rows,
                "a segment's rows are out of range");
        require(std::max(own.source, own.target) < states.slots.rows, "a state's slot is out of range");
        const int logged = std::max(own.drafts, own.replays);
        require(logged == 0 || (logged <= kMaxDrafts && own.log >= 0 && own.log < states.logs.rows / kMaxDrafts),
                "a log is out of range");
        if (chains.empty() || chains.back().back().target != own.source) chains.emplace_back();
        chains.back().push_back(own);
    }
    return chains;
}

float* log_row(const States& states, const Segment& segment, int draft) {
    return states.logs[int64_t{segment.log} * kMaxDrafts + draft];
}

// Runs work(segment, part) for each of a state's parts. Parts are the outer loop, so that a part's tasks go to the same
// node in any batch.
template <class Work>
void for_each_part(Context& context, const std::vector<Chain>& chains, int parts, const Work& work) {
    const int64_t count = chains.size();
    context.pool.for_each(parts * count, [&](int64_t task) {
        for (const Segment& segment : chains[task % count]) work(segment, static_cast<int>(task / count));
    });
}

// The last inputs of some channels, oldest first.
class Window {
public:
    Window(int taps, int channels) : taps_(taps), channels_(channels) {}

    // Each input is copied, since a state or a log may be overwritten while its values are still needed.
    void push_copy(const float* input) {
        float* copy = copies_[copied_++ % kMaxTaps];
        if (input)
            std::copy_n(input, channels_, copy);
        else
            std::fill_n(copy, channels_, 0.f);
        push(copy);
    }
    void push(const float* input) {
        std::copy(inputs_ + 1, inputs_ + taps_, inputs_);
        inputs_[taps_ - 1] = input;
    }
    const float* const* inputs() const { return inputs_; }

private:
    const int taps_, channels_;
    int copied_ = 0;
    const float* inputs_[kMaxTaps] = {};
    alignas(64) float copies_[kMaxTaps][kChannelsPerTask];
};

// A decay this small is as good as 0, and a subnormal one would be slow to multiply by.
float decay_from_log(float log_decay) { return log_decay < -60 ? 0 : std::exp(log_decay); }

class DeltaRule {
public:
    DeltaRule(Context& context, const States& states, const DeltaHeads& heads, Rows<const float> qkv, Rows<float> out)
        : isa_(context.isa),
          states_(states),
          heads_(heads),
          qkv_(qkv),
          out_(out),
          blocks_(heads.value_dim / kStateColumns),
          decays_(heads.decays()),
          pair_size_((heads.decays_by_channel ? 4 : 2) * heads.key_dim),
          pairs_(context.floats.get<float>(size_t{1} * qkv.rows * heads.key_heads * pair_size_)),
          gates_(context.encoded[0].get<Gate>(size_t{1} * qkv.rows * heads.value_heads)) {}

    int parts() const { return heads_.value_heads * blocks_; }

    // Works out the inputs of one key head of a token, which several tasks will share.
    void prepare(int row, int key_head, const float* rates, const float* biases, const float* b, const float* a) const {
        const int dim = heads_.key_dim, ratio = heads_.value_heads / heads_.key_heads;
        const Pair own = pair(row, key_head);
        to_length(qkv_[row] + (heads_.key_heads + key_head) * dim, 1, own.key);
        to_length(qkv_[row] + key_head * dim, 1 / std::sqrt(static_cast<float>(dim)), own.reading_query);
        const float key_dot_query = dot(own.key, own.reading_query, dim);
        const auto decay = [&](int head, int at) {
            const float x = a[at] + biases[at];
            return decay_from_log(heads_.lower_bound ? heads_.lower_bound * sigmoid(-rates[head] * x)
                                                     : rates[head] * softplus(x));
        };
        for (int i = 0; i < ratio; ++i) {
            const int head = heads_.is_tiled ? i * heads_.key_heads + key_head : key_head * ratio + i;
            gate(row, head) = {own.decays ? 1 : decay(head, head), sigmoid(b[head]), key_dot_query};
        }
        for (int i = 0; own.decays && i < dim; ++i) {
            own.decays[i] = decay(key_head, key_head * dim + i);
            own.reading_key[i] = own.key[i] * own.decays[i];
            own.reading_query[i] *= own.decays[i];
        }
    }

    // A part is one block of one head's columns. Columns never meet, and a block stays in L1 for the whole segment.
    void run(const Segment& segment, int part) const {
        const int head = part / blocks_, column = part % blocks_ * kStateColumns;
        const size_t block_size = size_t{1} * heads_.key_dim * kStateColumns;
        alignas(64) float scratch[kMaxStateRows * kStateColumns];
        float* target = states_.slots[segment.target] + part * block_size;
        const float* state = segment.source < 0 ? scratch : states_.slots[segment.source] + part * block_size;
        if (segment.source < 0) std::fill_n(scratch, block_size, 0.f);

        for (int draft = 0; draft < segment.replays; ++draft) {
            const Logged logged = log_entry(segment, draft, head);
            update_state(state, logged.decays, logged.key, logged.update + column, target);
            state = target;
        }
        alignas(64) float update[kStateColumns];
        for (int token = 0; token < segment.tokens; ++token) {
            step(segment.first_row + token, head, column, state, update, target);
            state = target;
        }
        for (int draft = 0; draft < segment.drafts; ++draft) {
            const int row = segment.first_row + segment.tokens + draft;
            step(row, head, column, state, log_entry(segment, draft, head).update + column, scratch);
            state = scratch;
        }
    }

    // Call it after all parts have run, since they read these fields of the last step's drafts.
    void log_keys_and_decays(const Segment& segment) const {
        for (int draft = 0; draft < segment.drafts; ++draft)
            for (int head = 0; head < heads_.value_heads; ++head) {
                const int row = segment.first_row + segment.tokens + draft;
                const Logged logged = log_entry(segment, draft, head);
                const Pair own = pair(row, key_head_of(head));
                std::copy_n(own.key, heads_.key_dim, logged.key);
                std::copy_n(own.decays ? own.decays : &gate(row, head).decay, decays_, logged.decays);
            }
    }

private:
    struct Gate {
        float decay, beta, key_dot_query;
    };
    struct Logged {
        float *key, *update, *decays;
    };
    // A key and a query, as they read the state before its decay. Decays by channel are multiplied into them, and the
    // gate's decay is then 1.
    struct Pair {
        float *reading_key, *reading_query, *key, *decays;
    };

    // The query reads the old state in the same pass as the key, and what the update adds is made up for afterwards.
    void step(int row, int head, int column, const float* from, float* update, float* to) const {
        const Pair own = pair(row, key_head_of(head));
        const int at = head * heads_.value_dim + column;
        const float* value = qkv_[row] + 2 * heads_.key_heads * heads_.key_dim + at;
        const auto [decay, beta, key_dot_query] = gate(row, head);
        alignas(64) float by_key[kStateColumns], by_query[kStateColumns];
        isa_.read_state(from, heads_.key_dim, own.reading_key, own.reading_query, by_key, by_query);
        for (int c = 0; c < kStateColumns; ++c) update[c] = beta * (value[c] - decay * by_key[c]);
        float* out = out_[row] + at;
        for (int c = 0; c < kStateColumns; ++c) out[c] = decay * by_query[c] + key_dot_query * update[c];
        update_state(from, own.decays ? own.decays : &decay, own.key, update, to);
    }

    void update_state(const float* from, const float* decays, const float* key, const float* update, float* to) const {
        isa_.update_state(from, heads_.key_dim, decays, heads_.decays_by_channel, key, update, to);
    }

    void to_length(const float* x, float length, float* out) const {
        const float factor = length / std::sqrt(dot(x, x, heads_.key_dim) + kLengthEpsilon);
        for (int i = 0; i < heads_.key_dim; ++i) out[i] = x[i] * factor;
    }
    int key_head_of(int head) const {
        return heads_.is_tiled ? head % heads_.key_heads : head / (heads_.value_heads / heads_.key_heads);
    }
    // They are stored by head, so that a task reads its tokens' one after another.
    Pair pair(int row, int key_head) const {
        float* at = pairs_ + (size_t{1} * key_head * qkv_.rows + row) * pair_size_;
        const int dim = heads_.key_dim;
        return heads_.decays_by_channel ? Pair{at, at + dim, at + 2 * dim, at + 3 * dim}
                                        : Pair{at, at + dim, at, nullptr};
    }
    Gate& gate(int row, int head) const { return gates_[size_t{1} * head * qkv_.rows + row]; }
    Logged log_entry(const Segment& segment, int draft, int head) const {
        float* key = log_row(states_, segment, draft) + head * (heads_.key_dim + heads_.value_dim + decays_);
        return {key, key + heads_.key_dim, key + heads_.key_dim + heads_.value_dim};
    }

    const Isa& isa_;
    const States& states_;
    const DeltaHeads heads_;
    const Rows<const float> qkv_;
    const Rows<float> out_;
    const int blocks_, decays_, pair_size_;
    float* const pairs_;
    Gate* const gates_;
};

}  // namespace

void causal_conv(Context& context, const States& states, Rows<const float> weights, Rows<const float> x,
                 Rows<float> out) {
    const int taps = weights.rows, channels = x.cols;
    require(1 < taps && taps <= kMaxTaps && channels % kTileRows == 0, "the convolution's sizes are not supported");
    require(weights.cols == channels && out.has_shape(x.rows, channels) && states.logs.cols == channels &&
                states.slots.cols == (taps - 1) * channels,
            "the operands do not fit the convolution");
    const auto run = [&](const Segment& segment, int part) {
        const int first = part * kChannelsPerTask, count = std::min(kChannelsPerTask, channels - first);
        Window window(taps, count);
        for (int i = 0; i < taps - 1; ++i)
            window.push_copy(segment.source < 0 ? nullptr : states.slots[segment.source] + i * channels + first);
        for (int draft = 0; draft < segment.replays; ++draft) window.push_copy(log_row(states, segment, draft) + first);
        const auto step = [&](int row) {
            window.push(x[row] + first);
            context.isa.convolve(window.inputs(), taps, weights.data + first, channels, out[row] + first, count);
        };
        for (int token = 0; token < segment.tokens; ++token) step(segment.first_row + token);
        for (int i = 0; i < taps - 1; ++i)
            std::copy_n(window.inputs()[i + 1], count, states.slots[segment.target] + i * channels + first);
        for (int draft = 0; draft < segment.drafts; ++draft) {
            const int row = segment.first_row + segment.tokens + draft;
            step(row);
            std::copy_n(x[row] + first, count, log_row(states, segment, draft) + first);
        }
    };
    for_each_part(context, checked_chains(states, x.rows), ceil_div(channels, kChannelsPerTask), run);
}

void delta_rule(Context& context, const States& states, const DeltaHeads& heads, const float* rates,
                const float* biases, Rows<const float> qkv, Rows<const float> b, Rows<const float> a, Rows<float> out) {
    const int keys = heads.key_heads * heads.key_dim, values = heads.value_heads * heads.value_dim;
    require(keys > 0 && values > 0 && heads.value_heads % heads.key_heads == 0 && heads.key_dim % 16 == 0 &&
                heads.key_dim <= kMaxStateRows && heads.value_dim % kStateColumns == 0 &&
                (!heads.decays_by_channel || heads.key_heads == heads.value_heads),
            "the delta rule's sizes are not supported");
    require(qkv.cols == 2 * keys + values && out.has_shape(qkv.rows, values) &&
                b.has_shape(qkv.rows, heads.value_heads) && a.has_shape(qkv.rows, heads.value_heads * heads.decays()) &&
                states.slots.cols == heads.key_dim * values &&
                states.logs.cols == values + heads.value_heads * (heads.key_dim + heads.decays()),
            "the operands do not fit the delta rule");
    const std::vector<Chain> chains = checked_chains(states, qkv.rows);
    const DeltaRule rule(context, states, heads, qkv, out);
    const int work = (heads.decays_by_channel ? 64 : 2) * heads.key_dim;
    for_each_row(context, int64_t{qkv.rows} * heads.key_heads, work, [&](int64_t task) {
        const int row = task / heads.key_heads;
        rule.prepare(row, task % heads.key_heads, rates, biases, b[row], a[row]);
    });
    context.pool.label("delta rule", chains.size() * states.slots.cols * sizeof(float));
    for_each_part(context, chains, rule.parts(), [&](const Segment& segment, int part) { rule.run(segment, part); });
    for (const Chain& chain : chains) rule.log_keys_and_decays(chain.back());
}

}  // namespace hm
