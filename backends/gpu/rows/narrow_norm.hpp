#pragma once

// The forward norms for the widths that small models use. Latency rules there, so one warp takes a row straight into
// its registers, with all its loads in flight at once and no barrier.

#include <retape/backends/gpu/rows/norm.hpp>

namespace retape::detail::gpu {

inline constexpr int kNarrowWidth = 1024;
inline constexpr int kNarrowBlock = 128;
inline constexpr int kNarrowStep = 8;  // a lane holds a multiple of this many elements
inline constexpr int kMostHeld = 32;

template <class T, bool kCentered>
bool is_narrow(const Norm<T, kCentered>& norm, std::int64_t rows, std::int64_t width) {
  // Over several waves, short rows keep too few bytes in flight.
  if (width <= kNarrowWidth / 2 && rows > 16 * std::int64_t{properties().multiprocessors}) return false;
  const auto is_plain = [](const ColumnVector& x) { return x.data != nullptr && x.wide == (sizeof(T) == 4); };
  return width <= kNarrowWidth && rows <= kMaxBlocks && is_plain(norm.gain.weight) &&
         (!kCentered || is_plain(norm.bias)) && is_tidy(norm, width);
}

/// A lane holds kHeld elements, of which only the last kNarrowStep may lie beyond the row. It loads others of the row
/// in their place, because masks and branches would double the instructions.
template <class T, bool kCentered, int kHeld>
__global__ void __launch_bounds__(kNarrowBlock)
    narrow_norm_kernel(const Norm<T, kCentered> norm, std::int64_t rows, int width) {
  constexpr int kSize = kPackSize<T>, kPacks = kHeld / kSize;
  using Row = std::array<Pack<T>, kPacks>;
  const auto column = [](int k) { return (k * kWarpSize + lane_id()) * kSize; };
  const auto inside = [&](int k) { return k * kSize < kHeld - kNarrowStep || column(k) < width; };
  const auto load = [&](const void* start) {
    Row row;
#pragma unroll
    for (int k = 0; k < kPacks; ++k)
      row[k] = load_pack<kSize>(static_cast<const T*>(start) + (inside(k) ? column(k) : 0));
    return row;
  };
  const auto store = [&](T* start, const auto& element) {
    Row row;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      Floats<kSize> values;
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = element(k, i);
      row[k] = Pack<T>::from(values);
      if (inside(k)) store_pack(start + column(k), row[k]);
    }
    return row;
  };
  const auto mean_of = [&](const auto& element) {
    float total = 0;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      float sum = element(k, 0);
#pragma unroll
      for (int i = 1; i < kSize; ++i) sum += element(k, i);
      if (inside(k)) total += sum;
    }
    return warp_reduce(total, Sum{}) * norm.inverse_width;
  };

  const unsigned row = blockIdx.x * (kNarrowBlock / kWarpSize) + warp_id();
  await_previous_kernel();
  if (row >= rows) return;
  const auto start_of = [&](const Matrix<T>& matrix) { return matrix.data + row * matrix.stride; };
  Row x = load(start_of(norm.inputs[0]));
  const Row weight = load(norm.gain.weight.data), bias = kCentered ? load(norm.bias.data) : Row{};
  if (norm.sum.data != nullptr) {
    const Row residual = load(start_of(norm.inputs[1]));
    x = store(start_of(norm.sum), [&](int k, int i) { return x[k][i] + residual[k][i]; });
  }

  // The pivot keeps the sum small when the mean is not.
  const float pivot = kCentered ? shuffle(x[0][0], 0) : 0;
  const float gap = kCentered ? mean_of([&](int k, int i) { return x[k][i] - pivot; }) : 0;
  const auto centered = [&](int k, int i) { return x[k][i] - pivot - gap; };
  const float rstd = fast_rsqrt(mean_of([&](int k, int i) { return centered(k, i) * centered(k, i); }) + norm.eps);
  store(start_of(norm.out), [&](int k, int i) {
    const float normed = centered(k, i) * rstd;
    return kCentered ? normed * weight[k][i] + bias[k][i] : normed * (weight[k][i] + norm.gain.offset);
  });
  if (norm.rstds != nullptr && lane_id() == 0) {
    norm.rstds[row] = rstd;
    if (kCentered) norm.means[row] = pivot + gap;
  }
}

template <class T, bool kCentered, int kHeld = kNarrowStep>
void launch_narrow(const Norm<T, kCentered>& norm, std::int64_t rows, int width) {
  const int warp = properties().warp_size;
  if constexpr (kHeld < kMostHeld) {
    if (width > kHeld * warp) return launch_narrow<T, kCentered, kHeld + kNarrowStep>(norm, rows, width);
  }
  context().kernel = "rows-narrow";
  launch(narrow_norm_kernel<T, kCentered, kHeld>,
         {.grid = ceil_div(rows, kNarrowBlock / warp), .block = kNarrowBlock, .early = true}, norm, rows, width);
}

}  // namespace retape::detail::gpu
