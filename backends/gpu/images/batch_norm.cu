// Either pass of batch norm sums over each channel and then maps each element. Blocks write partial sums, which are
// added in a fixed order. Channels-first, one block does both for a channel that is small enough.

#include <retape/backends/gpu/images/kernels.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 256;

/// The packs that a thread has in flight.
constexpr int kInFlight = 8;

/// The blocks that share a multiprocessor. Narrow packs need fewer registers, and more threads to keep the memory busy.
template <class Access>
constexpr int kResident = sizeof(typename Access::Loaded) < 16 ? 4 : 2;
template <class Access>
constexpr int kLargestBlock = kBlock * kResident<Access>;

/// How blocks divide the input, seen as a matrix of packs. Channels-last, a column is one pack of adjacent channels and
/// a row is a pixel, and a block takes several columns. Channels-first, a column is all the packs of one channel.
/// Blocks that differ in blockIdx.y divide the rows of the same columns.
struct Columns {
  Columns(const View& x, int width)
      : adjacent(x.shape[2] == 1),
        count(adjacent ? x.shape[1] / width : x.shape[1]),
        rows(x.shape.numel() / width / count),
        pitch(adjacent ? width : x.shape[2]),
        item_rows(adjacent ? 1 : x.shape[2] / width) {
    // A block's threads go down the rows first, but few rows would leave most of them idle.
    const std::int64_t most_lanes =
        adjacent ? std::max<std::int64_t>(width == 1 ? 32 : 8, kBlock / ceil_div(rows, kInFlight / 2)) : 1;
    lanes = static_cast<int>(ceil_div(count, ceil_div(count, most_lanes)));
  }

  /// Whether a block that has all the rows publishes its channels itself: if it has a thread for each.
  constexpr bool has_few_channels(int width) const { return !adjacent || lanes * width <= kBlock; }

  bool adjacent;  // the elements of a pack belong to neighbouring channels
  std::int64_t count, rows, pitch;
  Divisor item_rows;  // the rows in one item of the batch
  int lanes;          // the columns of a block
};

/// One thread's rows of its column.
template <class Access>
struct Share {
  __device__ __forceinline__ explicit Share(const Columns& all)
      : columns(all),
        lane(static_cast<int>(threadIdx.x) % all.lanes),
        block_rows(static_cast<int>(blockDim.x) / all.lanes),
        column(std::int64_t{blockIdx.x} * all.lanes + lane),
        first(std::int64_t{blockIdx.y} * block_rows + threadIdx.x / all.lanes),
        end(column < all.count && static_cast<int>(threadIdx.x) < all.lanes * block_rows ? all.rows : 0) {}

  __device__ __forceinline__ std::int64_t channel(int element) const {
    return columns.adjacent ? column * Access::kWidth + element : column;
  }
  __device__ __forceinline__ std::int64_t offset(std::int64_t row) const {
    const std::int64_t within = columns.adjacent ? 0 : columns.item_rows.divide(row);
    return (row * columns.count + column) * columns.pitch + within * Access::kWidth;
  }

  /// Calls visit(offset, x, dy) for each row.
  template <bool kBackward, bool kFromTheEnd, class Visit>
  __device__ __forceinline__ void for_each(const BatchNormArgs& args, const Visit& visit) const {
    constexpr int kUnroll = kBackward ? kInFlight / 2 : kInFlight;
    const std::int64_t step = std::int64_t{gridDim.y} * block_rows;
    for (std::int64_t row = first; row < end; row += kUnroll * step) {
      typename Access::Loaded x[kUnroll] = {}, dy[kUnroll] = {};
      std::int64_t offsets[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (row + i * step >= end) continue;
        offsets[i] = offset(kFromTheEnd ? end - 1 - row - i * step : row + i * step);
        x[i] = Access::load(elements(args.x), offsets[i]);
        if constexpr (kBackward) dy[i] = Access::load(elements(args.dy), offsets[i]);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        if (row + i * step < end) visit(offsets[i], x[i], dy[i]);
    }
  }

  const Columns& columns;
  int lane, block_rows;
  std::int64_t column, first, end;
};

/// BatchNormArgs::pivot, for a dtype that is known only at run time.
__device__ __forceinline__ double pivot_of(const BatchNormArgs& args, std::int64_t channel) {
  return args.dy ? args.statistics[2 * channel] : elements(args.x).load<double>(channel * args.x.shape[2]);
}

/// One thread's sums. Against cancellation, it sums deviations from its own first row, and then re-centres those sums
/// on the channel's pivot in f64.
template <class Access, bool kBackward>
struct ThreadSums {
  using A = typename Access::Value;
  static constexpr int kWidth = Access::kWidth;

