// cumsum. A block copies a tile to shared memory, scans it there, and carries the totals on to the next tile. A line is
// the n elements of one running sum. Where lines are too few to fill the device they are cut into parts, whose totals
// are computed first (reduce-then-scan). Where lines are many or short, one thread walks along each instead.

#include <bit>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThreads = 256, kEach = 8, kTile = kThreads * kEach;
constexpr int kMostColumns = 32, kResident = 4, kLinesEach = 8;

/// A running sum in f32 would drift over a long line. Unsigned sums wrap.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;

/// The type in which a thread adds its few elements to a Total. For a 16-bit result f32 is accurate enough.
template <class T>
using Stepping = std::conditional_t<sizeof(T) == 2, float, Total<T>>;

template <class T>
__device__ __forceinline__ Stepping<T> widen(T x) {
  if constexpr (sizeof(T) == 2) return to_float(x);
  else return static_cast<Total<T>>(x);
}
template <class T>
__device__ __forceinline__ T narrow(Stepping<T> x) {
  if constexpr (sizeof(T) == 2) return from_float<T>(x);
  else return static_cast<T>(x);
}

/// A tile of [outer, n, inner] has 2^column_bits columns along inner, 2^step_bits steps along n, and as many slabs
/// (indices along outer) as then fit in kTile elements.
struct Scan {
  std::int64_t outer, n, inner;
  bool reverse;
  int column_bits, step_bits;
  std::int64_t parts = 1, part_steps = 0, blocks = 0;
  Divisor by_column_tiles{}, by_parts{};
  bool totals_are_scanned = false;

  /// Where an element of a tile lies. place(a + b) = place(a) + place(b) if a and b share no bit, so a thread adds
  /// `rounds` to the place of its first element.
  struct Place {
    int slab, step;
    std::int64_t offset;  // without the column
  };
  Place rounds[kEach] = {};  // of the elements 0, kThreads, 2 kThreads...

  constexpr Place place(int element) const {
    const int slab = element >> (column_bits + step_bits), step = element >> column_bits & ((1 << step_bits) - 1);
    return {slab, step, (slab * n + (reverse ? -step : step)) * inner};
  }
  constexpr int slabs() const { return kTile >> (column_bits + step_bits); }
  constexpr std::int64_t column_tiles() const { return ceil_div(inner, 1 << column_bits); }

  void cut_lines_after(std::int64_t steps) {
    part_steps = steps;
    parts = ceil_div(n, steps);
    blocks = ceil_div(outer, slabs()) * parts * column_tiles();
    by_column_tiles = Divisor(column_tiles());
    by_parts = Divisor(parts);
  }
};

/// An exclusive scan of x over the threads of one line, which lie `columns` apart within a group of `team` threads.
/// Returns the sum over the earlier threads, and leaves the sum over all of them in x.
template <class Value>
__device__ __forceinline__ Value sum_before(Value& x, int columns, int team) {
  __shared__ Value warp_totals[kThreads / kWarpSize][kMostColumns];
  const int width = std::min(team, +kWarpSize), lane = lane_id() & (width - 1), column = lane & (columns - 1);
  for (int distance = columns; distance < width; distance *= 2) {
    const Value earlier = shuffle(x, (lane_id() - distance) & (kWarpSize - 1));
    if (lane >= distance) x += earlier;
  }
  Value before = shuffle(x, (lane_id() - columns) & (kWarpSize - 1));
  if (lane < columns) before = 0;
  x = shuffle(x, lane_id() - lane + width - columns + column);
  if (team <= kWarpSize) return before;
  if (lane < columns) warp_totals[warp_id()][column] = x;
  __syncthreads();
  const int warps = team / kWarpSize, first = warp_id() & ~(warps - 1);
  x = 0;
#pragma unroll 1
  for (int warp = first; warp < first + warps; ++warp) {
    if (warp == warp_id()) before += x;
    x += warp_totals[warp][column];
  }
  return before;
}

