// The routed experts of one layer, and the mailbox through which a device reaches them.
#pragma once

#include <optional>

#include "ops/matrix.h"

namespace hm {

struct ExpertLayer {
    // The stacks may be one rank's share: the experts from `first` on, of `total`.
    ExpertLayer(std::shared_ptr<Matrix> gate, std::shared_ptr<Matrix> up, std::shared_ptr<Matrix> down, int first = 0,
                std::optional<int> total = {}, Swiglu activation = {});
    ExpertLayer(const ExpertLayer&) = delete;

    // From now on the given experts, and no others of the stacks, are computed elsewhere. Call it between steps.
    void leave_out(const std::vector<int>& experts);

    // For one stack, in the order gate, up, down: a bias for each of its rows.
    void set_biases(int stack, const float* values, size_t count);

    const int first;
    const Swiglu activation;
    std::vector<float> biases[3];                    // empty where there are none
    std::shared_ptr<Matrix> gate, up, down;          // stacks of [I, H], [I, H] and [H, I]
    mutable std::vector<std::atomic<int64_t>> uses;  // tokens so far, by expert; any thread may read them
    std::vector<int> slots;  // each expert's index in the stacks; -1 if it is computed elsewhere
};

// out[t] = sum over j of weights[t][j] * expert ids[t][j] applied to hidden[t], added in order of expert id.
struct ExpertRequest {
    const ExpertLayer* layer;
    Rows<const float> hidden;   // [T, H]
    Rows<const int32_t> ids;    // [T, k]
    Rows<const float> weights;  // [T, k]
    Rows<float> out;            // [T, H]
};

// Holds one request. Its buffers belong to the experts from submit until wait returns. On the CPU device one pool is
// both sides, so the work happens inside wait: a model that reads early or reuses a buffer goes wrong here as it would
// beside a card.
class Mailbox {
public:
    // Replaces a request that a failed step left behind.
    void submit(const ExpertRequest& request) { request_ = request; }
    void wait(Context& context);

    // For all requests so far: their time, and the bytes of the experts that they chose.
    double seconds = 0;
    int64_t bytes = 0;

private:
    ExpertRequest request_{};
};

}  // namespace hm