  __device__ __forceinline__ ThreadSums(const BatchNormArgs& args, const Share<Access>& share) {
    if (share.end == 0) return;
    const auto top = Access::load(elements(args.x), share.offset(0));
    const auto own = Access::load(elements(args.x), share.offset(std::min(share.first, share.end - 1)));
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      pivots[e] = kBackward ? args.statistics[2 * share.channel(e)] : (share.columns.adjacent ? top[e] : top[0]);
      centres[e] = share.columns.adjacent ? own[e] : own[0];
    }
    share.template for_each<kBackward, false>(args, [&](std::int64_t /*offset*/, const auto& x, const auto& dy) {
      ++count;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const A deviation = x[e] - centres[e], term = kBackward ? dy[e] : deviation;
        plain[e] += term;
        weighted[e] += term * deviation;
      }
    });
  }

  __device__ __forceinline__ ChannelSums of_element(int e) const {
    return ChannelSums{plain[e], weighted[e]}.moved(centres[e] - pivots[e], count, kBackward);
  }
  /// Channels-first, where all elements of a block belong to one channel.
  __device__ __forceinline__ ChannelSums of_warp() const {
    A all_plain = 0, all_weighted = 0;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      all_plain += plain[e];
      all_weighted += weighted[e];
    }
    return warp_reduce(ChannelSums{all_plain, all_weighted}.moved(centres[0] - pivots[0], count * kWidth, kBackward),
                       Sum{});
  }

  double pivots[kWidth] = {};
  A centres[kWidth] = {}, plain[kWidth] = {}, weighted[kWidth] = {};
  int count = 0;
};

/// Writes partial sums [channels, gridDim.y], or if a block has all the rows, publishes the results.
template <class Access, bool kBackward>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, kResident<Access>)
    sums_kernel(ChannelSums* partials, const RETAPE_GRID_CONSTANT BatchNormArgs args,
                const RETAPE_GRID_CONSTANT Columns columns) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth;
  __shared__ double plains[kWidth][kBlock], weighteds[kWidth][kBlock];
  await_previous_kernel();
  const Share<Access> share(columns);
  const ThreadSums<Access, kBackward> own(args, share);
  if (columns.adjacent) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const ChannelSums sums = own.of_element(e);
      plains[e][threadIdx.x] = sums.plain;
      weighteds[e][threadIdx.x] = sums.weighted;
    }
  } else {
    const ChannelSums sums = own.of_warp();
    if (lane_id() == 0) plains[0][warp_id()] = sums.plain;
    if (lane_id() == 0) weighteds[0][warp_id()] = sums.weighted;
  }
  __syncthreads();
  const int channels = columns.adjacent ? kWidth : 1, terms = columns.adjacent ? share.block_rows : kBlock / kWarpSize;
#pragma unroll 1
  for (int e = static_cast<int>(threadIdx.x) / columns.lanes; e < channels && share.end > 0; e += share.block_rows) {
    ChannelSums total;
#pragma unroll 8
    for (int term = 0; term < terms; ++term)
      total = total + ChannelSums{plains[e][term * columns.lanes + share.lane],
                                  weighteds[e][term * columns.lanes + share.lane]};
    const std::int64_t channel = share.channel(e);
    if (gridDim.y > 1 || !columns.has_few_channels(kWidth)) partials[channel * gridDim.y + blockIdx.y] = total;
    else args.map<A>(channel, pivot_of(args, channel), total, true);
  }
}

/// A warp, or else one thread, adds up each channel's partial sums, and writes that channel's results and its
/// ChannelMap.
template <class A, bool kByWarp>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 2)
    publish_kernel(const ChannelSums* partials, int parts, const RETAPE_GRID_CONSTANT BatchNormArgs args) {
  constexpr int kLanes = kByWarp ? kWarpSize : 1;
  const int lane = kByWarp ? lane_id() : 0;
  await_previous_kernel();
  for (std::int64_t channel = grid_thread() / kLanes; channel < args.x.shape[1]; channel += grid_threads() / kLanes) {
    const double pivot = pivot_of(args, channel);
    ChannelSums sums;
#pragma unroll 8
    for (int part = lane; part < parts; part += kLanes) sums = sums + partials[channel * parts + part];
    if constexpr (kByWarp) sums = warp_reduce(sums, Sum{});
    if (lane == 0) args.map<A>(channel, pivot, sums, true);
  }
}

