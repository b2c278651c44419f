#include "ops/experts.h"

#include <numeric>

#include "ops/linear.h"
#include "runtime/stopwatch.h"

namespace hm {
namespace {

// Some of the (token, choice) pairs that chose one expert: as many as one kernel call takes, sharing one read of it.
struct Group {
    int expert, first, count;
};

// The pairs sorted by expert, and cut into groups.
struct Routing {
    std::vector<int> token;
    std::vector<float> weight;
    std::vector<Group> groups;

    int usual_count() const { return token.size() / groups.size(); }

    explicit Routing(const ExpertRequest& request) {
        const ExpertLayer& layer = *request.layer;
        const int experts = layer.gate->count, pairs = request.ids.rows * request.ids.cols;
        std::vector<int> starts(experts + 1);
        for (int pair = 0; pair < pairs; ++pair) {
            const size_t id = request.ids.data[pair];
            require(id < layer.slots.size(), "an expert id is out of range");
            layer.uses[id].fetch_add(1, std::memory_order_relaxed);
            if (layer.slots[id] >= 0) ++starts[layer.slots[id] + 1];
        }
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        for (int expert = 0; expert < experts; ++expert) {
            const Split split = split_tokens(starts[expert + 1] - starts[expert]);
            for (int part = 0; part < split.parts; ++part)
                groups.push_back({expert, starts[expert] + split.begin(part), split.end(part) - split.begin(part)});
        }
        token.resize(starts.back());
        weight.resize(starts.back());
        for (int pair = 0; pair < pairs; ++pair) {
            const int expert = layer.slots[request.ids.data[pair]];
            if (expert < 0) continue;
            const int place = starts[expert]++;
            token[place] = pair / request.ids.cols;
            weight[place] = request.weights.data[pair];
        }
    }
};

// One of a layer's three stacks, with its kernel and its biases.
class StackJobs {
public:
    StackJobs(const Context& context, const Matrix& matrix, const std::vector<float>& biases)
        : isa_(context.isa), multiply_(matmul_for(context, matrix).multiply), matrix_(matrix), biases_(biases) {}

