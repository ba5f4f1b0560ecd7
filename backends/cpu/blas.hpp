#pragma once

#include <cstdint>

namespace retape::detail::cpu {

/// Element (i, j) lies at data[i * stride + j], or if transposed at data[j * stride + i].
template <class T>
struct Matrix {
  const T* data = nullptr;
  std::int64_t stride = 0;
  bool transposed = false;
};

/// c [m, n] = alpha a [m, k] b [k, n] + beta c, with no size 0. With beta 0, c is not read.
/// It uses all threads, or inside parallel_for only the calling one.
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, float alpha, Matrix<float> a, Matrix<float> b, float beta,
          float* c, std::int64_t c_stride);
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, double alpha, Matrix<double> a, Matrix<double> b, double beta,
          double* c, std::int64_t c_stride);

}  // namespace retape::detail::cpu
