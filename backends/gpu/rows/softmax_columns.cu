// Softmax along an axis that is not the last, such as an image's channels. Threads walk down their columns to find the
// totals, and up again to apply them, which finds the last rows still in the cache. Where the columns are too few to
// fill the device, the threads of a block share them, and then also several blocks, which takes three launches.

#include <bit>
#include <optional>
#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/softmax.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 256;
/// Fewer elements would leave too few threads if each took whole packs.
constexpr std::int64_t kLarge = 1 << 20;

/// Forward and Backward each describe a pass down a column. term() gives one element's Summary, finished() completes
/// the column's merged Summary, and result() computes an output element from that, the input element and dy.
struct Forward {
  using Summary = Exponentials;
  static constexpr bool kHasUpstream = false;
  bool log;

  __device__ __forceinline__ static Summary term(float x, float /*dy*/) { return {x, 1}; }
  __device__ __forceinline__ Summary finished(Summary all) const {
    const float sum = all.maximum == INFINITY ? NAN : all.sum;
    return {all.maximum, log ? logf(sum) : fast_reciprocal(sum)};
  }
  __device__ __forceinline__ float result(Summary all, float x, float /*dy*/) const {
    return log ? x - all.maximum - all.sum : fast_exp(x - all.maximum) * all.sum;
  }
};

struct Backward {
  using Summary = Total;
  static constexpr bool kHasUpstream = true;
  bool log;

  __device__ __forceinline__ Summary term(float y, float dy) const { return {log ? dy : dy * y}; }
  __device__ __forceinline__ static Summary finished(Summary all) { return all; }
  __device__ __forceinline__ float result(Summary all, float y, float dy) const {
    return log ? dy - fast_exp(y) * all.value : y * (dy - all.value);
  }
};

enum class Stage : std::uint8_t { whole, summarise, apply };

/// Contiguous [outer, n, inner], as `count` columns that are one pack wide. A block takes `lanes` of them.
template <class T, class Summary>
struct Columns {
  T* out;
  const T *in, *dy;
  std::int64_t count, n, inner;
  Divisor packs_in_row;
  int lanes;
  Stage stage = Stage::whole;
  Summary* summaries = nullptr;  // [gridDim.y, outer * inner]; merge_summaries() leaves the totals in the first row
};

/// Calls visit(offset, a pack of `in`, one of dy) for some rows, `step` elements apart, with several loads in flight.
template <int kWidth, bool kHasUpstream, class T, class Visit>
__device__ __forceinline__ void walk(const T* in, const T* dy, std::int64_t at, std::int64_t step, int rows,
                                     const Visit& visit) {
  constexpr int kInFlight = kWidth > 1 ? 4 : sizeof(T) == 2 && !kHasUpstream ? 16 : 8;
#pragma unroll 1
  for (int left = rows; left > 0; left -= kInFlight, at += kInFlight * step) {
    Pack<T, kWidth> first[kInFlight] = {}, second[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i < left) first[i] = load_pack<kWidth>(in + at + i * step);
      if (i < left && kHasUpstream) second[i] = load_pack<kWidth>(dy + at + i * step);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (i < left) visit(at + i * step, first[i], second[i]);
  }
}

/// Merges the summaries of the threads that share a column, and gives all of them the result.
template <class Summary, int kWidth>
__device__ __forceinline__ void merge_in_block(Summary (&own)[kWidth], int lanes) {
  __shared__ Summary shared[kWidth][kBlock];
  const int row = threadIdx.x / lanes;
#pragma unroll 1
  for (int rows = kBlock / lanes; rows > 1; rows = ceil_div(rows, 2)) {
    __syncthreads();
#pragma unroll
    for (int e = 0; e < kWidth; ++e) shared[e][threadIdx.x] = own[e];
    __syncthreads();
    if (row >= rows / 2) continue;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) own[e] = own[e] + shared[e][threadIdx.x + ceil_div(rows, 2) * lanes];
  }
#pragma unroll
  for (int e = 0; e < kWidth; ++e)
    if (row == 0) shared[e][threadIdx.x] = own[e];
  __syncthreads();
#pragma unroll
  for (int e = 0; e < kWidth; ++e) own[e] = shared[e][threadIdx.x - row * lanes];
}

template <class Pass, class T, int kWidth>
__global__ void __launch_bounds__(kBlock) columns_kernel(const Pass pass, const Columns<T, typename Pass::Summary> c) {
  using Summary = typename Pass::Summary;
  const int block_rows = kBlock / c.lanes, row = threadIdx.x / c.lanes, all_rows = block_rows * gridDim.y;
  const int first_row = blockIdx.y * block_rows + row;
  const int own_rows = row < block_rows ? static_cast<int>(ceil_div(c.n - first_row, all_rows)) : 0;
  const std::int64_t step = all_rows * c.inner;
  await_previous_kernel();
  for (std::int64_t tile = blockIdx.x; tile * c.lanes < c.count; tile += gridDim.x) {
    const std::int64_t column = tile * c.lanes + threadIdx.x % c.lanes;
    std::int64_t outer = column;
    const std::int64_t pack = c.packs_in_row.divide(outer), start = (outer * c.n + first_row) * c.inner + pack * kWidth;
    const int rows = column < c.count ? own_rows : 0;
    Summary all[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      all[e] = c.stage == Stage::apply && rows > 0 ? c.summaries[column * kWidth + e] : Summary::identity();
    if (c.stage != Stage::apply) {
      walk<kWidth, Pass::kHasUpstream>(c.in, c.dy, start, step, rows, [&](std::int64_t, const auto& x, const auto& dy) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) all[e] = all[e] + pass.term(x[e], dy[e]);
      });
      if (block_rows > 1) merge_in_block(all, c.lanes);
    }
    if (c.stage == Stage::summarise) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        if (row == 0 && column < c.count) c.summaries[(blockIdx.y * c.count + column) * kWidth + e] = all[e];
      continue;
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e) all[e] = pass.finished(all[e]);
    walk<kWidth, Pass::kHasUpstream>(c.in, c.dy, start + (rows - 1) * step, -step, rows,
                                     [&](std::int64_t at, const auto& x, const auto& dy) {
                                       Floats<kWidth> values;
#pragma unroll
                                       for (int e = 0; e < kWidth; ++e) values[e] = pass.result(all[e], x[e], dy[e]);
                                       store_floats(c.out + at, values);
                                     });
  }
}

