#pragma once

// How sorting and selecting read elements of any dtype as unsigned keys.

#include <retape/backends/gpu/kernel.hpp>

namespace retape::detail::gpu {

/// The entries that a thread sorts or merges in registers.
constexpr int kEach = 8;

/// A key and its original position in the row. Positions break ties, so no two entries are equal and the sort is
/// stable.
template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  static constexpr int kLargestTile = 16384 / sizeof(Key);
  Key place, key;

  /// The padding of runs, which sorts after every real entry.
  static constexpr Entry last() { return {~Key{0}, ~Key{0}}; }
  constexpr bool operator<(const Entry& other) const {
    if constexpr (sizeof(Key) == 4)
      return (std::uint64_t{key} << 32 | place) < (std::uint64_t{other.key} << 32 | other.place);
    else return key < other.key || (key == other.key && place < other.place);
  }
};

/// The input, the results, and the map from an element's bits to an unsigned key of the same order.
struct Sort {
  const void* in;
  void* values;
  std::int64_t* indices;
  std::int64_t rows, n, k;
  int bytes;
  bool descending = false;
  std::uint64_t sign = 0;      // the sign bit, if the dtype has one
  std::uint64_t infinity = 0;  // the bits of +inf, if the dtype is floating
  std::uint64_t largest_key = ~std::uint64_t{0};

  __device__ __forceinline__ std::uint64_t bits_at(std::int64_t i) const {
    if (bytes == 4) return static_cast<const std::uint32_t*>(in)[i];
    if (bytes == 2) return static_cast<const std::uint16_t*>(in)[i];
    return bytes == 8 ? static_cast<const std::uint64_t*>(in)[i] : static_cast<const std::uint8_t*>(in)[i];
  }

  /// Both zeros get one key, and so do all NaNs, above infinity.
  template <class Key>
  __device__ __forceinline__ Key key_of(std::uint64_t wide_bits) const {
    const auto bits = static_cast<Key>(wide_bits < largest_key ? wide_bits : largest_key);
    const auto zero = static_cast<Key>(sign), top = static_cast<Key>(infinity), magnitude = bits & (zero - 1);
    Key key = bits ^ zero;
    if (top != 0) key = magnitude > top ? zero + top + 1 : ((bits & zero) != 0 ? zero - magnitude : zero + magnitude);
    return descending ? ~key : key;
  }

  /// kEach entries of a row, `step` apart. Those from `end` on are padding.
  template <class Key>
  __device__ __forceinline__ std::array<Entry<Key>, kEach> entries(std::int64_t row, std::int64_t first,
                                                                   std::int64_t step, std::int64_t end) const {
    std::uint64_t bits[kEach];
#pragma unroll
    for (int e = 0; e < kEach; ++e) bits[e] = first + e * step < end ? bits_at(row * n + first + e * step) : 0;
    std::array<Entry<Key>, kEach> own;
#pragma unroll
    for (int e = 0; e < kEach; ++e) {
      const Entry<Key> entry{static_cast<Key>(first + e * step), key_of<Key>(bits[e])};
      own[e] = first + e * step < end ? entry : Entry<Key>::last();
    }
    return own;
  }

  /// Writes the result at `rank`. The value is decoded from the key, which saves a scattered read, unless several
  /// values share that key (zeros, NaNs and ids that were clamped).
  template <class Key>
  __device__ __forceinline__ void put(std::int64_t row, std::int64_t rank, Entry<Key> entry) const {
    const std::uint64_t key = descending ? static_cast<Key>(~entry.key) : entry.key;
    std::uint64_t bits = infinity != 0 && key < sign ? sign | (sign - key) : key ^ sign;
    if (infinity != 0 ? key == sign || key > sign + infinity : key == largest_key)
      bits = bits_at(row * n + static_cast<std::int64_t>(entry.place));
    const std::int64_t i = row * k + rank;
    indices[i] = static_cast<std::int64_t>(entry.place);
    if (bytes == 4) static_cast<std::uint32_t*>(values)[i] = static_cast<std::uint32_t>(bits);
    else if (bytes == 2) static_cast<std::uint16_t*>(values)[i] = static_cast<std::uint16_t>(bits);
    else if (bytes == 8) static_cast<std::uint64_t*>(values)[i] = bits;
    else static_cast<std::uint8_t*>(values)[i] = static_cast<std::uint8_t>(bits);
  }
};

/// For the first k of each of the contiguous rows [rows, n].
inline Sort sort_of(const View& in, void* values, const View& indices, std::int64_t k, bool descending) {
  const DTypeTraits type = traits(in.dtype);
  const auto bytes = static_cast<int>(type.bytes);
  const std::uint64_t sign = type.lowest < 0 ? std::uint64_t{1} << (8 * bytes - 1) : 0;
  const std::uint64_t infinity = type.floating ? sign - (std::uint64_t{1} << (type.digits - 1)) : 0;
  return {in.data, values, indices.as<std::int64_t>(), in.shape[0], in.shape[1], k, bytes, descending, sign, infinity};
}

}  // namespace retape::detail::gpu
