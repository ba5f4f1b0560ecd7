#pragma once

#include <functional>

#include "support/cases.hpp"

namespace retape::test {

/// A case's inputs in the dtype under test, the same on every call.
Tensors inputs_of(const Case& entry, DType dtype, Device device);

struct Evaluation {
  Tensors outputs;
  Tensors upstream;   // one for each output; undefined where that is not floating
  Tensors gradients;  // one for each input; undefined where that takes none

  /// The outputs, then the gradients.
  Tensors results() const;
};

/// Runs both passes under a random upstream gradient, which every dtype holds exactly and `arrange` may lay out anew.
Evaluation evaluate(const Function& function, const Tensors& inputs,
                    const std::function<Tensor(const Tensor&)>& arrange = {});

/// Applies `change` to each input's values, and keeps whether it requires a gradient.
Tensors changed(const Tensors& inputs, const std::function<Tensor(const Tensor&)>& change);

}  // namespace retape::test