    // Multiplies `tiles` tiles of the group's expert, from number `tile` on.
    void run(int node, const Group& group, const void* const* inputs, int tile, int tiles, const uint8_t* next,
             JobSums& sums) const {
        const uint8_t* own = matrix_.tile(node, group.expert, tile);
        multiply_({own, next, matrix_.cols, inputs, group.count, sums[0], sums.stride, tiles, matrix_.tile_bytes});
        if (biases_.empty()) return;
        const float* bias = &biases_[size_t{1} * group.expert * matrix_.rows + tile * kTileRows];
        for (int t = 0; t < group.count; ++t) isa_.blend(sums[t], 1, bias, 1, tiles * kTileRows);
    }

private:
    const Isa& isa_;
    const decltype(Matmul::multiply) multiply_;
    const Matrix& matrix_;
    const std::vector<float>& biases_;
};

// middle[pair] = the activation of gate x and up x. A task is a run of tiles for one group.
void gate_and_up(Context& context, const ExpertRequest& request, const Routing& routing, Rows<float> middle) {
    const ExpertLayer& layer = *request.layer;
    const Matrix &gate = *layer.gate, &up = *layer.up;
    const StackJobs gate_jobs(context, gate, layer.biases[0]), up_jobs(context, up, layer.biases[1]);
    const Encoded for_gate = encode_for(context, gate, request.hidden, context.encoded[0]);
    const Encoded for_up = matmul_for(context, up).encoder == matmul_for(context, gate).encoder
                               ? for_gate
                               : encode_for(context, up, request.hidden, context.encoded[1]);
    const Runs runs(context, gate, routing.groups.size(), routing.usual_count(), 16);
    context.pool.for_each_on_nodes(
        [&](int node) { return runs.tasks(node); },
        [&](int node, int64_t task) {
            const int64_t parts = runs.count(node), after = runs.after(node, task);
            const Group& group = routing.groups[task / parts];
            const auto [expert, first, count] = group;
            const Range run = runs.run(node, task % parts);
            const void *gate_inputs[kMaxTileTokens], *up_inputs[kMaxTileTokens];
            for (int t = 0; t < count; ++t) {
                gate_inputs[t] = for_gate[routing.token[first + t]];
                up_inputs[t] = for_up[routing.token[first + t]];
            }
            JobSums gate_sums(count), up_sums(count);
            for (int tile = run.begin, tiles; tile < run.end; tile += tiles) {
                tiles = gate_sums.tiles(tile, run);
                const uint8_t* next = tile + tiles < run.end ? gate.tile(node, expert, tile + tiles)
                                                             : gate.tile(node, routing.groups[after / parts].expert,
                                                                         runs.run(node, after % parts).begin);
                gate_jobs.run(node, group, gate_inputs, tile, tiles, up.tile(node, expert, tile), gate_sums);
                up_jobs.run(node, group, up_inputs, tile, tiles, next, up_sums);
                for (int t = 0; t < count; ++t)
                    context.isa.swiglu(layer.activation, gate_sums[t], up_sums[t], middle[first + t] + tile * kTileRows,
                                       tiles * kTileRows);
            }
        });
}

// A task owns a run of output tiles across all the experts, so nothing is reduced between threads and each token's
// terms are added in the same order in any batch.
void down_and_sum(Context& context, const ExpertRequest& request, const Routing& routing, Rows<const float> middle) {
    const Matrix& down = *request.layer->down;
    const StackJobs jobs(context, down, request.layer->biases[2]);
    const Encoded encoded = encode_for(context, down, middle, context.encoded[0]);
    const Runs runs(context, down, 1, routing.usual_count(), 8);
    const int tokens = request.out.rows;
    context.pool.for_each_on_nodes(
        [&](int node) { return runs.tasks(node); },
        [&](int node, int64_t task) {
            const auto [begin, end] = runs.run(node, task);
            const int width = (end - begin) * kTileRows;
            // Summed apart from `out`, whose rows are often a multiple of 4 kB apart and would share a few cache sets.
            thread_local Scratch scratch;
            const Rows<float> totals{scratch.get<float>(size_t{1} * tokens * width), tokens, width};
            std::fill(totals[0], totals[tokens], 0.f);
            const void* inputs[kMaxTileTokens];
            for (size_t g = 0; g < routing.groups.size(); ++g) {
                const auto [expert, first, count] = routing.groups[g];
                const uint8_t* after =
                    g + 1 < routing.groups.size()
                        ? down.tile(node, routing.groups[g + 1].expert, begin)
                        : down.tile(node, routing.groups[0].expert, runs.run(node, runs.after(node, task)).begin);
                for (int t = 0; t < count; ++t) inputs[t] = encoded[first + t];
                JobSums sums(count);
                for (int tile = begin, tiles; tile < end; tile += tiles) {
                    tiles = sums.tiles(tile, {begin, end});
                    const uint8_t* next = tile + tiles < end ? down.tile(node, expert, tile + tiles) : after;
                    jobs.run(node, routing.groups[g], inputs, tile, tiles, next, sums);
                    for (int t = 0; t < count; ++t)
                        context.isa.blend(totals[routing.token[first + t]] + (tile - begin) * kTileRows, 1, sums[t],
                                          routing.weight[first + t], tiles * kTileRows);
                }
            }
            for (int t = 0; t < tokens; ++t) std::copy_n(totals[t], width, request.out[t] + begin * kTileRows);
        });
}

}  // namespace

ExpertLayer::ExpertLayer(std::shared_ptr<Matrix> gates, std::shared_ptr<Matrix> ups, std::shared_ptr<Matrix> downs,
                         int first_expert, std::optional<int> total, Swiglu form)
    : first(first_expert),
      activation(form),
      gate(std::move(gates)),
      up(std::move(ups)),
      down(std::move(downs)),
      uses(total.value_or(gate->count)),
      slots(uses.size(), -1) {
    require(first >= 0 && size_t{1} * first + gate->count <= slots.size(), "the stacks lie outside the layer");
    leave_out({});
    require(up->count == gate->count && up->rows == gate->rows && up->cols == gate->cols &&
                down->count == gate->count && down->rows == gate->cols && down->cols == gate->rows,
            "gate, up and down do not fit together");
    require(gate->rows % kTileRows == 0 && gate->cols % kTileRows == 0, "an expert's sizes must be multiples of 16");
    require(gate->input_range.scale == 0 && up->input_range.scale == 0, "experts take dynamic W8A8 only");
}

void ExpertLayer::set_biases(int stack, const float* values, size_t count) {
    require(0 <= stack && stack < 3 && count == size_t{1} * gate->count * (stack < 2 ? gate : down)->rows,
            "the biases do not fit the stack");
    biases[stack].assign(values, values + count);
}

void ExpertLayer::leave_out(const std::vector<int>& experts) {
    std::iota(slots.begin() + first, slots.begin() + first + gate->count, 0);
    for (const int expert : experts) slots.at(expert) = -1;
}

void Mailbox::wait(Context& context) {
    const ExpertRequest request = std::exchange(request_, {});
    require(request.layer, "wait without a submit");
    const int tokens = request.hidden.rows, choices = request.ids.cols, width = request.layer->gate->rows;
    require(request.ids.rows == tokens && request.weights.has_shape(tokens, choices) &&
                request.out.has_shape(tokens, request.layer->down->rows),
            "the request's buffers do not fit together");
    require(tokens > 0 && choices > 0, "the request is empty");
    const Stopwatch clock;
    const Routing routing(request);
    const int pairs = routing.token.size();
    if (pairs == 0) return std::fill(request.out[0], request.out[tokens], 0.f);
    const Rows<float> middle{context.floats.get<float>(size_t{1} * pairs * width), pairs, width};
    gate_and_up(context, request, routing, middle);
    down_and_sum(context, request, routing, middle);
    seconds += clock.seconds();
    const ExpertLayer& layer = *request.layer;
    const int64_t expert_bytes = (layer.gate->bytes() + layer.up->bytes() + layer.down->bytes()) / layer.gate->count;
    int previous = -1;
    for (const Group& group : routing.groups) {
        if (group.expert != previous) bytes += expert_bytes;  // an expert's later groups find it in the cache
        previous = group.expert;
    }
}

}  // namespace hm