/// Applies map_of(e) to element e of each pack. It starts from the last rows, which the sums have left in the cache.
template <bool kBackward, class Access, class MapOf>
__device__ __forceinline__ void apply_maps(const BatchNormArgs& args, const Share<Access>& share, const MapOf& map_of) {
  share.template for_each<kBackward, true>(args, [&](std::int64_t offset, const auto& x, const auto& dy) {
    std::array<typename Access::Value, Access::kWidth> values;
#pragma unroll
    for (int e = 0; e < Access::kWidth; ++e) {
      values[e] = (x[e] - map_of(e).centre) * map_of(e).slope + map_of(e).offset;
      if constexpr (kBackward) values[e] += dy[e] * map_of(e).gain;
    }
    Access::store(elements(args.out), offset, values);
  });
}

template <class Access, bool kBackward>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, kResident<Access>)
    map_kernel(const RETAPE_GRID_CONSTANT BatchNormArgs args, const RETAPE_GRID_CONSTANT Columns columns) {
  using A = typename Access::Value;
  await_previous_kernel();
  const Share<Access> share(columns);
  if (share.end == 0) return;
  ChannelMap<A> maps[Access::kWidth];
#pragma unroll
  for (int e = 0; e < Access::kWidth; ++e) {
    const auto member = [&](int i) { return args.member_of_map<A>(i, share.channel(e)); };
    maps[e] = {member(0), member(1), member(2), member(3)};
  }
  apply_maps<kBackward>(args, share, [&](int e) { return maps[e]; });
}

/// A whole pass over one channel, channels-first.
template <class Access, bool kBackward>
__global__ void RETAPE_LAUNCH_BOUNDS(kLargestBlock<Access>, 1)
    channel_kernel(const RETAPE_GRID_CONSTANT BatchNormArgs args, const RETAPE_GRID_CONSTANT Columns columns) {
  using A = typename Access::Value;
  __shared__ double plains[kWarpSize], weighteds[kWarpSize];
  __shared__ ChannelMap<A> shared_map;
  await_previous_kernel();
  const Share<Access> share(columns);
  const ThreadSums<Access, kBackward> own(args, share);
  const ChannelSums sums = own.of_warp();
  if (lane_id() == 0) plains[warp_id()] = sums.plain;
  if (lane_id() == 0) weighteds[warp_id()] = sums.weighted;
  __syncthreads();
  if (warp_id() == 0) {
    const bool has_warp = threadIdx.x < blockDim.x / kWarpSize;
    const ChannelSums total =
        warp_reduce(has_warp ? ChannelSums{plains[lane_id()], weighteds[lane_id()]} : ChannelSums{}, Sum{});
    if (lane_id() == 0) shared_map = args.map<A>(blockIdx.x, own.pivots[0], total, true);
  }
  if (!args.out) return;
  __syncthreads();
  apply_maps<kBackward>(args, share, [map = shared_map](int /*element*/) { return map; });
}

/// A thread makes a whole pass over one channel of few elements.
template <class Access>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 4) small_channels_kernel(const RETAPE_GRID_CONSTANT BatchNormArgs args) {
  using A = typename Access::Value;
  const auto positions = static_cast<int>(args.x.shape[2]), count = static_cast<int>(args.x.shape[0]) * positions;
  const std::int64_t channels = args.x.shape[1];
  await_previous_kernel();
  for (std::int64_t channel = grid_thread(); channel < channels; channel += grid_threads()) {
    const auto for_each = [&](const auto& visit) {
      std::int64_t next = channel * positions;
      for (int first = 0, position = 0; first < count; first += kInFlight / 2) {
        A x[kInFlight / 2] = {}, dy[kInFlight / 2] = {};
        std::int64_t offsets[kInFlight / 2];
#pragma unroll
        for (int i = 0; i < kInFlight / 2; ++i) {
          offsets[i] = first + i < count ? next : channel * positions;
          x[i] = Access::load(elements(args.x), offsets[i])[0];
          if (args.dy) dy[i] = Access::load(elements(args.dy), offsets[i])[0];
          position = position + 1 == positions ? 0 : position + 1;
          next += position == 0 ? (channels - 1) * positions + 1 : 1;
        }
#pragma unroll
        for (int i = 0; i < kInFlight / 2; ++i)
          if (first + i < count) visit(offsets[i], x[i], dy[i]);
      }
    };
    const double pivot = pivot_of(args, channel);
    const auto centre = static_cast<A>(pivot);
    A plain = 0, weighted = 0;
    if (args.needs_sums()) {
      for_each([&](std::int64_t /*offset*/, A x, A dy) {
        const A term = args.dy ? dy : x - centre;
        plain += term;
        weighted += term * (x - centre);
      });
    }
    const ChannelSums sums = ChannelSums{plain, weighted}.moved(centre - pivot, count, static_cast<bool>(args.dy));
    const ChannelMap<A> map = args.map<A>(channel, pivot, sums, true);
    if (!args.out) continue;
    for_each([&](std::int64_t offset, A x, A dy) {
      const A value = (x - map.centre) * map.slope + map.offset;
      Access::store(elements(args.out), offset, {args.dy ? value + dy * map.gain : value});
    });
  }
}

