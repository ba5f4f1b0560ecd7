// A convolution's output, or its input's gradient, as a product: the weight's rows are the result's channels, the
// columns are pixels, and the sum runs over taps and source channels. Channels go on the left because wgmma is fastest
// with 64 rows by many columns, and a layer always has many pixels.

#include <optional>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/images/convolution.hpp>
#include <retape/backends/gpu/sm90/image_maps.hpp>
#include <retape/backends/gpu/sm90/product_f32.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu::sm90 {
namespace {

constexpr int kWidestSplitTile = 128, kMostSplits = 8;

struct Tiling {
  int columns;
  // paired: both warpgroups share each tile, which then has 128 rows. shifts: the taps of a window's row share one load
  // of pixels, which each reads at its own offset.
  bool paired, shifts;
  int splits = 1;  // of the source's channels, where the tiles are too few. Each split writes its own sums in f32.
};

/// The tile counts that a Tiling gives for one problem.
struct Plan {
  Plan(const Gather& g, Tiling chosen)
      : tiling(chosen),
        pixels(g.result.shape[0], g.y.count, tiling.shifts ? columns_for_shifts(g.x) : g.x.count),
        rows(tiling.paired ? 2 * kGroupRows : kGroupRows),
        row_tiles(ceil_div(g.width, rows)),
        groups(g.groups),
        pixel_tiles(ceil_div(pixels.count, tiling.columns)),
        phases_x(g.x.phases),
        split_channels(static_cast<int>(
            round_up(ceil_div(g.source.channels, tiling.splits), kPanelRowBytes / size_of(g.result.dtype)))),
        splits(ceil_div(g.source.channels, split_channels)),
        loaded_pixels(tiling.columns + (tiling.shifts ? g.x.largest_offset : 0)),
        tiles(row_tiles.value() * g.groups * pixel_tiles.value() * g.y.phases * g.x.phases * splits.value()) {}

  Tiling tiling;
  PixelGrid pixels;
  int rows;
  SmallDivisor row_tiles, groups, pixel_tiles, phases_x;
  int split_channels;
  SmallDivisor splits;
  int loaded_pixels, tiles;
};

template <class T, int Columns, bool Transposed>
struct GatherProblem {
  using Element = T;
  static constexpr int kColumns = Columns, kDepth = kRowLength<T>;
  static constexpr bool kLeftTransposed = Transposed, kRightTransposed = false, kMaySplit = Columns <= kWidestSplitTile;

  TensorMap left_map, right_map;
  Schedule schedule;
  Gather g;
  Plan plan;
  bool aligned_result;
  float* partials;  // for each split, laid out like the result
  std::int64_t partial_size;

  struct Tile {
    int channel, group, pixel, phase_y, phase_x, split, first_term, end_term;
    Steps steps;
  };

  __device__ __forceinline__ Tile tile(int index) const {
    Tile t;
    t.channel = plan.row_tiles.divide(index) * plan.rows;
    t.split = kMaySplit ? plan.splits.divide(index) : 0;
    t.first_term = t.split * plan.split_channels;
    t.end_term = kMaySplit ? min(t.first_term + plan.split_channels, g.source.channels) : g.source.channels;
    t.group = plan.groups.divide(index);
    t.pixel = plan.pixel_tiles.divide(index) * Columns;
    t.phase_x = plan.phases_x.divide(index);
    t.phase_y = index;
    const Taps& columns = g.x.taps[t.phase_x];
    const bool shifts = plan.tiling.shifts;
    const int loads = g.y.taps[t.phase_y].count * (shifts ? min(columns.count, 1) : columns.count);
    const int terms = t.end_term - t.first_term;
    t.steps = {.loads = loads * ceil_div(terms, kDepth),
               .uses = shifts ? columns.count : 1,
               .first_shift = shifts ? columns.offset : 0,
               .full_loads = loads * (terms / kDepth),
               .last_depth = ceil_div(terms % kDepth, 16)};
    return t;
  }

