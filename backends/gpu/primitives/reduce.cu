// Reductions. If there are too few outputs to fill the device, the reduced axis is split, and a second launch reduces
// the partial results.

#include <bit>
#include <limits>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <utility>

namespace retape::detail::gpu {
namespace {

constexpr int kRowThreads = 256, kColumnThreads = 512;
constexpr int kMaxColumnLanes = 16;
constexpr int kUnroll = 4;

/// [outer, n, inner] to [outer, splits, inner].
struct Reduction {
  Elements out, in;
  std::int64_t outer, n, inner;
  std::int64_t splits = 1, split_size = n;
  int lanes = 1;  // threads along the contiguous axis
  bool largest = false, multiplies = false, accumulate = false;
  double divisor = 1;
  // For argmax and argmin: the original indices of the inputs, if those are partial results, and of the outputs.
  const std::int64_t* in_places = nullptr;
  std::int64_t* out_places = nullptr;
};

template <class V>
constexpr V worst(bool largest) {
  using Limits = std::numeric_limits<V>;
  if constexpr (Limits::has_infinity) return largest ? -Limits::infinity() : Limits::infinity();
  else return largest ? Limits::min() : Limits::max();
}

template <class V>
struct Total {
  V value;

  __device__ static Total identity(const Reduction& /*r*/) { return {0}; }
  __device__ static Total of(V x, std::int64_t /*place*/) { return {x}; }
  __device__ Total with(Total other, const Reduction& /*r*/) const {
    return {binary<BinaryOp::add>(value, other.value)};
  }
  __device__ void write(const Reduction& r, std::int64_t to, std::int64_t /*first*/) const {
    if constexpr (std::is_integral_v<V>) {
      r.out.store(to, value);
    } else if (r.out.dtype == f64) {
      r.out.as<double>()[to] = value / r.divisor + (r.accumulate ? r.out.as<double>()[to] : 0);
    } else {
      r.out.store_real(to, value / static_cast<V>(r.divisor) + (r.accumulate ? r.out.load<V>(to) : 0));
    }
  }
};

/// The maximum, the minimum or the product.
template <class V>
struct Combined {
  V value;

  __device__ static Combined identity(const Reduction& r) { return {r.multiplies ? V{1} : worst<V>(r.largest)}; }
  __device__ static Combined of(V x, std::int64_t /*place*/) { return {x}; }
  __device__ Combined with(Combined other, const Reduction& r) const {
    if (r.multiplies) return {binary<BinaryOp::mul>(value, other.value)};
    return {r.largest ? binary<BinaryOp::max>(value, other.value) : binary<BinaryOp::min>(value, other.value)};
  }
  __device__ void write(const Reduction& r, std::int64_t to, std::int64_t /*first*/) const { r.out.store(to, value); }
};

template <class V>
struct Winner {
  V value;
  std::int64_t place;

