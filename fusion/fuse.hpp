#pragma once

#include <retape/core/modes.hpp>

namespace retape {

/// While it lives, this thread's elementwise ops and reductions are fused into few kernels, in both passes. The CPU
/// fuses only large tensors. Whatever is not fused runs as usual. See docs/fusion.md.
class [[nodiscard]] Fuse {
 public:
  explicit Fuse(bool enabled = true) : mode_(detail::modes().fuse, enabled) {}
  /// Runs what is still pending.
  ~Fuse();
  Fuse(const Fuse&) = delete;
  Fuse& operator=(const Fuse&) = delete;

 private:
  detail::ScopedValue<bool> mode_;
};

}  // namespace retape