constexpr int kMergedColumns = 4;

/// A block merges the parts of a few columns.
template <class Summary>
__global__ void __launch_bounds__(kBlock) merge_summaries(Summary* summaries, std::int64_t columns, int parts) {
  constexpr int kRows = kBlock / kMergedColumns, kInFlight = 4;
  const std::int64_t column = std::int64_t{blockIdx.x} * kMergedColumns + threadIdx.x % kMergedColumns;
  await_previous_kernel();
  Summary all[1] = {Summary::identity()};
  for (int first = threadIdx.x / kMergedColumns; first < parts && column < columns; first += kInFlight * kRows) {
    Summary loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = first + i * kRows < parts ? summaries[(first + i * kRows) * columns + column] : Summary::identity();
#pragma unroll
    for (const Summary& part : loaded) all[0] = all[0] + part;
  }
  merge_in_block(all, kMergedColumns);
  if (threadIdx.x < kMergedColumns && column < columns) summaries[column] = all[0];
}

template <class Pass, class T, int kWidth>
void run(Pass pass, const View& out, const View& in, const View& dy) {
  using Summary = typename Pass::Summary;
  constexpr std::int64_t kFewestRows = kWidth == 1 ? 8 : 4, kLineLanes = 128 / (sizeof(T) * kWidth);
  const std::int64_t n = in.shape[1], inner = in.shape[2], count = in.shape[0] * inner / kWidth;
  // The threads that should share a column, so that the device is full.
  LaunchConfig config{.block = kBlock, .early = true};
  const std::int64_t resident = resident_blocks(columns_kernel<Pass, T, kWidth>, config);
  const std::int64_t sharing = std::clamp<std::int64_t>(resident * kBlock / count, 1, ceil_div(n, kFewestRows));
  // A block reads whole cache lines: of several rows if those are short, and otherwise of enough columns. Blocks that
  // have to share their columns anyway take several lines, unless rows start where lines do.
  const std::int64_t row_packs = inner / kWidth, line = row_packs % kLineLanes == 0 ? kLineLanes : 4 * kLineLanes;
  // A small problem waits for launches and not for memory, so its blocks may read single sectors to avoid a split.
  const std::int64_t narrowest = std::max(kBlock / sharing, in.shape.numel() < kLarge ? kLineLanes / 4 : kLineLanes);
  const bool takes_rows = row_packs < kLineLanes && n * row_packs >= 4 * kBlock;
  const bool splits = sharing * (takes_rows ? row_packs : narrowest) > 3 * kBlock;
  const std::int64_t tiles = takes_rows ? in.shape[0] : ceil_div(count, splits ? line : narrowest);
  const auto lanes = static_cast<int>(ceil_div(count, tiles));
  const std::int64_t parts = std::min(resident / tiles, ceil_div(sharing, kBlock / lanes));

  Columns<T, Summary> columns{out.as<T>(), in.as<T>(), dy.as<T>(), count, n, inner, Divisor(inner / kWidth), lanes};
  config.grid = capped_blocks(tiles);
  std::optional<Buffer> summaries;
  if (splits && parts > 1) {
    config.grid.y = parts;
    columns.summaries =
        summaries.emplace(current_device(), parts * count * kWidth * sizeof(Summary)).template data<Summary>();
    columns.stage = Stage::summarise;
    launch(columns_kernel<Pass, T, kWidth>, config, pass, columns);
    launch(merge_summaries<Summary>, {.grid = ceil_div(count * kWidth, kMergedColumns), .block = kBlock, .early = true},
           columns.summaries, count * kWidth, static_cast<int>(parts));
    columns.stage = Stage::apply;
  }
  launch(columns_kernel<Pass, T, kWidth>, config, pass, columns);
}

}  // namespace

void GpuRowKernels::softmax_of_columns(const View& out, const View& in, const View& dy, bool log) {
  const bool packed = in.shape.numel() >= kLarge && in.shape[2] % pack_size(in.dtype) == 0 && is_aligned(in.data) &&
                      is_aligned(dy.data) && is_aligned(out.data);
  dispatch_float(in.dtype, [&]<class T>(T) {
    if (dy) (packed ? run<Backward, T, kPackSize<T>> : run<Backward, T, 1>)({log}, out, in, dy);
    else (packed ? run<Forward, T, kPackSize<T>> : run<Forward, T, 1>)({log}, out, in, dy);
  });
}

}  // namespace retape::detail::gpu
