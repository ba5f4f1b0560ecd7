#pragma once

#include <retape/nn/module.hpp>
#include <utility>
#include <vector>

namespace retape::detail {

/// Loading in two phases, so that it is all or nothing: staging checks and allocates, and commit() only copies.
class StagedLoad {
 public:
  /// A tied target comes under each of its names.
  void stage(const std::vector<nn::Parameter>& targets, const nn::StateDict& state, const nn::LoadOptions& options);
  void commit() const;

 private:
  std::vector<std::pair<Tensor, Tensor>> copies_;  // target and source
};

}  // namespace retape::detail
