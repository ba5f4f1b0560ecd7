#pragma once

// An op whose input is channels-last gives a channels-last result, so that one permute serves a whole network.
//
// Programs may rely on results being contiguous, though. So where retape chose the order, the storage tracks the user's
// views, and "settles" them: it moves them all to a contiguous copy as soon as the order would be observable. That is
// at data(), or at a reshape that is a view only in contiguous order. Tensors that ops have saved stay on the old
// memory, unchanged.

#include <retape/core/raw.hpp>

namespace retape::detail {

/// Whether x is [batch, channels, ...] with one or two more axes, and its channels are adjacent in memory.
bool is_channels_last(const Tensor& x);
Shape channels_last_strides(const Shape& shape);
/// Sizes or strides, with their axes in this order.
Shape permuted(const Shape& values, const Shape& order);
/// Starts to track the views of a new result, which must have channels_last_strides() and fill its storage.
Tensor with_chosen_order(Tensor x);
/// new_tensor() in channels-last order.
Tensor empty_channels_last(const Shape& shape, const TensorOptions& options, std::shared_ptr<Recipe> recipe = nullptr);
/// x itself if it is channels-last without gaps, else such a copy.
Tensor raw_channels_last(const Tensor& x);

// These hide the order from the user. For a tensor whose order retape did not choose, they do nothing.

/// Call for each result that may be a view of `base`. record() does.
void note_view(const Tensor& base, const Tensor& view);
/// Moves x and the other views of its storage to contiguous order.
void settle_order(const Tensor& x);
/// Call before the user gets x's address.
void settle_for_address(const Tensor& x);
/// Call before writing to x for the user. A reshape that the contiguous order would have copied must not see the write.
void settle_for_write(const Tensor& x);
/// The strides that x has, or would have after settle_order().
Shape settled_strides(const Tensor& x);

}  // namespace retape::detail