/// False, with nothing done, where three launches that use the whole device would be faster.
template <class Access>
bool normalise_whole_channels(const BatchNormArgs& args, const Columns& columns) {
  const int processors = properties().multiprocessors;
  int threads = kLargestBlock<Access>;
  const auto crowds = [&] { return threads > kBlock && columns.count * threads > processors * kLargestBlock<Access>; };
  while (threads > 64 && (columns.rows <= threads * kInFlight / 4 || crowds())) threads /= 2;
  const bool fills = 4 * columns.count >= 3 * processors;
  if (columns.adjacent || !args.needs_sums() || columns.rows > threads * kInFlight * (fills ? 12 : 2)) return false;
  launch(args.dy ? channel_kernel<Access, true> : channel_kernel<Access, false>,
         {.grid = columns.count, .block = threads, .early = true}, args, columns);
  return true;
}

template <class Access>
void normalise(BatchNormArgs args) {
  using A = typename Access::Value;
  // A launch costs about as much as this many iterations of a thread's loads. Up to that, the rows are not split among
  // blocks, which can save the launch that merges the blocks' sums.
  constexpr int kRoundsOfALaunch = 3;
  const Columns columns(args.x, Access::kWidth);
  if (normalise_whole_channels<Access>(args, columns)) return;
  const std::int64_t channels = args.x.shape[1], across = ceil_div(columns.count, columns.lanes);
  const std::int64_t rounds = ceil_div(columns.rows, kBlock / columns.lanes * kInFlight / 2);
  const auto down = static_cast<int>(
      rounds <= kRoundsOfALaunch
          ? 1
          : std::clamp<std::int64_t>(properties().multiprocessors * kResident<Access> / across, 1, rounds));
  const LaunchConfig config{.grid = {across, down}, .block = kBlock, .early = true};
  const Buffer partials(current_device(), channels * down * sizeof(ChannelSums));
  const Buffer maps(current_device(), channels * sizeof(ChannelMap<A>));
  if (!args.maps) args.maps.data = maps.data();
  if (args.needs_sums())
    launch(args.dy ? sums_kernel<Access, true> : sums_kernel<Access, false>, config, partials.data<ChannelSums>(), args,
           columns);
  const int summed = args.needs_sums() ? down : 0;
  const bool by_warp = summed > 8;
  if (summed != 1 || !columns.has_few_channels(Access::kWidth))
    launch(by_warp ? publish_kernel<A, true> : publish_kernel<A, false>,
           one_thread_each(channels * (by_warp ? properties().warp_size : 1)), partials.data<ChannelSums>(), summed,
           args);
  if (args.out) launch(args.dy ? map_kernel<Access, true> : map_kernel<Access, false>, config, args, columns);
}

}  // namespace

void normalise_channels(const BatchNormArgs& args) {
  const std::int64_t count = args.x.shape[0] * args.x.shape[2];
  if (count <= (args.x.shape[1] >= kBlock * properties().multiprocessors ? 64 : 8) && args.x.dtype != f64)
    return dispatch_float(args.x.dtype, [&](auto zero) {
      launch(small_channels_kernel<ByPack<decltype(zero), 1>>, one_thread_each(args.x.shape[1]), args);
    });
  const std::int64_t contiguous = args.x.shape[args.x.shape[2] == 1 ? 1 : 2];
  // Planes of 14 by 14 are common, and hold whole packs of 8 bytes.
  if (size_of(args.x.dtype) == 2 && contiguous % 8 == 4 && is_aligned(args.x.data, 8) && is_aligned(args.dy.data, 8) &&
      is_aligned(args.out.data, 8))
    return (args.x.dtype == f16 ? normalise<ByPack<Half, 4>> : normalise<ByPack<BFloat16, 4>>)(args);
  dispatch_packs(args.x.dtype, contiguous, {args.x, args.dy, args.out},
                 [&](auto access) { normalise<decltype(access)>(args); });
}

}  // namespace retape::detail::gpu
