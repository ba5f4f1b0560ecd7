#pragma once

#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {

/// Our own tiles, on any GPU and in any floating dtype.
void portable_gemm(const GemmArgs& args);
/// For a result of a few rows or columns, and many terms. False, with nothing done, for any other.
bool thin_gemm(const GemmArgs& args);
/// Finishes a product from f32 results [parts, m, n] over parts of its terms. It takes a bias or accumulates, not both.
void add_partial_products(const GemmArgs& args, float* partials, std::int64_t parts);
/// In CUDA builds.
void cublas_gemm(const GemmArgs& args);
/// In CUDA builds, for a small result of many terms. False, with nothing done, where cuBLASLt alone would be faster.
bool gemm_with_split_terms(const GemmArgs& args);
/// In CUDA builds, on Hopper. False, with nothing done, where cuBLASLt would be faster.
bool f32_gemm_on_tensor_cores(const GemmArgs& args);
/// In AMD builds, for 16-bit inputs.
void mfma_gemm(const GemmArgs& args);

}  // namespace retape::detail::gpu