  template <class Queue>
  __device__ __forceinline__ void load_left(const Tile& t, int part, Queue& queue) const {
    const Taps rows = g.y.taps[t.phase_y], columns = g.x.taps[t.phase_x];
    const int taps_x = static_cast<int>(g.weight.shape[3]), row = t.channel + part * kGroupRows;
    for (int term = t.first_term; term < t.end_term; term += kDepth) {
      for (int m = 0; m < rows.count; ++m) {
        int tap = (rows.first + m * g.y.tap_step) * taps_x + columns.first;
#pragma unroll 1
        for (int n = 0; n < columns.count; ++n, tap += g.x.tap_step) {
          queue.fill(kGroupRows / kDepth * left_map.bytes, [&](char* slot, Barrier& full) {
#pragma unroll
            for (int i = 0; i < kGroupRows; i += kDepth)
              copy_weights(slot + i * kPanelRowBytes, full, left_map, Transposed ? row + i : term, tap,
                           Transposed ? term : row + i, t.group);
          });
        }
      }
    }
  }

  template <class Queue>
  __device__ __forceinline__ void load_right(const Tile& t, Queue& queue) const {
    const Taps rows = g.y.taps[t.phase_y];
    Taps columns = g.x.taps[t.phase_x];
    if (plan.tiling.shifts) columns = {.count = min(columns.count, 1), .offset = 0};
    const Pixel at = plan.pixels[t.pixel], first{at.image, g.y.source(at.row), g.x.source(at.column)};
    for (int term = t.first_term; term < t.end_term; term += kDepth) {
      for (int m = 0; m < rows.count; ++m) {
#pragma unroll 1
        for (int n = 0; n < columns.count; ++n) {
          queue.fill(right_map.bytes, [&](char* slot, Barrier& full) {
            copy_pixels(slot, full, right_map, t.group * g.source.pitch + term, first,
                        rows.offset + m * g.y.offset_step, columns.offset + n * g.x.offset_step);
          });
        }
      }
    }
  }

  __device__ __forceinline__ float bias(const Tile& t, int row) const {
    return g.bias && t.split == 0 && t.channel + row < g.width
               ? to_float(g.bias.as<T>()[t.group * g.width + t.channel + row])
               : 0;
  }

  __device__ __forceinline__ void store(const Tile& t, int part, Fragment<Columns>& sums,
                                        EpilogueScratch<T, Columns>& scratch) const {
    const int channel = t.channel + part * kGroupRows, channels = g.width - channel;
    if (channels <= 0) return;
    const std::int64_t first = (t.group * g.width + channel) * g.result.strides[1];
    T* out = g.result.as<T>() + first;
    sync_group();
#pragma unroll
    for (int i = threadIdx.x % kGroupThreads; i < Columns; i += kGroupThreads)
      scratch.offsets[i] = result_offset(g, plan.pixels[t.pixel + i], t.phase_y, t.phase_x);
    if (kMaySplit && partials != nullptr) {
      sync_group();
      store_partial(partials + t.split * partial_size + first, channels, sums, scratch.offsets);
    } else if constexpr (sizeof(T) == 4) {
      sync_group();
      store_pairs(out, channels, sums, scratch.offsets);
    } else {
#pragma unroll
      for (int panel = 0; panel < Columns / kPanelColumns; ++panel) {
        if (panel > 0) sync_group();
        stage_transposed(scratch.staging, sums.at + 32 * panel);
        sync_group();
        store_staged(out, channels, scratch.staging, scratch.offsets + panel * kPanelColumns);
      }
    }
  }

 private:
  __device__ __forceinline__ void store_partial(float* out, int channels, const Fragment<Columns>& sums,
                                                const std::int64_t* offsets) const {
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) {
      const int row = sum_row<T>(sums.half(i));
      const std::int64_t offset = offsets[fragment_column() + sums.offset(i)];
      if (offset >= 0 && row < channels) out[offset + row * g.result.strides[1]] = sums.at[i];
    }
  }

