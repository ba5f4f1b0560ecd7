#pragma once

#include <cstddef>
#include <functional>
#include <retape/core/tensor.hpp>
#include <string_view>
#include <vector>

namespace retape {
namespace detail {
struct Record;
class Playback;
class RecordedInput;
}  // namespace detail

/// What a backward function works with. Inputs, outputs and saved tensors are numbered as they were recorded.
class Backward {
 public:
  /// The gradient of an output, with any strides; zeros if that output was not used. Never write to it.
  const Tensor& grad(std::size_t output = 0);
  bool has_grad(std::size_t output) const;
  /// Throws if the tensor was written to after it was saved.
  const Tensor& saved(std::size_t index) const;
  /// Like saved(), but moves the tensor out of the record, or copies it if the graph is retained. So a buffer that only
  /// the record holds can be overwritten, and given as a gradient without a copy.
  Tensor take_saved(std::size_t index);

  /// Every input that is needed must be given a gradient, or have its accumulator taken.
  bool needs(std::size_t input) const;
  /// The gradient must have the input's shape, dtype and device. One that is not needed is dropped.
  void give(std::size_t input, Tensor gradient);
  /// The contiguous sum of the input's gradients so far, if it is safe to add to in place; otherwise undefined. If it
  /// is defined, add this op's gradient to it and do not call give(). That saves a pass over memory.
  Tensor accumulator(std::size_t input);

  /// Whether this pass was asked to create_graph. Ops then record, and grad() and saved() come with their history.
  bool creates_graph() const;
  /// Gives every input its gradient by differentiating `twin`, which computes the outputs with ordinary ops.
  /// `values` holds the values of the inputs, in order, and then any constants that the twin takes. An undefined value
  /// stands for zeros if that input requires a gradient, which suits an input that no gradient depends on.
  void differentiate(const std::vector<Tensor>& values,
                     const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& twin);

 private:
  friend class detail::Playback;
  friend class detail::RecordedInput;
  Backward(detail::Playback& playback, std::shared_ptr<detail::Record> record, std::vector<Tensor> gradients);

  detail::Playback& playback_;
  std::shared_ptr<detail::Record> record_;
  std::vector<Tensor> gradients_;
  std::vector<Tensor> saved_with_history_;
  std::vector<bool> served_;
};

struct RecordOptions {
  /// Promises that, whenever creates_graph() holds, the backward function computes with recorded ops alone.
  /// Without this promise, a pass with create_graph throws.
  bool higher_order = false;
};

/// Puts an op on the tape, if any input requires a gradient. Built-in ops and users' ops both end with this call.
/// The outputs must be new tensors without a history. Under NoGrad this records nothing. Any list may hold undefined
/// tensors. `backward` captures no Tensor: list those in `saved`, which is checked for writes and may hold outputs.
void record(std::string_view name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
            const std::vector<Tensor>& saved, std::function<void(Backward&)> backward,
            const RecordOptions& options = {});

/// Whether record() would want a gradient for x: false for an undefined x and under NoGrad.
bool needs_grad(const Tensor& x);

}  // namespace retape