  __device__ static Winner identity(const Reduction& r) { return {worst<V>(r.largest), INT64_MAX}; }
  __device__ static Winner of(V x, std::int64_t place) { return {x, place}; }
  __device__ Winner with(Winner other, const Reduction& r) const {
    return wins(r.largest, value, place, other.value, other.place) ? *this : other;
  }
  /// `first` is the offset of place 0 in the input.
  __device__ void write(const Reduction& r, std::int64_t to, std::int64_t first) const {
    if (r.out.data != nullptr) r.out.store(to, value);
    r.out_places[to] = r.in_places != nullptr ? r.in_places[first + place * r.inner] : place;
  }
};

template <class State, int kWidth, class Loaded>
__device__ __forceinline__ State reduce_pack(const Loaded& values, std::int64_t place, const Reduction& r) {
  State state = State::of(values[0], place);
  [[maybe_unused]] int winner = 0;
#pragma unroll
  for (int e = 1; e < kWidth; ++e) {
    if constexpr (std::is_same_v<State, Winner<float>>) {
      // Indices rise within a pack, so keeping the earlier element on a tie needs no comparison of indices.
      const bool better =
          state.value == state.value && !(r.largest ? values[e] <= state.value : values[e] >= state.value);
      state.value = better ? values[e] : state.value;
      winner = better ? e : winner;
    } else {
      state = state.with(State::of(values[e], place), r);
    }
  }
  return State::of(state.value, place + winner);
}

/// Calls use(i, load(i)) for i = begin, begin + step, ... below end, with several loads in flight.
template <class Load, class Use>
__device__ __forceinline__ void stream(std::int64_t begin, std::int64_t end, int step, const Load& load,
                                       const Use& use) {
  for (std::int64_t i = begin; i < end; i += kUnroll * step) {
    decltype(load(i)) loaded[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (i + u * step < end) loaded[u] = load(i + u * step);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (i + u * step >= end) break;  // a branch, or ptxas may put a use, which waits, between the loads
      use(i + u * step, loaded[u]);
    }
  }
}

/// For inner = 1. Each part gets `lanes` threads: the whole block, or at most a warp.
template <class Access, class State>
__global__ void __launch_bounds__(kRowThreads) reduce_rows(Reduction r) {
  constexpr int kWidth = Access::kWidth;
  await_previous_kernel();
  const auto combine = [&](State a, State b) { return a.with(b, r); };
  const int lane = threadIdx.x & (r.lanes - 1), per_block = kRowThreads / r.lanes;
  const std::int64_t parts = r.outer * r.splits;
  for (std::int64_t base = std::int64_t{blockIdx.x} * per_block; base < parts;
       base += std::int64_t{gridDim.x} * per_block) {
    const std::int64_t part = base + threadIdx.x / r.lanes;
    const std::int64_t row = r.splits == 1 ? part : part / r.splits, first = row * r.n;
    const std::int64_t begin = (part - row * r.splits) * r.split_size;
    const std::int64_t end = part < parts ? std::min(begin + r.split_size, r.n) : begin;
    // Whole packs lie in [body, tail).
    const auto address = reinterpret_cast<std::uintptr_t>(r.in.data) / (16 / kWidth) + first + begin;
    const std::int64_t body = std::min(begin + static_cast<std::int64_t>(-address % kWidth), end);
    const std::int64_t tail = end - (end - body) % kWidth;

    State state = State::identity(r);
    stream(
        body + lane * kWidth, tail, r.lanes * kWidth, [&](std::int64_t i) { return Access::load(r.in, first + i); },
        [&](std::int64_t i, const typename Access::Loaded& values) {
          state = state.with(reduce_pack<State, kWidth>(values, i, r), r);
        });
#pragma unroll 1
    for (int loose = lane; loose < static_cast<int>(body - begin + end - tail); loose += r.lanes) {
      const std::int64_t i = begin + loose < body ? begin + loose : tail + loose - (body - begin);
      state = state.with(State::of(r.in.load<typename Access::Value>(first + i), i), r);
    }
    state = per_block == 1 ? block_reduce(state, combine, State::identity(r)) : warp_reduce(state, combine, r.lanes);
    if (lane == 0 && part < parts) state.write(r, part, first);
  }
}

/// For inner > 1. A block takes `lanes` adjacent packs of the inner axis, over one split of the reduced axis.
template <class Access, class State>
__global__ void __launch_bounds__(kColumnThreads) reduce_columns(Reduction r) {
  constexpr int kWidth = Access::kWidth, kWarps = kColumnThreads / kWarpSize;
  __shared__ State partials[kWarps][kMaxColumnLanes * kWidth];
  await_previous_kernel();
  const int lane = threadIdx.x & (r.lanes - 1);
  const std::int64_t first_column = std::int64_t{blockIdx.x} * r.lanes * kWidth, column = first_column + lane * kWidth;
  const std::int64_t begin = blockIdx.y * r.split_size;
  const std::int64_t end = column < r.inner ? std::min(begin + r.split_size, r.n) : begin;
  for (std::int64_t outer = blockIdx.z; outer < r.outer; outer += gridDim.z) {
    const std::int64_t first = outer * r.n * r.inner;
    State states[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) states[e] = State::identity(r);
    stream(
        begin + threadIdx.x / r.lanes, end, kColumnThreads / r.lanes,
        [&](std::int64_t i) { return Access::load(r.in, first + i * r.inner + column); },
        [&](std::int64_t i, const typename Access::Loaded& values) {
#pragma unroll
          for (int e = 0; e < kWidth; ++e) states[e] = states[e].with(State::of(values[e], i), r);
        });
    for (int mask = r.lanes; mask < kWarpSize; mask *= 2) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) states[e] = states[e].with(shuffle_xor(states[e], mask), r);
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (lane_id() < r.lanes) partials[warp_id()][lane * kWidth + e] = states[e];
    }
    __syncthreads();
    if (const std::int64_t mine = first_column + threadIdx.x; threadIdx.x < r.lanes * kWidth && mine < r.inner) {
      State state = partials[0][threadIdx.x];
      for (int warp = 1; warp < kWarps; ++warp) state = state.with(partials[warp][threadIdx.x], r);
      state.write(r, (outer * r.splits + blockIdx.y) * r.inner + mine, first + mine);
    }
    __syncthreads();
  }
}