  /// In f32 a thread has two neighbouring channels of each of its pixels.
  __device__ __forceinline__ void store_pairs(T* out, int channels, Fragment<Columns>& sums,
                                              const std::int64_t* offsets) const {
    const int row = sum_row<T>(0);
    const std::int64_t stride = g.result.strides[1];
    if (row >= channels) return;
    out += row * stride;
    const auto for_each_pixel = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < sums.kSize; i += 4) {
        const auto two = *reinterpret_cast<const longlong2*>(offsets + fragment_column() + sums.offset(i));
        if (two.x >= 0) visit(out + two.x, sums.at[i], sums.at[i + 2]);
        if (two.y >= 0) visit(out + two.y, sums.at[i + 1], sums.at[i + 3]);
      }
    };
    if (g.accumulate) {  // in a pass of its own and without branches, so that all the loads are in flight at once
#pragma unroll
      for (int i = 0; i < sums.kSize; ++i) {
        const std::int64_t offset = std::max<std::int64_t>(offsets[fragment_column() + sums.offset(i)], 0);
        sums.at[i] += out[offset + (sums.half(i) == 1 && row + 1 < channels ? stride : 0)];
      }
    }
    if (aligned_result) return for_each_pixel([](T* at, float a, float b) { *reinterpret_cast<float2*>(at) = {a, b}; });
    for_each_pixel([&](T* at, float a, float b) {
      *at = a;
      if (row + 1 < channels) at[stride] = b;
    });
  }

  /// Rounds the sums of 64 pixels and transposes them into shared memory, as one row of 64 channels for each pixel.
  __device__ __forceinline__ static void stage_transposed(char* staging, const float* sums) {
    const int lane = lane_id();
    const std::uint32_t first =
        shared_address(staging) + swizzled(lane / 16 * 8 + lane % 8, warp_id() % kGroupWarps * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < 32; i += 8)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       first + 2 * i * kPanelRowBytes),
                   "r"(narrow_pair<T>(sums[i], sums[i + 1])), "r"(narrow_pair<T>(sums[i + 2], sums[i + 3])),
                   "r"(narrow_pair<T>(sums[i + 4], sums[i + 5])), "r"(narrow_pair<T>(sums[i + 6], sums[i + 7]))
                   : "memory");
  }

  /// Lanes follow the axis along which the result is contiguous.
  __device__ __forceinline__ void store_staged(T* out, int channels, const char* staging,
                                               const std::int64_t* offsets) const {
    const int thread = threadIdx.x % kGroupThreads;
    const std::int64_t stride = g.result.strides[1];
    if (aligned_result) {
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int pixel = thread / 8 + 16 * pass, chunk = thread % 8;
        const uint4 values = *reinterpret_cast<const uint4*>(staging + swizzled(pixel, chunk));
        const std::int64_t offset = offsets[pixel];
        if (offset >= 0 && chunk * 8 < channels) *reinterpret_cast<uint4*>(out + offset + chunk * 8) = values;
      }
    } else if (stride == 1 && channels > 8) {
      const int channel = thread % 64;
#pragma unroll 4
      for (int pixel = channel < channels ? thread / 64 : 64; pixel < 64; pixel += 2) {
        const T value = reinterpret_cast<const T*>(staging + swizzled(pixel, channel / 8))[channel % 8];
        if (offsets[pixel] >= 0) out[offsets[pixel] + channel] = value;
      }
    } else if (const int pixel = thread % 64; offsets[pixel] >= 0) {
#pragma unroll 1
      for (int channel = thread / 64 * 8; channel < min(channels, 64); channel += 16) {
        const auto values = *reinterpret_cast<const Pack<T>*>(staging + swizzled(pixel, channel / 8));
        auto* next = reinterpret_cast<std::uint16_t*>(out + offsets[pixel] + channel * stride);
#pragma unroll
        for (int i = 0; i < 8; ++i, next += stride)
          if (channel + i < channels) *next = static_cast<std::uint16_t>(values.words[i / 2] >> (i % 2 * 16));
      }
    }
  }
};

