#pragma once

// The forward norms for the widths that small models use. Latency rules there, so one warp takes a row straight into
// its registers, with all its loads in flight at once and no barrier.

#include <retape/backends/gpu/rows/norm.hpp>

namespace retape::detail::gpu {

inline constexpr int kNarrowWidth = 1024;
inline constexpr int kNarrowBlock = 128;

template <class T, bool kCentered>
bool is_narrow(const Norm<T, kCentered>& norm, std::int64_t rows, std::int64_t width) {
  // Over several waves, rows that leave half of a warp's registers idle keep too few bytes in flight.
  if (width <= kNarrowWidth / 2 && rows > 16 * std::int64_t{properties().multiprocessors}) return false;
  const bool same_dtype = sizeof(T) == 4 || !(norm.gain.weight.wide || norm.bias.wide);
  return width <= kNarrowWidth && width % kPackSize<T> == 0 && same_dtype && norm.is_aligned_otherwise() &&
         norm.inputs[0].has_aligned_rows() && norm.inputs[1].has_aligned_rows() && norm.out.has_aligned_rows();
}

template <class T, bool kCentered>
__global__ void __launch_bounds__(kNarrowBlock)
    narrow_norm_kernel(const Norm<T, kCentered> norm, std::int64_t rows, int width) {
  constexpr int kSize = kPackSize<T>;
  constexpr int kPacks = kNarrowWidth / kWarpSize / kSize;
  using Row = std::array<Pack<T>, kPacks>;
  const auto each_pack = [&](const auto& function) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k)
      if (const int column = (k * kWarpSize + lane_id()) * kSize; column < width) function(k, column);
  };
  const auto load = [&](const void* start) {
    Row row{};
    if (start != nullptr)
      each_pack([&](int k, int column) { row[k] = load_pack<kSize>(static_cast<const T*>(start) + column); });
    return row;
  };
  const auto store = [&](const Matrix<T>& to, std::int64_t row, int column, const auto& value_of) {
    Floats<kSize> values;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = value_of(i);
    const Pack<T> pack = Pack<T>::from(values);
    store_pack(to.data + row * to.stride + column, pack);
    return pack;
  };

  await_previous_kernel();
  const std::int64_t row = grid_thread() / kWarpSize;
  if (row >= rows) return;
  Row x = load(norm.inputs[0].data + row * norm.inputs[0].stride);
  if (norm.sum.data != nullptr) {
    const Row residual = load(norm.inputs[1].data + row * norm.inputs[1].stride);
    each_pack([&](int k, int column) {
      x[k] = store(norm.sum, row, column, [&](int i) { return x[k][i] + residual[k][i]; });
    });
  }
  const Row weight = load(norm.gain.weight.data);
  const Row bias = load(kCentered ? norm.bias.data : nullptr);
  const auto mean_of = [&](const auto& function) {
    float sums[2] = {};
    each_pack([&](int k, int) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i % 2] += function(x[k][i]);
    });
    return warp_reduce(sums[0] + sums[1], Sum{}) * norm.inverse_width;
  };

  float mean = 0;
  if constexpr (kCentered) {
    const float pivot = shuffle(x[0][0], 0);  // keeps the sum small when the mean is not
    mean = pivot + mean_of([&](float value) { return value - pivot; });
  }
  const float rstd = fast_rsqrt(mean_of([&](float value) { return (value - mean) * (value - mean); }) + norm.eps);
  each_pack([&](int k, int column) {
    store(norm.out, row, column, [&](int i) {
      const float scaled = (x[k][i] - mean) * rstd * (weight[k][i] + norm.gain.offset);
      return kCentered ? scaled + bias[k][i] : scaled;
    });
  });
  if (norm.rstds != nullptr && lane_id() == 0) {
    norm.rstds[row] = rstd;
    if (kCentered) norm.means[row] = mean;
  }
}

}  // namespace retape::detail::gpu