/// For a short n: a thread takes one pack of the inner axis, over the whole reduced axis.
template <class Access, class State>
__global__ void __launch_bounds__(kRowThreads) reduce_short_columns(Reduction r) {
  constexpr int kWidth = Access::kWidth;
  await_previous_kernel();
  for (std::int64_t to = grid_thread() * kWidth; to < r.outer * r.inner; to += grid_threads() * kWidth) {
    const std::int64_t first = to + to / r.inner * (r.n - 1) * r.inner;
    State states[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) states[e] = State::identity(r);
    stream(
        0, r.n, 1, [&](std::int64_t i) { return Access::load(r.in, first + i * r.inner); },
        [&](std::int64_t i, const typename Access::Loaded& values) {
#pragma unroll
          for (int e = 0; e < kWidth; ++e) states[e] = states[e].with(State::of(values[e], i), r);
        });
#pragma unroll
    for (int e = 0; e < kWidth; ++e) states[e].write(r, to + e, first + e);
  }
}

enum class Shaped : std::uint8_t { rows, columns, short_columns };

/// Sets the lanes and the splits. `width` is the elements in one access.
Shaped plan(Reduction& r, int width, bool may_split) {
  constexpr std::int64_t kWorthSplitting = std::int64_t{1} << 15;  // accesses of one block
  const std::int64_t multiprocessors = properties().multiprocessors;
  const auto split = [&](std::int64_t blocks, std::int64_t wanted_blocks, std::int64_t step) {
    r.split_size = round_up(ceil_div(r.n, std::max<std::int64_t>(wanted_blocks / blocks, 1)), step);
    r.splits = ceil_div(r.n, r.split_size);
  };
  if (r.inner == 1) {
    const std::int64_t accesses = ceil_div(r.n, width);
    const bool few_rows = r.outer < 8 * multiprocessors;
    const auto wanted =
        static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(ceil_div(accesses, kUnroll), 64)));
    r.lanes = accesses >= (few_rows ? kRowThreads : 2 * kUnroll * kRowThreads)
                  ? kRowThreads
                  : std::min(wanted, properties().warp_size);
    if (may_split && accesses >= kWorthSplitting / 8)
      split(r.outer, 8 * multiprocessors, kUnroll * kRowThreads * width);
    return Shaped::rows;
  }
  const std::int64_t across = r.inner / width;
  const bool many_small_matrices = r.n <= 128 && r.n * across <= 2048 && r.outer >= 8 * multiprocessors;
  const bool many_short_columns = r.n <= 64 && r.outer * across >= 256 * multiprocessors;
  if (r.n <= 16 || many_small_matrices || many_short_columns || r.outer * across >= 1024 * multiprocessors ||
      across > kMaxBlocks)
    return Shaped::short_columns;
  // A small input is latency-bound, so narrow blocks spread it over the device in one launch. For a large input, blocks
  // are wide enough to read whole cache lines.
  const bool large = r.outer * r.n * across > 8 * kWorthSplitting || r.n > kWorthSplitting / (width == 1 ? 16 : 4);
  const std::int64_t lanes = large || r.n <= 128 ? kMaxColumnLanes : (width == 1 ? 8 : 2);
  r.lanes = static_cast<int>(std::bit_ceil<std::uint64_t>(std::min(lanes, across)));
  if (may_split && large) split(r.outer * ceil_div(across, r.lanes), 2 * multiprocessors, kColumnThreads / r.lanes);
  return Shaped::columns;
}