/// `totals` is [outer, parts, inner]. With a null `out`, the kernel only writes each part's total. Otherwise the
/// earlier totals give each part its starting value.
template <class T>
__global__ void RETAPE_LAUNCH_BOUNDS(kThreads, sizeof(T) < 8 ? kResident : kResident - 1)
    scan_tiles(T* out, const T* in, Total<T>* totals, const Scan s) {
  __shared__ T tile[kTile + kThreads];
  await_previous_kernel();
  const int columns = 1 << s.column_bits, steps = 1 << s.step_bits, team = columns * steps / kEach;
  const int own_column = threadIdx.x & (columns - 1);
  // A thread scans kEach consecutive steps. One step of padding after them avoids bank conflicts.
  T* const own = tile + (threadIdx.x - own_column) * (kEach + 1) + own_column;
  const auto copied = [&](int e) -> T& {
    return tile[threadIdx.x + (threadIdx.x / kEach & ~(columns - 1)) + e * (kThreads + kThreads / kEach)];
  };
  const Scan::Place place = s.place(threadIdx.x);

  for (std::int64_t block = blockIdx.x; block < s.blocks; block += gridDim.x) {
    std::int64_t rest = block;
    const std::int64_t column = (s.by_column_tiles.divide(rest) << s.column_bits) + own_column;
    const std::int64_t part = s.by_parts.divide(rest), first_slab = rest * s.slabs();
    const int slabs = column < s.inner ? static_cast<int>(std::min<std::int64_t>(s.outer - first_slab, s.slabs())) : 0;
    const int own_slab = threadIdx.x / team;
    const std::int64_t total_at = ((first_slab + own_slab) * s.parts + part) * s.inner + column;
    Total<T> carried = 0;

    const std::int64_t end = std::min((part + 1) * s.part_steps, s.n);
    const auto for_each_element = [&](std::int64_t first, const auto& visit) {
      const auto count = static_cast<int>(std::min<std::int64_t>(end - first, steps));
      const std::int64_t start =
          (first_slab * s.n + (s.reverse ? s.n - 1 - first : first)) * s.inner + column + place.offset;
#pragma unroll
      for (int e = 0; e < kEach; ++e) {
        if (s.rounds[e].slab < slabs - place.slab && s.rounds[e].step < count - place.step)
          visit(e, start + s.rounds[e].offset);
      }
    };
    const auto load = [&](std::int64_t first) {
      std::array<T, kEach> values{};
      for_each_element(first, [&](int e, std::int64_t at) { values[e] = in[at]; });
      return values;
    };

    std::array<T, kEach> loaded = load(part * s.part_steps);
    if (out == nullptr) {
      // A tile of a line that is cut into parts has one slab, so all of a thread's elements belong to one line.
#pragma unroll 1
      for (std::int64_t first = part * s.part_steps; first < end; first += steps) {
        const std::array<T, kEach> next = load(first + steps);
        Stepping<T> sum = 0;
#pragma unroll
        for (int e = 0; e < kEach; ++e) sum += widen(loaded[e]);
        carried += sum;
        loaded = next;
      }
      __syncthreads();
      sum_before(carried, columns, team);
      if (slabs > 0 && static_cast<int>(threadIdx.x) < columns) totals[total_at] = carried;
      continue;
    }
    if (part > 0) {
      const std::int64_t earlier = slabs == 0 ? 0 : (s.totals_are_scanned ? 1 : part);
#pragma unroll 4
      for (std::int64_t back = threadIdx.x >> s.column_bits; back < earlier; back += kThreads >> s.column_bits)
        carried += totals[total_at - (back + 1) * s.inner];
      __syncthreads();
      sum_before(carried, columns, team);
    }
#pragma unroll 1
    for (std::int64_t first = part * s.part_steps; first < end; first += steps) {
#pragma unroll
      for (int e = 0; e < kEach; ++e) copied(e) = loaded[e];
      __syncthreads();
      loaded = load(first + steps);

      Stepping<T> sum = 0;
#pragma unroll
      for (int e = 0; e < kEach; ++e) sum += widen(own[e * columns]);
      Total<T> total = sum;
      sum = static_cast<Stepping<T>>(carried + sum_before(total, columns, team));
      carried += total;
#pragma unroll
      for (int e = 0; e < kEach; ++e) own[e * columns] = narrow<T>(sum += widen(own[e * columns]));
      __syncthreads();
      for_each_element(first, [&](int e, std::int64_t at) { out[at] = copied(e); });
    }
  }
}

