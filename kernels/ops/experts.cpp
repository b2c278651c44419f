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
    std::vector<int> places;  // [tokens, choices]: where each token's pairs are, in order, and then -1

    int usual_count() const { return token.size() / groups.size(); }

    // An expert's later groups find it in the cache.
    int experts_read(Range some) const {
        int count = 0;
        for (int64_t g = some.begin; g < some.end; ++g) count += g == 0 || groups[g].expert != groups[g - 1].expert;
        return count;
    }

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
        groups.reserve(std::min(pairs, experts));
        for (int expert = 0; expert < experts; ++expert) {
            if (starts[expert] == starts[expert + 1]) continue;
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
        places.assign(pairs, -1);
        std::vector<int> placed(request.ids.rows);
        for (size_t place = 0; place < token.size(); ++place)
            places[token[place] * request.ids.cols + placed[token[place]]++] = place;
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

// Calls multiply(node, group, first tile, tiles, the tile to prefetch) so as to cover the stack for some of the groups.
// A task is a run of tiles for one group.
template <class Multiply>
void for_each_job(Context& context, const Matrix& stack, const Routing& routing, Range groups,
                  const Multiply& multiply) {
    constexpr int kLongestRun = 16;
    const Runs runs(context, stack, groups.size(), routing.usual_count(), kLongestRun);
    context.pool.for_each_on_nodes(
        [&](int node) { return runs.tasks(node); },
        [&](int node, int64_t task) {
            const int64_t parts = runs.count(node), after = runs.after(node, task);
            const Group& group = routing.groups[groups.begin + task / parts];
            const Range run = runs.run(node, task % parts);
            const int next_expert = routing.groups[groups.begin + after / parts].expert;
            const uint8_t* next_task = stack.tile(node, next_expert, runs.run(node, after % parts).begin);
            for (int tile = run.begin, tiles; tile < run.end; tile += tiles) {
                tiles = std::min<int64_t>(JobSums::tiles_for(group.count), run.end - tile);
                const uint8_t* next = tile + tiles < run.end ? stack.tile(node, group.expert, tile + tiles) : next_task;
                multiply(node, group, tile, tiles, next);
            }
        });
}

// middle[pair] = the activation of gate x and up x.
void gate_and_up(Context& context, const ExpertRequest& request, const Routing& routing, Rows<float> middle) {
    const ExpertLayer& layer = *request.layer;
    const Matrix &gate = *layer.gate, &up = *layer.up;
    const StackJobs gate_jobs(context, gate, layer.biases[0]), up_jobs(context, up, layer.biases[1]);
    const Encoded for_gate = encode_for(context, gate, request.hidden, context.encoded[0]);
    const Encoded for_up = matmul_for(context, up).encoder == matmul_for(context, gate).encoder
                               ? for_gate
                               : encode_for(context, up, request.hidden, context.encoded[1]);
    const Range all{0, static_cast<int64_t>(routing.groups.size())};
    context.pool.label("experts' gate and up", routing.experts_read(all) * (gate.bytes() + up.bytes()) / gate.count);
    for_each_job(context, gate, routing, all,
                 [&](int node, const Group& group, int tile, int tiles, const uint8_t* next) {
                     const auto [expert, first, count] = group;
                     const void *gate_inputs[kMaxTileTokens], *up_inputs[kMaxTileTokens];
                     for (int t = 0; t < count; ++t) {
                         gate_inputs[t] = for_gate[routing.token[first + t]];
                         up_inputs[t] = for_up[routing.token[first + t]];
                     }
                     JobSums gate_sums(count), up_sums(count);
                     gate_jobs.run(node, group, gate_inputs, tile, tiles, up.tile(node, expert, tile), gate_sums);
                     up_jobs.run(node, group, up_inputs, tile, tiles, next, up_sums);
                     for (int t = 0; t < count; ++t)
                         context.isa.swiglu(layer.activation, gate_sums[t], up_sums[t],
                                            middle[first + t] + tile * kTileRows, tiles * kTileRows);
                 });
}

// The down projections of some groups, and their weighted sums. Each pair's term is kept until all are there, so the
// matmuls can be cut as finely as the threads need, and each token's terms are still added in one order in any batch.
class Wave {
public:
    // It takes groups from `first_group` on, as many as fit in about its share of the caches.
    Wave(Context& context, const ExpertRequest& request, const Routing& routing, int first_group)
        : context_(context), request_(request), routing_(routing), down_(*request.layer->down) {
        constexpr size_t kBytesPerThread = 2 << 20;
        const int64_t most_pairs = kBytesPerThread * context.pool.threads() / (sizeof(float) * down_.rows);
        groups = {first_group, first_group};
        pairs_ = {routing.groups[first_group].first, routing.groups[first_group].first};
        do pairs_.end += routing.groups[groups.end++].count;
        while (pairs_.end < static_cast<int64_t>(routing.token.size()) &&
               pairs_.size() + routing.groups[groups.end].count <= most_pairs);
        for (int node = 0; node < down_.nodes(); ++node) {
            const int stride = (down_.tiles_on(node).size() | 1) * kTileRows;  // odd, to spread over the cache's sets
            float* terms = context.node_floats[node].get<float>(pairs_.size() * stride);
            terms_.push_back({terms, static_cast<int>(pairs_.size()), stride});
        }
    }

    void multiply(const Encoded& middle) const {
        const StackJobs jobs(context_, down_, request_.layer->biases[2]);
        context_.pool.label("experts' down", routing_.experts_read(groups) * down_.bytes() / down_.count);
        for_each_job(context_, down_, routing_, groups,
                     [&](int node, const Group& group, int tile, int tiles, const uint8_t* next) {
                         const void* inputs[kMaxTileTokens];
                         for (int t = 0; t < group.count; ++t) inputs[t] = middle[group.first + t];
                         JobSums sums(group.count);
                         jobs.run(node, group, inputs, tile, tiles, next, sums);
                         for (int t = 0; t < group.count; ++t)
                             std::copy_n(sums[t], tiles * kTileRows, term(node, group.first + t, tile));
                     });
    }

    // A task is a piece of one token's output, on the node that has made its terms.
    void add_up() const {
        constexpr int kPieceTiles = 128;
        const int choices = request_.ids.cols;
        const auto pieces_on = [&](int node) { return ceil_div(down_.tiles_on(node).size(), kPieceTiles); };
        context_.pool.label("experts' sum");
        context_.pool.for_each_on_nodes(
            [&](int node) { return request_.out.rows * pieces_on(node); },
            [&](int node, int64_t task) {
                const int token = task / pieces_on(node);
                const int tile = down_.tiles_on(node).begin + task % pieces_on(node) * kPieceTiles;
                const int width = std::min<int64_t>(kPieceTiles, down_.tiles_on(node).end - tile) * kTileRows;
                float* out = request_.out[token] + tile * kTileRows;
                if (groups.begin == 0) std::fill_n(out, width, 0.f);
                for (int choice = 0; choice < choices; ++choice)
                    if (const int pair = routing_.places[token * choices + choice];
                        pairs_.begin <= pair && pair < pairs_.end)
                        context_.isa.blend(out, 1, term(node, pair, tile), routing_.weight[pair], width);
            });
    }

    Range groups;

private:
    float* term(int node, int pair, int tile) const {
        return terms_[node][pair - pairs_.begin] + (tile - down_.tiles_on(node).begin) * kTileRows;
    }

    Context& context_;
    const ExpertRequest& request_;
    const Routing& routing_;
    const Matrix& down_;
    Range pairs_;
    std::vector<Rows<float>> terms_;  // by node: [the wave's pairs, that node's outputs]
};

void down_and_sum(Context& context, const ExpertRequest& request, const Routing& routing, Rows<const float> middle) {
    const Encoded encoded = encode_for(context, *request.layer->down, middle, context.encoded[0]);
    for (size_t first_group = 0; first_group < routing.groups.size();) {
        const Wave wave(context, request, routing, first_group);
        wave.multiply(encoded);
        wave.add_up();
        first_group = wave.groups.end;
    }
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
    bytes += expert_bytes * routing.experts_read({0, static_cast<int64_t>(routing.groups.size())});
}

}  // namespace hm
