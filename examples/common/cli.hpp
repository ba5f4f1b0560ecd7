#pragma once

// The command line that all programs share. CLI11 compiles slowly, so only main.cpp includes this.

#include <CLI/CLI.hpp>
#include <exception>
#include <functional>
#include <string>

#include "common/report.hpp"

namespace examples {

/// Adds --device; pass what it reads to choose_device().
inline void add_device_option(CLI::App& app, std::string& device) {
  app.add_option("--device", device, "cpu, cuda, hip or cuda:1; the best one present by default");
}

/// A whole main(). `program` declares its options, calls `app.parse(argc, argv)`, works, and returns the exit status.
/// A bad command line exits with 2 and any other error with 1, each after one line.
inline int run(const char* name, const char* description, const std::function<int(CLI::App&)>& program) noexcept {
  try {
    start_logging();
    CLI::App app(description, name);
    app.set_version_flag("--version", RETAPE_VERSION);
    try {
      return program(app);
    } catch (const CLI::Success& request) {
      return app.exit(request);
    } catch (const CLI::ParseError& error) {
      print_error(name, std::string(error.what()) + " (see --help)");
      return 2;
    }
  } catch (const std::exception& error) {
    print_error(name, error.what());
    return 1;
  }
}

}  // namespace examples
