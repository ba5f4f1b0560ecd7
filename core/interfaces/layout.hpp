#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <retape/core/interfaces/view.hpp>

namespace retape::detail {

/// One shape with the strides of N views, in as few axes as they allow. Axis 0 is the innermost, and always exists.
template <std::size_t N>
struct Layout {
  using Offsets = std::array<std::int64_t, N>;

  int rank = 1;
  std::array<std::int64_t, kMaxRank> sizes{1};
  std::array<Offsets, kMaxRank> strides{};  // [axis][view]

  /// Where element `index` lies in each view.
  constexpr Offsets offsets(std::int64_t index) const {
    Offsets result{};
    for (int axis = 0; axis < rank; ++axis) {
      const std::int64_t rest = axis + 1 < rank ? index / sizes[axis] : 0;
      for (std::size_t view = 0; view < N; ++view) result[view] += (index - rest * sizes[axis]) * strides[axis][view];
      index = rest;
    }
    return result;
  }
};

/// Orders the axes as `model` lies in memory, and merges neighbours. An absent view gets strides of 0.
template <class... Views>
Layout<1 + sizeof...(Views)> coalesce_in_order(const View& model, const View& first, const Views&... others) {
  constexpr std::size_t kCount = 1 + sizeof...(Views);
  std::array<int, kMaxRank> order{};
  int count = 0;
  for (int axis = first.shape.rank() - 1; axis >= 0; --axis) {
    if (first.shape[axis] == 1) continue;
    int place = count++;
    for (; place > 0 && model.strides[order[place - 1]] > model.strides[axis]; --place) order[place] = order[place - 1];
    order[place] = axis;
  }

  Layout<kCount> layout;
  for (int i = 0; i < count; ++i) {
    const int axis = order[i], last = layout.rank - 1;
    const std::array<std::int64_t, kCount> strides{first.strides[axis], (others ? others.strides[axis] : 0)...};
    bool continues = i > 0;
    for (std::size_t view = 0; view < kCount; ++view) {
      continues &= strides[view] == layout.strides[last][view] * layout.sizes[last];
    }
    if (continues) {
      layout.sizes[last] *= first.shape[axis];
    } else {
      const int next = i == 0 ? 0 : layout.rank++;
      layout.sizes[next] = first.shape[axis];
      layout.strides[next] = strides;
    }
  }
  return layout;
}

template <class... Views>
Layout<1 + sizeof...(Views)> coalesce(const View& first, const Views&... others) {
  return coalesce_in_order(first, first, others...);
}

}  // namespace retape::detail