/// As scan_tiles, for a single aligned line, where threads can load their own steps whole.
template <class T>
__global__ void RETAPE_LAUNCH_BOUNDS(kThreads, sizeof(T) < 8 ? kResident : kResident - 1)
    scan_one_line(T* out, const T* in, Total<T>* totals, std::int64_t n, int part_tiles, bool reverse) {
  struct alignas(16) Steps {
    T at[kEach];
  };
  const std::int64_t tiles = ceil_div(n, kTile), begin = std::int64_t{blockIdx.x} * part_tiles;
  const std::int64_t end = std::min(begin + part_tiles, tiles);
  const auto place = [&](std::int64_t tile) {
    const std::int64_t first = tile * kTile + threadIdx.x * kEach;
    return reverse ? tiles * kTile - kEach - first : first;
  };
  const auto load = [&](std::int64_t tile) {
    const std::int64_t first = place(tile), left = tile < end ? n - first : 0;
    if (left >= kEach) return *reinterpret_cast<const Steps*>(in + first);
    Steps steps{};
#pragma unroll
    for (int e = 0; e < kEach; ++e)
      if (e < left) steps.at[e] = in[first + e];
    return steps;
  };
  await_previous_kernel();
  Steps next = load(begin);
  Total<T> carried = 0;
  if (out != nullptr) {
#pragma unroll 4
    for (unsigned part = threadIdx.x; part < blockIdx.x; part += kThreads) carried += totals[part];
    carried = block_reduce(carried, Sum{}, Total<T>{0});
  }
#pragma unroll 1
  for (std::int64_t tile = begin; tile < end; ++tile) {
    Steps steps = next;
    next = load(tile + 1);
    Stepping<T> terms[kEach], sum = 0;
#pragma unroll
    for (int e = 0; e < kEach; ++e) sum += terms[e] = widen(reverse ? steps.at[kEach - 1 - e] : steps.at[e]);
    Total<T> total = sum;
    if (out != nullptr) {
      __syncthreads();
      sum = static_cast<Stepping<T>>(carried + sum_before(total, 1, kThreads));
      T sums[kEach];
#pragma unroll
      for (int e = 0; e < kEach; ++e) sums[e] = narrow<T>(sum += terms[e]);
#pragma unroll
      for (int e = 0; e < kEach; ++e) steps.at[e] = reverse ? sums[kEach - 1 - e] : sums[e];
      const std::int64_t first = place(tile), left = n - first;
      if (left >= kEach) *reinterpret_cast<Steps*>(out + first) = steps;
#pragma unroll
      for (int e = 0; e < kEach; ++e)
        if (left < kEach && e < left) out[first + e] = steps.at[e];
    }
    carried += total;
  }
  if (out != nullptr) return;
  carried = block_reduce(carried, Sum{}, Total<T>{0});
  if (threadIdx.x == 0) totals[blockIdx.x] = carried;
}

struct Lines {
  std::int64_t count, n, inner;
  Divisor by_inner;
  bool reverse;

  Lines(const Shape& shape, bool backwards)
      : count(shape[0] * shape[2]), n(shape[1]), inner(shape[2]), by_inner(inner), reverse(backwards) {}
};

/// Primitives::recur, one thread for each line. Absent factors are ones, which gives cumsum.
template <class T>
__global__ void walk_lines(T* out, const T* factors, const T* terms, const Lines lines) {
  await_previous_kernel();
  const std::int64_t step = lines.reverse ? -lines.inner : lines.inner;
  for (std::int64_t line = grid_thread(); line < lines.count; line += grid_threads()) {
    std::int64_t slab = line, at = lines.by_inner.divide(slab);
    at += (slab * lines.n + (lines.reverse ? lines.n - 1 : 0)) * lines.inner;
    Total<T> carried = terms == nullptr ? 1 : 0;
#pragma unroll 1
    for (std::int64_t left = lines.n; left > 0; left -= kEach, at += kEach * step) {
      T own_factors[kEach] = {}, own_terms[kEach] = {};
#pragma unroll
      for (int e = 0; e < kEach; ++e) {
        if (e < left && factors != nullptr) own_factors[e] = factors[at + e * step];
        if (e < left && terms != nullptr) own_terms[e] = terms[at + e * step];
      }
#pragma unroll
      for (int e = 0; e < kEach; ++e) {
        if (e >= left) break;
        if (factors != nullptr) carried *= widen(own_factors[e]);
        if (terms != nullptr) carried += widen(own_terms[e]);
        out[at + e * step] = narrow<T>(static_cast<Stepping<T>>(carried));
      }
    }
  }
}

/// cumsum of lines so short that a thread needs several to keep the memory busy.
template <class T>
__global__ void sum_short_lines(T* out, const T* in, const Lines lines) {
  await_previous_kernel();
  for (std::int64_t first = grid_thread(); first < lines.count; first += kLinesEach * grid_threads()) {
    std::int64_t starts[kLinesEach];
    Stepping<T> sums[kLinesEach] = {};
#pragma unroll
    for (int i = 0; i < kLinesEach; ++i) {
      const std::int64_t line = first + i * grid_threads();
      std::int64_t slab = line < lines.count ? line : first;  // beyond the end, it repeats its first line
      starts[i] = lines.by_inner.divide(slab);
      starts[i] += slab * lines.n * lines.inner;
    }
#pragma unroll 1
    for (std::int64_t step = 0; step < lines.n; ++step) {
      const std::int64_t at = (lines.reverse ? lines.n - 1 - step : step) * lines.inner;
      T terms[kLinesEach];
#pragma unroll
      for (int i = 0; i < kLinesEach; ++i) terms[i] = in[starts[i] + at];
#pragma unroll
      for (int i = 0; i < kLinesEach; ++i) out[starts[i] + at] = narrow<T>(sums[i] += widen(terms[i]));
    }
  }
}

