// Top-k and sorting. Each element becomes one 64-bit entry, with an order-preserving integer key (its "rank") in the
// high bits and its index in the low bits. So Highway's sort, which is not stable, still puts the lower index first
// among equal values.

#include <hwy/contrib/sort/vqsort.h>

#include <bit>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/allocator.hpp>
#include <retape/core/formulas/elementwise.hpp>
#include <utility>

namespace retape::detail::cpu {
namespace {

using Entry = std::uint64_t;

/// Maps a value to an unsigned integer that sorts in the same order. Both zeros are equal, and every NaN is largest.
template <class T>
auto rank_of(T value) {
  using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Bits>(value) ^ kSign;
  } else {
    const auto bits = std::bit_cast<Bits>(value + 0);  // -0 + 0 is 0
    const Bits if_negative = Bits{0} - (bits >> (8 * sizeof(T) - 1)), if_nan = Bits{0} - Bits{value != value};
    return (bits ^ (if_negative | kSign)) | if_nan;
  }
}

/// One row, read as T. A 64-bit rank leaves no room for the index, so an entry then holds the rank minus the row's
/// lowest. If that still does not fit, its low bits are dropped, and sort() settles the resulting ties.
template <class T>
class Row {
 public:
  using Rank = decltype(rank_of(T{}));

  Row(const View& in, std::int64_t row, bool largest)
      : data_(element(in, row * in.shape[1])),
        dtype_(in.dtype),
        n_(in.shape[1]),
        flip_(largest ? ~Rank{0} : 0),
        index_bits_(static_cast<int>(std::bit_width(static_cast<Entry>(n_)))) {
    if (index_bits_ + 8 * sizeof(T) <= 64) return;
    Rank highest = 0;
    lowest_ = ~Rank{0};
    for_each_block([&](const Rank* ranks, std::int64_t /*first*/, std::int64_t size) {
      for (std::int64_t i = 0; i < size; ++i) {
        lowest_ = std::min(lowest_, ranks[i]);
        highest = std::max(highest, ranks[i]);
      }
    });
    dropped_bits_ = std::max(static_cast<int>(std::bit_width(highest - lowest_)) + index_bits_ - 64, 0);
  }

  /// Puts the first k entries at the front of `entries`, in order.
  void select(Entry* entries, std::int64_t capacity, std::int64_t k) const {
    if ((k <= kFew || n_ <= kShort) && dropped_bits_ == 0) select_few(entries, k);
    else select_many(entries, capacity, k);
  }
  /// The last of the first k entries, by quickselect with a partition that has no branch. `entries` holds the whole
  /// row.
  Entry kth(Entry* entries, std::int64_t k) const {
    if (n_ <= kFew || dropped_bits_ > 0) {
      select(entries, n_, k);
      return entries[k - 1];
    }
    for_each_block([&](const Rank* ranks, std::int64_t first, std::int64_t size) {
      for (std::int64_t i = 0; i < size; ++i) entries[first + i] = pack(ranks[i], first + i);
    });
    Entry *begin = entries, *end = entries + n_, *wanted = entries + k - 1;
    for (int rounds = 2 * index_bits_; end - begin > 4 && rounds > 0; --rounds) {
      const Entry a = *begin, b = begin[(end - begin) / 2], c = end[-1];
      const Entry pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
      Entry* split = begin;
      for (Entry* next = begin; next != end; ++next) {
        const Entry entry = std::exchange(*next, *split);
        *split = entry;
        split += entry < pivot ? 1 : 0;
      }
      (wanted < split ? end : begin) = split;
    }
    sort(begin, end - begin);
    return *wanted;
  }

  std::int64_t index(Entry entry) const { return static_cast<std::int64_t>(entry & ((Entry{1} << index_bits_) - 1)); }

 private:
  static constexpr std::int64_t kFew = 16, kShort = 48;

  Entry pack(Rank rank, std::int64_t i) const { return Entry{rank - lowest_} >> dropped_bits_ << index_bits_ | i; }

  Rank rank(Entry entry) const {
    T value{};
    if (dtype_ == dtype_of<T>()) value = static_cast<const T*>(data_)[index(entry)];
    else convert_run(&value, dtype_of<T>(), 1, element({data_, dtype_}, index(entry)), dtype_, 1, 1);
    return rank_of(value) ^ flip_;
  }

