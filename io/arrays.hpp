#pragma once

// Files that hold one array. Each is read into a new CPU tensor; integer types that are not dtypes are widened.

#include <filesystem>
#include <retape/core/tensor.hpp>

namespace retape::io {

/// NumPy's .npy, in either byte order and either memory order.
Tensor read_npy(const std::filesystem::path& path);
/// NumPy has no bf16, so that dtype is refused. Replaces the file in one step, as write_file does.
void write_npy(const std::filesystem::path& path, const Tensor& x);

/// The IDX format of MNIST, gzipped or not.
Tensor read_idx(const std::filesystem::path& path);

}  // namespace retape::io
