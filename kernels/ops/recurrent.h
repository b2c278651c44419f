// The ops of recurrent layers, which keep a state of a fixed size for each sequence in place of a KV cache.
//
// They go token by token in float32, so a result does not depend on chunks, batches or threads.
#pragma once

#include "ops/context.h"

namespace hm {

constexpr int kMaxDrafts = 15;
constexpr int kMaxTaps = 16;
constexpr int kMaxStateRows = 256;

// One row of the step's table, which `Segment` in devices/step.py explains.
struct Segment {
    int32_t first_row, tokens, drafts, source, target, log, replays;
};

struct States {
    Rows<float> slots;  // one state a row
    Rows<float> logs;   // kMaxDrafts rows for each log, and in each row what replaying one draft needs
    Rows<const int32_t> segments;
};

// out = silu of a causal convolution of each channel with its own taps. `weights` is [taps, channels], and the last
// tap is the token itself. A state is the last taps - 1 inputs, and a log's row is one input.
void causal_conv(Context& context, const States& states, Rows<const float> weights, Rows<const float> x,
                 Rows<float> out);

struct DeltaHeads {
    int key_heads, value_heads, key_dim, value_dim;
    bool is_tiled;                   // value head h has key head h % key_heads; else neighbours share one
    bool decays_by_channel = false;  // each row of a state has its own decay
    float lower_bound = 0;

    int decays() const { return decays_by_channel ? key_dim : 1; }  // of a value head
};

// The gated delta rule. Each value head has a state S of [key_dim, value_dim], and for each token
//
//   S = decay S;   S += key^T beta (value - key S);   out = query S / sqrt(key_dim)
//
// where queries and keys are scaled to length 1, beta = sigmoid(b), and decay = exp(rate * softplus(a + bias)).
// With a lower bound, decay = exp(lower_bound * sigmoid(-rate * (a + bias))).
// `qkv` has all queries, then all keys, then all values. `rates` has one value for each value head, and `biases` one
// for each decay.
//
// A state is held as [value heads, blocks, key_dim, kStateColumns]. A log's row has, for each value head, the key, the
// update that multiplies it, and the decays.
void delta_rule(Context& context, const States& states, const DeltaHeads& heads, const float* rates,
                const float* biases, Rows<const float> qkv, Rows<const float> b, Rows<const float> a, Rows<float> out);

}  // namespace hm