template <class Access, class State>
void run(Shaped shaped, const Reduction& r) {
  if (shaped == Shaped::rows) {
    // Rows of floats are always read in packs.
    if constexpr (Access::kWidth > 1 || !std::is_same_v<typename Access::Value, float>)
      launch(reduce_rows<Access, State>,
             {.grid = capped_blocks(r.outer * r.splits, kRowThreads / r.lanes), .block = kRowThreads, .early = true},
             r);
  } else if constexpr (Access::kWidth == 1 || !std::is_same_v<State, Winner<float>>) {
    const std::int64_t across = r.inner / Access::kWidth;
    if (shaped == Shaped::short_columns) {
      launch(reduce_short_columns<Access, State>,
             {.grid = capped_blocks(r.outer * across, kRowThreads), .block = kRowThreads, .early = true}, r);
    } else {
      const Grid grid(ceil_div(across, r.lanes), r.splits, std::min(r.outer, kMaxBlocksY));
      launch(reduce_columns<Access, State>, {.grid = grid, .block = kColumnThreads, .early = true}, r);
    }
  }
}

/// As ByElement, with the dtype known, so that several loads can be in flight.
struct ByInteger {
  using Value = std::int64_t;
  static constexpr int kWidth = 1;
  using Loaded = std::array<Value, 1>;

  __device__ __forceinline__ static Loaded load(Elements from, std::int64_t i) { return {from.as<Value>()[i]}; }
};

template <class F>
void dispatch_input(DType dtype, bool packed, const F& function) {
  if (is_packable(dtype))
    dispatch_float(dtype, [&]<class T>(T) { packed ? function(ByPack<T>{}) : function(ByPack<T, 1>{}); });
  else if (dtype == i64) function(ByInteger{});
  else if (dtype == f64) function(ByElement<double>{});
  else function(ByElement<std::int64_t>{});
}

void run(ReduceOp op, Reduction r, bool may_split) {
  const bool sums = op == ReduceOp::sum || op == ReduceOp::mean, places = r.out_places != nullptr;
  // With inner > 1, argmax and argmin are too rare to get vectorised kernels.
  const bool packed = is_packable(r.in.dtype) &&
                      (r.inner == 1 || (!places && is_aligned(r.in.data) && r.inner % pack_size(r.in.dtype) == 0));
  const Shaped shaped = plan(r, packed ? pack_size(r.in.dtype) : 1, may_split);
  const auto run_pass = [&](const Reduction& pass) {
    dispatch_input(pass.in.dtype, packed, [&](auto access) {
      using Access = decltype(access);
      if (sums) run<Access, Total<typename Access::Value>>(shaped, pass);
      else if (places) run<Access, Winner<typename Access::Value>>(shaped, pass);
      else run<Access, Combined<typename Access::Value>>(shaped, pass);
    });
  };
  if (r.splits == 1) return run_pass(r);

  const std::int64_t count = r.outer * r.splits * r.inner;
  const DType wide = is_floating(r.in.dtype) ? accumulator_dtype(r.in.dtype) : i64;
  const Buffer scratch(current_device(), count * (places ? 16 : size_of(wide)));
  Reduction parts = r;
  parts.out = {scratch.data(), wide};
  parts.out_places = places ? scratch.data<std::int64_t>() + count : nullptr;
  parts.accumulate = false;
  parts.divisor = 1;
  run_pass(parts);
  r.in = parts.out;
  r.in_places = parts.out_places;
  r.n = r.split_size = std::exchange(r.splits, 1);
  run(op, r, false);
}

__global__ void report_false(const bool* condition, std::int64_t count, BadIndexFlag flag) {
  await_previous_kernel();
  bool holds = true;
#pragma unroll 8
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) holds &= condition[i];
  if (!holds) flag.report();
}

}  // namespace

bool GpuPrimitives::holds(const View& condition, std::string_view message) {
  const std::int64_t count = condition.shape.numel();
  launch(report_false, one_thread_each(ceil_div(count, 8)), condition.as<bool>(), count, bad_index_flag(message));
  return true;
}

void GpuPrimitives::reduce(ReduceOp op, const View& out, const View& in, bool accumulate) {
  Reduction r{.out = elements(out), .in = elements(in), .outer = in.shape[0], .n = in.shape[1], .inner = in.shape[2]};
  r.largest = combiner_of(op) == BinaryOp::max;
  r.multiplies = op == ReduceOp::prod;
  r.accumulate = accumulate;
  if (op == ReduceOp::mean) r.divisor = static_cast<double>(r.n);
  if (op == ReduceOp::argmax || op == ReduceOp::argmin) r.out_places = std::exchange(r.out, {}).as<std::int64_t>();
  run(op, r, true);
}

}  // namespace retape::detail::gpu
