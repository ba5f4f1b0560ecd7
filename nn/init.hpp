#pragma once

#include <functional>
#include <retape/core/tensor.hpp>

namespace retape::nn {

/// Fills a tensor in place, on its own device. Pass one to a layer, or call it: `init::normal(0, 0.02)(weight)`.
using Initializer = std::function<void(const Tensor&)>;

namespace init {

Initializer constant(double value);
Initializer uniform(double low, double high);
Initializer normal(double mean = 0, double deviation = 1);

// These read the fans from a weight of shape [out, in, ...].
/// Deviation sqrt(2 / fan_in), for layers before a ReLU.
Initializer kaiming_normal();
/// Within sqrt(6 / (fan_in + fan_out)).
Initializer xavier_uniform();

}  // namespace init
}  // namespace retape::nn
