#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace vision {

struct Options {
  std::string model;
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> steps;
  std::uint64_t seed = 1;
  std::string device;
  std::string json;
};

void train(const Options& options);

}  // namespace vision
