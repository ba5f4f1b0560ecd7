#pragma once

#include <optional>

#include "catalogue.hpp"

namespace tool {

/// What the command line asks for.
struct Request {
  std::string op;
  std::vector<std::string> suites, shapes;
  std::string dtype, sweep;
  retape::compare::Settings settings;
  bool forward_only = false;
};

/// "--kv-heads" for "kv_heads".
std::string flag_of(std::string setting);

/// The cases to run. Throws ValueError for a request that contradicts itself or that would be partly ignored.
std::vector<Spec> plan(const Request& request, retape::Device device);

/// A case on the tensors of a safetensors file.
struct FileCase {
  Spec spec;
  Tensors inputs;
  Tensors upstream;  // empty if the file has none
};
FileCase read_case(const Request& request, const std::string& path, retape::Device device);
retape::compare::Case make_case(const FileCase& file);
/// Runs the fused op once, and writes its outputs and, given an upstream gradient, those of its inputs.
void save_results(const FileCase& file, const std::string& path);

}  // namespace tool
