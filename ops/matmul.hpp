#pragma once

#include <retape/core/tensor.hpp>

namespace retape {

/// The product over the last two axes; the others broadcast. A vector acts as a row on the left, a column on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x [..., in] times the transpose of weight [out, in], plus bias [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace retape