  template <class Body>
  void for_each_block(const Body& body) const {
    Block block;
    std::array<Rank, Block::kSize> ranks;
    for (std::int64_t first = 0; first < n_; first += Block::kSize) {
      const std::int64_t size = std::min(Block::kSize, n_ - first);
      const void* values = data_;
      if (dtype_ == dtype_of<T>()) values = static_cast<const T*>(data_) + first;
      else values = block.read(dtype_of<T>(), element({data_, dtype_}, first), dtype_, 1, size);
#pragma omp simd
      for (std::int64_t i = 0; i < size; ++i) ranks[i] = rank_of(static_cast<const T*>(values)[i]) ^ flip_;
      body(ranks.data(), first, size);
    }
  }

  /// Keeps the best k sorted, and inserts without branches.
  void select_few(Entry* __restrict best, std::int64_t k) const {
    const auto insert = [=](Entry entry, std::int64_t last) {
      for (std::int64_t j = last; j > 0; --j) best[j] = std::max(best[j - 1], std::min(best[j], entry));
      best[0] = std::min(best[0], entry);
    };
    std::fill_n(best, k, ~Entry{0});
    for_each_block([&](const Rank* ranks, std::int64_t first, std::int64_t size) {
      // Early on, too many elements get in for a branch to be predicted.
      const std::int64_t early = first == 0 ? std::min(size, std::max<std::int64_t>(k, 24)) : 0;
      for (std::int64_t i = 0; i < early; ++i) insert(pack(ranks[i], i), std::min(i, k - 1));
      for (std::int64_t i = early; i < size; ++i)
        if (const Entry entry = pack(ranks[i], first + i); entry < best[k - 1]) insert(entry, k - 1);
    });
  }

  /// Whenever the buffer is full, it is sorted and cut back to the best k. Later elements are kept only if they beat
  /// the k-th, which few do.
  void select_many(Entry* entries, std::int64_t capacity, std::int64_t k) const {
    std::int64_t count = 0;
    Rank bar = 0;
    for_each_block([&](const Rank* ranks, std::int64_t first, std::int64_t size) {
      std::int64_t i = 0;
      for (; i < std::min(size, capacity - first); ++i) entries[count++] = pack(ranks[i], first + i);
      for (; i < size; ++i) {
        if (count == capacity) {
          sort(entries, std::exchange(count, k));
          bar = rank(entries[k - 1]);
        }
        i = std::find_if(ranks + i, ranks + size, [bar](Rank other) { return other < bar; }) - ranks;
        if (i < size) entries[count++] = pack(ranks[i], first + i);
      }
    });
    sort(entries, count);
  }

  void sort(Entry* entries, std::int64_t count) const {
    thread_local const hwy::Sorter sorter;
    if (count <= kFew) std::sort(entries, entries + count);
    else sorter(entries, static_cast<std::size_t>(count), hwy::SortAscending());
    if (dropped_bits_ == 0) return;
    // The dropped bits decide within each run of entries that agree in the others.
    const auto before = [&](Entry a, Entry b) { return std::pair(rank(a), a) < std::pair(rank(b), b); };
    for (Entry *run = entries, *end = run; run != entries + count; run = end) {
      end = std::find_if(run, entries + count, [&](Entry entry) { return (entry ^ *run) >> index_bits_ != 0; });
      if (!std::is_sorted(run, end, before)) std::sort(run, end, before);
    }
  }

