#pragma once

// Where the queries are too few to fill the device, several blocks each take a part of the keys.

#include <optional>
#include <retape/backends/gpu/attention/views.hpp>

namespace retape::detail::gpu {

struct alignas(8) MaxAndSum {
  float max, sum;
};

/// What one part of the keys gives each query: [parts, batch, heads, queries], and for `out` also [dim].
struct Partials {
  float* out = nullptr;
  MaxAndSum* max_and_sum = nullptr;
  std::int64_t queries = 0;
};

/// The scratch of a forward pass. One part needs none, and writes the results itself.
class KeyParts {
 public:
  KeyParts(const AttentionArgs& args, int parts);

  const Partials& partials() const { return partials_; }
  /// Writes the output and the statistics.
  void combine(const AttentionArgs& args) const;

 private:
  int parts_;
  std::optional<Buffer> scratch_;
  Partials partials_;
};

}  // namespace retape::detail::gpu
