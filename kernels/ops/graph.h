// The CPU device's captured graph: a list of ops bound to fixed buffers, replayed with no Python in between.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ops/context.h"

namespace hm {

class Graph {
public:
    explicit Graph(std::shared_ptr<Context> context) : context_(std::move(context)) {}

    // An op owns whatever keeps its operands alive.
    void add(const char* name, std::function<void(Context&)> op) { ops_.emplace_back(name, std::move(op)); }

    void replay() {
        Pool::Lease lease(context_->pool);
        for (const auto& [name, op] : ops_) {
            context_->pool.label(name);
            op(*context_);
        }
        context_->pool.label("between steps");
    }

private:
    std::shared_ptr<Context> context_;
    std::vector<std::pair<const char*, std::function<void(Context&)>>> ops_;
};

}  // namespace hm
