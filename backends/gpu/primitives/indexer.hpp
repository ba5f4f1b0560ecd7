#pragma once

#include <bit>
#include <cstdlib>
#include <retape/backends/gpu/kernel.hpp>
#include <retape/backends/gpu/small_divisor.hpp>
#include <retape/core/interfaces/layout.hpp>

namespace retape::detail::gpu {

/// Divides by multiplying (Granlund and Montgomery, 1994): a GPU has no instruction for division.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::int64_t value) : value_(value), shift_(std::bit_width(static_cast<std::uint64_t>(value - 1))) {
    const auto excess = static_cast<unsigned __int128>((std::uint64_t{1} << shift_) - value);
    magic_ = static_cast<std::uint64_t>((excess << 64) / value) + 1;
  }

  /// Leaves the quotient in x, and returns the remainder.
  __device__ __forceinline__ std::int64_t divide(std::int64_t& x) const {
    const std::int64_t dividend = x;
    x = static_cast<std::int64_t>((__umul64hi(dividend, magic_) + dividend) >> shift_);
    return dividend - x * value_;
  }

 private:
  std::int64_t value_ = 1;
  std::uint64_t magic_ = 1;
  int shift_ = 0;
};

/// A Layout in the form that kernels take. Pass it as RETAPE_GRID_CONSTANT.
template <std::size_t N>
class Indexer {
 public:
  using Offsets = std::array<std::int64_t, N>;

  explicit Indexer(const Layout<N>& layout) : outermost_(layout.rank - 1), strides_(layout.strides) {
    for (int axis = 0; axis <= outermost_; ++axis) count_ *= layout.sizes[axis];
    Offsets reach{};
    for (int axis = 0; axis <= outermost_; ++axis)
      for (std::size_t view = 0; view < N; ++view) reach[view] += layout.sizes[axis] * std::abs(strides_[axis][view]);
    is_small_ = std::max(count_, *std::max_element(reach.begin(), reach.end())) <= INT32_MAX;
    for (int axis = 0; axis < outermost_; ++axis) {
      if (is_small_) small_sizes_[axis] = SmallDivisor(layout.sizes[axis]);
      else sizes_[axis] = Divisor(layout.sizes[axis]);
    }
  }

  constexpr std::int64_t count() const { return count_; }

  /// Arithmetic in 64 bits takes three times the instructions, which would bound a strided copy.
  __device__ __forceinline__ Offsets offsets(std::int64_t index) const {
    return is_small_ ? offsets_in(static_cast<int>(index), small_sizes_) : offsets_in(index, sizes_);
  }

 private:
  template <class Integer, class Divisors>
  __device__ __forceinline__ Offsets offsets_in(Integer index, const Divisors& sizes) const {
    std::array<Integer, N> sums{};
    const auto advance = [&](int axis, Integer steps) {
#pragma unroll
      for (std::size_t view = 0; view < N; ++view) sums[view] += steps * static_cast<Integer>(strides_[axis][view]);
    };
#pragma unroll 1
    for (int axis = 0; axis < outermost_; ++axis) advance(axis, sizes[axis].divide(index));
    advance(outermost_, index);
    Offsets result;
#pragma unroll
    for (std::size_t view = 0; view < N; ++view) result[view] = sums[view];
    return result;
  }

  std::int64_t count_ = 1;
  int outermost_;
  bool is_small_ = false;  // every index and offset fits an int
  std::array<Divisor, kMaxRank - 1> sizes_{};
  std::array<SmallDivisor, kMaxRank - 1> small_sizes_{};
  std::array<Offsets, kMaxRank> strides_;
};

/// The axis that indices select from.
struct IndexedAxis {
  std::int64_t size, stride;
  BadIndexFlag flag;

  __device__ __forceinline__ bool admits(std::int64_t index) const {
    if (index >= 0 && index < size) return true;
    flag.report(index, size);
    return false;
  }
};

}  // namespace retape::detail::gpu