int bits_for(std::int64_t count, int most) {
  return std::min(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count - 1))), most);
}

template <class T>
void scan(T* out, const T* in, std::int64_t outer, std::int64_t n, std::int64_t inner, bool reverse) {
  constexpr std::int64_t kShortLine = 4 * kEach, kManyLines = 1 << 16, kLongRun = 16, kFewTotals = 1 << 11;
  const Lines lines({outer, n, inner}, reverse);
  if (n == 1 || (inner >= kLongRun && n < kEach && lines.count >= kLinesEach * kManyLines))
    return launch(sum_short_lines<T>, one_thread_each(ceil_div(lines.count, kLinesEach)), out, in, lines);
  if (inner >= kLongRun && (n <= kShortLine || lines.count >= kManyLines))
    return launch(walk_lines<T>, one_thread_each(lines.count), out, nullptr, in, lines);
  if (lines.count == 1 && n > 2 * kTile && is_aligned(in) && is_aligned(out)) {
    const auto part_tiles =
        static_cast<int>(ceil_div(n, std::int64_t{kTile} * kResident * properties().multiprocessors));
    const LaunchConfig config{.grid = ceil_div(n, std::int64_t{kTile} * part_tiles), .block = kThreads, .early = true};
    const Buffer totals(current_device(), config.grid.x * sizeof(Total<T>));
    for (T* const to : {static_cast<T*>(nullptr), out})
      launch(scan_one_line<T>, config, to, in, totals.data<Total<T>>(), n, part_tiles, reverse);
    return;
  }
  const int column_bits = bits_for(inner, bits_for(kMostColumns, 64));
  // With many short rows, each row is scanned in steps of one warp's elements rather than a whole block's, so fewer
  // threads idle past the row's end.
  const bool by_warp = inner == 1 && outer >= kResident * properties().multiprocessors * kThreads / 32 && n < 2 * kTile;
  const int step_bits =
      bits_for(std::max<std::int64_t>(n, kEach), bits_for(by_warp ? 32 * kEach : kTile, 64) - column_bits);
  Scan s{outer, n, inner, reverse, column_bits, step_bits};
  s.cut_lines_after(n);
  for (int e = 0; e < kEach; ++e) s.rounds[e] = s.place(e * kThreads);
  const auto run = [&](T* to, Total<T>* totals) {
    launch(scan_tiles<T>, {.grid = capped_blocks(s.blocks), .block = kThreads, .early = true}, to, in, totals, s);
  };
  // Parts cost a second reading of the input and another launch.
  const std::int64_t tiles = ceil_div(n, 1 << step_bits), spare = kResident * properties().multiprocessors / s.blocks;
  if (spare < 2 || tiles <= 4) return run(out, nullptr);
  s.cut_lines_after(ceil_div(tiles, spare) << step_bits);
  s.totals_are_scanned = s.parts << column_bits > kFewTotals;  // each block can add up a few itself
  const Buffer buffer(current_device(), outer * s.parts * inner * sizeof(Total<T>));
  Total<T>* totals = buffer.data<Total<T>>();
  run(nullptr, totals);
  if (s.totals_are_scanned) scan(totals, totals, outer, s.parts, inner, false);
  run(out, totals);
}

}  // namespace

void GpuPrimitives::cumsum(const View& out, const View& in, bool reverse) {
  const auto run = [&]<class T>(T) { scan(out.as<T>(), in.as<T>(), in.shape[0], in.shape[1], in.shape[2], reverse); };
  if (in.dtype == f64) run(double{});
  else if (in.dtype == i64) run(std::uint64_t{});
  else if (in.dtype == i32) run(std::uint32_t{});
  else dispatch_float(in.dtype, run);
}

void GpuPrimitives::recur(const View& out, const View& factors, const View& terms, bool reverse) {
  const Lines lines(out.shape, reverse);
  const auto run = [&]<class T>(T) {
    launch(walk_lines<T>, one_thread_each(lines.count), out.as<T>(), factors.as<T>(), terms.as<T>(), lines);
  };
  if (out.dtype == f32) run(float{});
  else if (out.dtype == f64) run(double{});
  else run(std::uint64_t{});
}

}  // namespace retape::detail::gpu
