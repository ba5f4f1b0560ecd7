// Either pass of batch norm sums over each channel and then maps each element. Blocks write partial sums, which are
// added in a fixed order.

#include <retape/backends/gpu/images/kernels.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 256;

/// The packs that a thread has in flight.
constexpr int kInFlight = 8;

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
    const int most_lanes = adjacent ? (width == 1 ? 32 : 8) : 1;
    lanes = static_cast<int>(ceil_div(count, ceil_div(count, most_lanes)));
  }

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
        block_rows(kBlock / all.lanes),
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

/// Writes partial sums [columns, elements of a pack, gridDim.y]. Against cancellation, a thread sums deviations from
/// its own first row, and then re-centres those sums on the channel's pivot in f64.
template <class Access, bool kBackward>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 2)
    sums_kernel(ChannelSums* partials, const RETAPE_GRID_CONSTANT BatchNormArgs args,
                const RETAPE_GRID_CONSTANT Columns columns) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth;
  __shared__ double plains[kWidth][kBlock], weighteds[kWidth][kBlock];
  await_previous_kernel();
  const Share<Access> share(columns);
  typename Access::Loaded centre{};
  double pivots[kWidth] = {};
  if (share.first < share.end) {
    centre = Access::load(elements(args.x), share.offset(share.first));
    const auto top = Access::load(elements(args.x), share.offset(0));
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      pivots[e] = kBackward ? args.statistics[2 * share.channel(e)] : (columns.adjacent ? top[e] : top[0]);
  }
  A plain[kWidth] = {}, weighted[kWidth] = {};
  int count = 0;
  share.template for_each<kBackward, false>(args, [&](std::int64_t /*offset*/, const auto& x, const auto& dy) {
    ++count;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const A deviation = x[e] - centre[e], term = kBackward ? dy[e] : deviation;
      plain[e] += term;
      weighted[e] += term * deviation;
    }
  });
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const ChannelSums sums = ChannelSums{plain[e], weighted[e]}.moved(centre[e] - pivots[e], count, kBackward);
    plains[e][threadIdx.x] = sums.plain;
    weighteds[e][threadIdx.x] = sums.weighted;
  }
  __syncthreads();
  const int e = static_cast<int>(threadIdx.x) / columns.lanes;
  if (e >= kWidth || share.end == 0) return;
  ChannelSums total;
#pragma unroll 8
  for (int row = 0; row < share.block_rows; ++row)
    total = total +
            ChannelSums{plains[e][row * columns.lanes + share.lane], weighteds[e][row * columns.lanes + share.lane]};
  partials[(share.column * kWidth + e) * gridDim.y + blockIdx.y] = total;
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

/// Applies each channel's affine map. It starts from the last rows, which sums_kernel has left in the L2 cache.
template <class Access, bool kBackward>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 2)
    map_kernel(const RETAPE_GRID_CONSTANT BatchNormArgs args, const RETAPE_GRID_CONSTANT Columns columns) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth;
  await_previous_kernel();
  const Share<Access> share(columns);
  if (share.end == 0) return;
  ChannelMap<A> maps[kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const auto member = [&](int i) { return args.member_of_map<A>(i, share.channel(e)); };
    maps[e] = {member(0), member(1), member(2), member(3)};
  }
  share.template for_each<kBackward, true>(args, [&](std::int64_t offset, const auto& x, const auto& dy) {
    std::array<A, kWidth> values;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      values[e] = (x[e] - maps[e].centre) * maps[e].slope + maps[e].offset;
      if constexpr (kBackward) values[e] += dy[e] * maps[e].gain;
    }
    Access::store(elements(args.out), offset, values);
  });
}

template <class Access>
void normalise(BatchNormArgs args) {
  using A = typename Access::Value;
  constexpr int kBlocksToFillAProcessor = 2;
  const Columns columns(args.x, Access::kWidth);
  const std::int64_t channels = args.x.shape[1], across = ceil_div(columns.count, columns.lanes);
  const std::int64_t down = std::clamp<std::int64_t>(properties().multiprocessors * kBlocksToFillAProcessor / across, 1,
                                                     ceil_div(columns.rows, kBlock / columns.lanes * kInFlight / 2));
  const auto parts = static_cast<int>(columns.adjacent ? down : down * Access::kWidth);
  const LaunchConfig config{.grid = {across, down}, .block = kBlock, .early = true};
  const Buffer partials(current_device(), channels * parts * sizeof(ChannelSums));
  const Buffer maps(current_device(), channels * sizeof(ChannelMap<A>));
  if (!args.maps) args.maps.data = maps.data();
  if (args.needs_sums())
    launch(args.dy ? sums_kernel<Access, true> : sums_kernel<Access, false>, config, partials.data<ChannelSums>(), args,
           columns);
  const int summed = args.needs_sums() ? parts : 0;
  const bool by_warp = summed > 8;
  launch(by_warp ? publish_kernel<A, true> : publish_kernel<A, false>,
         one_thread_each(channels * (by_warp ? properties().warp_size : 1)), partials.data<ChannelSums>(), summed,
         args);
  if (args.out) launch(args.dy ? map_kernel<Access, true> : map_kernel<Access, false>, config, args, columns);
}

}  // namespace

void normalise_channels(const BatchNormArgs& args) {
  const std::int64_t contiguous = args.x.shape[args.x.shape[2] == 1 ? 1 : 2];
  dispatch_packs(args.x.dtype, contiguous, {args.x, args.dy, args.out},
                 [&](auto access) { normalise<decltype(access)>(args); });
}

}  // namespace retape::detail::gpu
