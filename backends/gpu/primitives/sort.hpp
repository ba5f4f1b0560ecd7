#pragma once

#include <cstdint>
#include <retape/backends/gpu/elements.hpp>

namespace retape::detail::gpu {

/// An ascending integer's key is its value.
struct alignas(16) SortEntry {
  std::int64_t key, place;

  constexpr bool operator<(const SortEntry& other) const {
    return key < other.key || (key == other.key && place < other.place);
  }
};

/// Writes the first k entries of each row of contiguous [rows, n], in a stable order in which NaN is largest.
void sort_rows(SortEntry* sorted, Elements in, std::int64_t rows, std::int64_t n, std::int64_t k, bool descending);

}  // namespace retape::detail::gpu