double estimated_cycles(const Gather& g, const Plan& plan) {
  const DType dtype = g.result.dtype;
  const int parts = plan.rows / kGroupRows;
  const double rows = static_cast<double>(g.weight.shape[2]) / g.y.phases;
  const double columns = static_cast<double>(g.weight.shape[3]) / g.x.phases;
  const int channels = std::min(g.source.channels, plan.split_channels), splits = plan.splits.value();
  const double depth = static_cast<double>(round_up(channels * size_of(dtype), 32)) / kPanelRowBytes;
  const double steps = rows * columns * depth, loads = plan.tiling.shifts ? rows * depth : steps;
  const double bytes = (steps * plan.rows + loads * plan.loaded_pixels) * kPanelRowBytes;
  constexpr double kLaunch = 5000, kSumsPerCycle = 200;
  const double summing =
      splits > 1 ? kLaunch + static_cast<double>(splits * g.result.shape.numel()) / kSumsPerCycle : 0;
  return total_cycles(plan.tiles, plan.tiling.paired, main_loop_cycles(dtype, plan.tiling.columns, parts, steps, bytes),
                      300 + 10.0 * plan.tiling.columns) +
         summing;
}

bool has_no_gaps(const View& x) {
  std::int64_t last = 0;
  for (int axis = 0; axis < x.shape.rank(); ++axis) last += (x.shape[axis] - 1) * x.strides[axis];
  return last + 1 == x.shape.numel();
}

Plan best_plan(const Gather& g) {
  Plan best(g, {128, false, false});
  for (const int columns : {64, 128, 192, 256}) {
    const int most_splits = columns <= kWidestSplitTile && has_no_gaps(g.result) ? kMostSplits : 1;
    for (const bool paired : {false, true}) {
      for (const bool shifts : {false, true}) {
        if ((shifts && columns_for_shifts(g.x) == 0) || (columns != 128 && g.result.dtype == f32)) continue;
        for (int splits = 1; splits <= most_splits; splits *= 2) {
          const Plan plan(g, {columns, paired, shifts, splits});
          // Narrow tiles and splits only fill an idle device.
          if ((columns == 64 || splits > 1) && plan.tiles > properties().multiprocessors) break;
          if (estimated_cycles(g, plan) < estimated_cycles(g, best)) best = plan;
        }
      }
    }
  }
  return best;
}

template <class T, int Columns, bool Transposed>
void run(const Gather& g, const Plan& plan) {
  using Problem = GatherProblem<T, Columns, Transposed>;
  const std::int64_t size = g.result.shape.numel(), splits = plan.splits.value();
  std::optional<Buffer> scratch;
  float* const partials =
      splits > 1 ? scratch.emplace(current_device(), splits * size * sizeof(float)).data<float>() : nullptr;
  launch_product<EngineFor<Problem>>(
      Problem{weight_map(g.weight, g.groups),
              pixel_map(g.source, g.y, g.x, plan.pixels.columns.value(), plan.loaded_pixels),
              {plan.tiles, plan.rows / kGroupRows, g.x.offset_step, 0},
              g,
              plan,
              has_aligned_pixels(g.result) && g.width % kPackSize<T> == 0,
              partials,
              size});
  if (partials != nullptr)
    primitives().reduce(ReduceOp::sum, {g.result.data, g.result.dtype, {1, size}, {size, 1}},
                        {partials, f32, {1, splits, size}, {splits * size, size, 1}}, g.accumulate);
}

}  // namespace

void gather(const Gather& g) {
  const Plan plan = best_plan(g);
  dispatch_tile<64>(g.result.dtype, plan.tiling.columns, [&]<class T, int Columns>() {
    g.transposed ? run<T, Columns, true>(g, plan) : run<T, Columns, false>(g, plan);
  });
}

}  // namespace retape::detail::gpu::sm90