  void* data_;
  DType dtype_;
  std::int64_t n_;
  Rank flip_, lowest_ = 0;
  int index_bits_, dropped_bits_ = 0;
};

constexpr std::int64_t kTinyRow = 16;

/// An element's place in a tiny row is the number of elements that precede it. Counting them for many rows side by side
/// fills the vectors, and has no branch.
template <class T>
void top_tiny_rows(const View& values, const View& indices, const View& in, bool largest) {
  using Rank = decltype(rank_of(T{}));
  constexpr std::int64_t kRows = Block::kSize / kTinyRow;
  const std::int64_t n = in.shape[1], k = values.shape[1];
  const Rank flip = largest ? ~Rank{0} : 0;
  parallel_for(in.shape[0], grain_for(4 * n), [&](std::int64_t begin, std::int64_t end) {
    Block block;
    std::array<std::array<Rank, kRows>, kTinyRow> ranks{}, places{};
    for (std::int64_t first = begin; first < end; first += kRows) {
      const std::int64_t rows = std::min(kRows, end - first);
      const auto* x = static_cast<const T*>(block.read(dtype_of<T>(), element(in, first * n), in.dtype, 1, rows * n));
      for (std::int64_t i = 0; i < n; ++i) {
        for (std::int64_t r = 0; r < rows; ++r) ranks[i][r] = rank_of(x[r * n + i]) ^ flip;
        places[i].fill(0);
        for (std::int64_t j = 0; j < i; ++j) {
#pragma omp simd
          for (std::int64_t r = 0; r < kRows; ++r) {
            const auto overtakes = static_cast<Rank>(ranks[i][r] < ranks[j][r]);
            places[j][r] += overtakes;
            places[i][r] += 1 - overtakes;
          }
        }
      }
      with_type(in.dtype, [&]<class Element>(Element) {
        std::array<std::uint8_t, Block::kSize> order;
        for (std::int64_t i = 0; i < n; ++i)
          for (std::int64_t r = 0; r < rows; ++r) order[r * kTinyRow + places[i][r]] = static_cast<std::uint8_t>(i);
        const Element* from = in.as<Element>() + first * n;
        Element* to = values.as<Element>() + first * k;
        std::int64_t* chosen = indices.as<std::int64_t>() + first * k;
        for (std::int64_t r = 0, width = n, kept = k; r < rows; ++r, from += width)
          for (std::int64_t i = 0; i < kept; ++i) *to++ = from[*chosen++ = order[r * kTinyRow + i]];
      });
    }
  });
}

template <class T>
void top_rows(const View& values, const View& indices, const View& in, bool largest) {
  if (in.shape[1] <= kTinyRow) return top_tiny_rows<T>(values, indices, in, largest);
  const std::int64_t rows = in.shape[0], n = in.shape[1], k = values.shape[1];
  const std::int64_t capacity = std::min(n, std::max<std::int64_t>(3 * k, 128)), pitch = ceil_div(capacity, 16) * 16;
  const Buffer scratch(Device::cpu(), std::min<std::int64_t>(thread_count(), rows) * pitch * sizeof(Entry));
  parallel_for(rows, grain_for(2 * n + 16 * k), [&](std::int64_t begin, std::int64_t end, int part) {
    Entry* entries = scratch.data<Entry>() + part * pitch;
    for (std::int64_t r = begin; r < end; ++r) {
      const Row<T> row(in, r, largest);
      row.select(entries, capacity, k);
      std::int64_t* chosen = indices.as<std::int64_t>() + r * k;
      for (std::int64_t i = 0; i < k; ++i) chosen[i] = row.index(entries[i]);
      with_type(in.dtype, [&]<class Element>(Element) {
        for (std::int64_t i = 0; i < k; ++i) values.as<Element>()[r * k + i] = in.as<Element>()[r * n + chosen[i]];
      });
    }
  });
}

/// Calls action(T{}) with the type as which Row reads the dtype.
template <class Action>
void with_key_type(DType dtype, const Action& action) {
  if (size_of(dtype) == 8) is_floating(dtype) ? action(double{}) : action(std::int64_t{});
  else is_floating(dtype) ? action(float{}) : action(std::int32_t{});
}

}  // namespace

void CpuPrimitives::topk(const View& values, const View& indices, const View& in, bool largest) {
  with_key_type(in.dtype, [&]<class T>(T) { top_rows<T>(values, indices, in, largest); });
}

bool CpuPrimitives::kth_smallest(const View& indices, const View& in, std::int64_t k) {
  const std::int64_t rows = in.shape[0], pitch = ceil_div(in.shape[1], 16) * 16;
  const Buffer scratch(Device::cpu(), std::min<std::int64_t>(thread_count(), rows) * pitch * sizeof(Entry));
  parallel_for(rows, grain_for(16 * in.shape[1]), [&](std::int64_t begin, std::int64_t end, int part) {
    with_key_type(in.dtype, [&]<class T>(T) {
      for (std::int64_t r = begin; r < end; ++r) {
        const Row<T> row(in, r, false);
        indices.as<std::int64_t>()[r] = row.index(row.kth(scratch.data<Entry>() + part * pitch, k));
      }
    });
  });
  return true;
}

void CpuPrimitives::search(const View& places, const View& sorted, const View& values, bool right) {
  const std::int64_t length = sorted.shape[1], count = values.shape[1];
  parallel_for(values.shape.numel(), grain_for(16), [&](std::int64_t begin, std::int64_t end) {
    with_type(values.dtype, [&]<class T>(T) {
      using Value = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
      for (std::int64_t i = begin; i < end;) {
        const auto at = [row = sorted.as<T>() + i / count * length](std::int64_t k) {
          return static_cast<Value>(row[k]);
        };
        for (const std::int64_t stop = std::min(end, (i / count + 1) * count); i < stop; ++i)
          places.as<std::int64_t>()[i] = place_among(length, at, static_cast<Value>(values.as<T>()[i]), right);
      }
    });
  });
}

}  // namespace retape::detail::cpu
