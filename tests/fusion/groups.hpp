#pragma once

#include <retape/core/context.hpp>
#include <set>
#include <string>
#include <vector>

#include "support/test.hpp"

namespace retape::test {

/// Notes the fused kernels that run while it lives.
struct Groups : detail::Observer {
  void group_begins(const detail::FusedGroup& group) override {
    ops.push_back(group.ops);
    sources.insert(group.source);
  }
  std::vector<std::string> ops;
  std::set<std::string> sources;
};

inline TensorOptions here(DType dtype = f32) { return {dtype, device()}; }

}  // namespace retape::test
