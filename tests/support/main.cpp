#if RETAPE_CATCH_MAJOR >= 3
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#endif

#include <cstdlib>
#include <iostream>
#include <retape/core/allocator.hpp>
#include <string_view>

#include "support/test.hpp"

namespace {
bool gpu_wanted() {
  const char* name = std::getenv("RETAPE_TEST_DEVICE");
  return name != nullptr && std::string_view(name) == "gpu";
}
}  // namespace

retape::Device retape::test::device() { return gpu_wanted() ? Device::best() : Device::cpu(); }

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  if (gpu_wanted() && !retape::Device::best().is_gpu()) {
    std::cout << "skipped: there is no GPU\n";
    return kSkipped;
  }
  retape::detail::allocator_faults().poison = true;
  Catch::Session session;
#if RETAPE_CATCH_MAJOR >= 3
  session.configData().allowZeroTests = true;
#endif
  // Catch2 returns the number of failures, which could equal kSkipped.
  return session.run(argc, argv) == 0 ? 0 : 1;
}
