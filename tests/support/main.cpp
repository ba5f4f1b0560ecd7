#if RETAPE_CATCH_MAJOR >= 3
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#endif

#include <dlfcn.h>

#include <cstdlib>
#include <iostream>
#include <retape/core/allocator.hpp>
#include <string>

#include "support/test.hpp"

namespace {

/// cpu, gpu, or the name of a module from tests/emulator/.
std::string wanted_device() {
  const char* name = std::getenv("RETAPE_TEST_DEVICE");
  return name != nullptr ? name : "cpu";
}

bool install_emulator(const std::string& name) {
  void* module = dlopen(("lib" + name + ".so").c_str(), RTLD_NOW);
  void* install = module != nullptr ? dlsym(module, "retape_install_emulator") : nullptr;
  if (install != nullptr) reinterpret_cast<void (*)()>(install)();
  return install != nullptr;
}

}  // namespace

retape::Device retape::test::device() { return wanted_device() == "cpu" ? Device::cpu() : Device::best(); }

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  const std::string wanted = wanted_device();
  if (wanted != "cpu" && wanted != "gpu" && !install_emulator(wanted)) {
    std::cout << "RETAPE_TEST_DEVICE is not cpu, gpu or an emulator that has been built: " << dlerror() << '\n';
    return 1;
  }
  if (wanted == "gpu" && !retape::Device::best().is_gpu()) {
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
