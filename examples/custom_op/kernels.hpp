#pragma once

// y = rms_norm(x * silu(gate)) * weight and its gradients, one row at a time, for the CPU and the GPU alike.

#include <cmath>
#include <retape/kernel.hpp>

namespace rk = retape::kernel;

inline constexpr float kEps = 1e-5F;

template <class T>
struct ForwardKernel {
  std::int64_t width;
  const T *x, *gate, *weight;
  T* y;

  RETAPE_KERNEL void operator()(std::int64_t row, int /*part*/) const {
    rk::Pack squares = 0;
    for (std::int64_t i = rk::first_column(); i < width; i += rk::column_step()) {
      const std::int64_t at = row * width + i, left = width - i;
      const rk::Pack g = rk::load(gate + at, left), h = rk::load(x + at, left) * g * rk::sigmoid(g);
      squares += h * h;
      rk::store(y + at, left, h);  // it is still in the cache when the second loop reads it
    }
    const float scale = 1 / sqrtf(rk::row_sum(squares) / static_cast<float>(width) + kEps);
    for (std::int64_t i = rk::first_column(); i < width; i += rk::column_step()) {
      const std::int64_t at = row * width + i, left = width - i;
      rk::store(y + at, left, rk::load(y + at, left) * scale * rk::load(weight + i, left));
    }
  }
};

template <class T>
struct BackwardKernel {
  std::int64_t width;
  const T *x, *gate, *weight, *dy;
  T *dx, *dgate;
  float* dweight;  // [parts, width]: each part adds up its own rows, so that nothing needs to be atomic
  float* gates;    // [parts, width]: the row's sigmoids, which the second loop would otherwise compute again

  RETAPE_KERNEL void operator()(std::int64_t row, int part) const {
    rk::Pack squares = 0, products = 0;
    for (std::int64_t i = rk::first_column(); i < width; i += rk::column_step()) {
      const std::int64_t at = row * width + i, left = width - i;
      const rk::Pack g = rk::load(gate + at, left), open = rk::sigmoid(g), h = rk::load(x + at, left) * g * open;
      rk::store(gates + part * width + i, left, open);
      squares += h * h;
      products += h * rk::load(dy + at, left) * rk::load(weight + i, left);
    }
    const float scale = 1 / sqrtf(rk::row_sum(squares) / static_cast<float>(width) + kEps);
    const float slope = rk::row_sum(products) / static_cast<float>(width) * scale * scale;
    for (std::int64_t i = rk::first_column(); i < width; i += rk::column_step()) {
      const std::int64_t at = row * width + i, left = width - i;
      const rk::Pack value = rk::load(x + at, left), g = rk::load(gate + at, left);
      const rk::Pack open = rk::load(gates + part * width + i, left);
      const rk::Pack upstream = rk::load(dy + at, left), h = value * g * open;
      const rk::Pack dh = (upstream * rk::load(weight + i, left) - h * slope) * scale;
      rk::store(dx + at, left, dh * g * open);
      rk::store(dgate + at, left, dh * value * open * (1 + g * (1 - open)));
      float* sums = dweight + part * width + i;
      rk::store(sums, left, rk::load(sums, left) + upstream * h * scale);
    }
  }
};

/// Queues kernel(row, part) for every row, with a block of threads for each part. Defined in kernels.cu.
template <class Kernel>
void launch_on_gpu(const Kernel& kernel, std::int64_t rows, int parts, void* stream);
