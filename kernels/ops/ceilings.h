// What this machine can do at best, on all of the pool's threads.
#pragma once

#include "ops/context.h"

namespace hm {

// It keeps its buffer, so that it can be run again and again, in turn with the work that it is compared to.
class BandwidthProbe {
public:
    BandwidthProbe(Context& context, size_t bytes);

    // Bytes a second, in the best of several ways of reading.
    double measure(Context& context) const;

private:
    const int64_t pieces_;
    const std::shared_ptr<uint8_t> buffer_;
};

// Multiply-adds a second.
double int8_rate(Context& context);

}  // namespace hm
