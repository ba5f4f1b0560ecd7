#pragma once

// Catch2, version 2 or 3, and the device under test.
// Tag a test [device] if it runs on test::device(), [gpu] if it needs a GPU, and add [large] if it needs gigabytes.

#if RETAPE_CATCH_MAJOR >= 3
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <retape/core/tensor.hpp>
#include <retape/fusion/fuse.hpp>
#include <string>

namespace retape::test {

/// The CPU, or with RETAPE_TEST_DEVICE=gpu the GPU.
Device device();

/// For a case that cannot run here: `return skip("it needs two ranks");`. A case without an assertion counts as
/// skipped.
void skip(const std::string& reason);

/// Fuse, which on the CPU also takes the small tensors that tests use.
class FuseAll {
 public:
  explicit FuseAll(bool enabled = true) : fuse_(enabled) {}

 private:
  detail::ScopedValue<std::int64_t> any_size_{detail::modes().fewest_fused_on_cpu, 0};
  Fuse fuse_;
};

inline auto contains(const std::string& text) {
#if RETAPE_CATCH_MAJOR >= 3
  return Catch::Matchers::ContainsSubstring(text);
#else
  return Catch::Matchers::Contains(text);
#endif
}

/// The message of the E that `action` throws, or "nothing was thrown". Other exceptions pass through.
template <class E = Error, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace retape::test
