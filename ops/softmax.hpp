#pragma once

#include <retape/core/tensor.hpp>

namespace retape {

/// Fastest along the last axis. A row that holds only -inf gives NaN.
Tensor softmax(const Tensor& x, int axis = -1);
Tensor log_softmax(const Tensor& x, int axis = -1);

namespace naive {
Tensor softmax(const Tensor& x, int axis = -1);
Tensor log_softmax(const Tensor& x, int axis = -1);
}  // namespace naive

}  // namespace retape
