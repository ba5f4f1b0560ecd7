#pragma once

// What modules and optimizers need of a leaf, beyond Tensor's own methods.

#include <functional>
#include <retape/core/tensor.hpp>

namespace retape::detail {

bool is_leaf(const Tensor& x);
/// Gives every handle of a leaf new contents, of any dtype and device, and drops its gradient.
void replace_data(const Tensor& leaf, const Tensor& data);
/// Gives a leaf a contiguous gradient buffer, to which backward passes will add.
void set_grad(const Tensor& leaf, const Tensor& gradient);
/// Whether the leaf's gradient was written to since mark_grad_zeroed().
bool grad_arrived(const Tensor& leaf);
void mark_grad_zeroed(const Tensor& leaf);
/// Called in each backward pass, as soon as no record of that pass is left to add to the leaf's gradient.
void on_grad_ready(const Tensor& leaf, std::function<void()> hook);

}  // namespace retape::detail
