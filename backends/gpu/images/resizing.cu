// Adaptive pooling, linear interpolation and their gradients. Each pixel of the result gathers from a rectangle of the
// other image, so neither pass needs atomics.

#include <retape/backends/gpu/images/kernels.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// Where a thread cannot load several channels at once, it takes one pixel of several planes, which share the weights.
template <class Access>
constexpr int kPlanes = Access::kWidth == 1 ? 4 : 1;

/// An item is a pack of channels at one pixel of the result. Few items with large rectangles get several lanes each.
struct Items {
  Divisor packs, pixels;
  SmallDivisor columns;
  std::int64_t count;
  int lanes_down = 1, lanes_across = 1;
};

struct Site {
  std::int64_t group, pack;  // of planes, and of channels
  int pixel, row, column;

  __device__ __forceinline__ Site(const Items& items, std::int64_t item) : group(item) {
    pack = items.packs.divide(group);
    row = pixel = static_cast<int>(items.pixels.divide(group));
    column = items.columns.divide(row);
  }
};

template <class A>
struct Candidate {
  A value;
  int position;

  /// The first maximum or the last NaN, as beats() finds it in one scan.
  __device__ __forceinline__ static Candidate better(Candidate a, Candidate b) {
    const Candidate earlier = a.position < b.position ? a : b, later = a.position < b.position ? b : a;
    return beats(later.value, earlier.value) ? later : earlier;
  }
};

template <class Access, bool kBackward>
__global__ void RETAPE_LAUNCH_BOUNDS(kThreads, 3) resize_kernel(const RETAPE_GRID_CONSTANT PoolArgs args, Items items) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth, kEach = kWidth * kPlanes<Access>;
  const View &from = kBackward ? args.y : args.x, &to = kBackward ? args.x : args.y;
  const int from_width = kBackward ? args.columns.outputs : args.columns.inputs;
  const int lanes = items.lanes_down * items.lanes_across, lane = threadIdx.x & (lanes - 1);
  const int per_block = kThreads / lanes;
  await_previous_kernel();
  for (std::int64_t base = std::int64_t{blockIdx.x} * per_block; base < items.count;
       base += std::int64_t{gridDim.x} * per_block) {
    const std::int64_t item = base + threadIdx.x / lanes;
    const Site site(items, std::min(item, items.count - 1));
    const std::int64_t first_plane = site.group * kPlanes<Access>, channel = site.pack * kWidth;
    const int pixel = site.pixel, row = site.row, column = site.column;
    const Covered rows = kBackward ? args.rows.readers(row) : args.rows.covered(row);
    const Covered columns = kBackward ? args.columns.readers(column) : args.columns.covered(column);

    // Calls use(e, value, offset, position, weight) for this lane's share of the rectangle.
    const auto gather = [&](const auto& use) {
#pragma unroll 1
      for (int r = rows.begin + lane / items.lanes_across; r < rows.end; r += items.lanes_down) {
        const A row_weight = kBackward ? args.rows.weight<A>(r, row) : args.rows.weight<A>(row, r, rows);
#pragma unroll 2
        for (int c = columns.begin + (lane & (items.lanes_across - 1)); c < columns.end; c += items.lanes_across) {
          const A weight = kBackward ? args.columns.weight<A>(c, column) : args.columns.weight<A>(column, c, columns);
          const int position = r * from_width + c;
#pragma unroll
          for (int p = 0; p < kPlanes<Access>; ++p) {
            const std::int64_t offset =
                std::min(first_plane + p, from.shape[0] - 1) * from.strides[0] + position * from.strides[1] + channel;
            const auto values = Access::load(elements(from), offset);
#pragma unroll
            for (int e = 0; e < kWidth; ++e) use(p + e, values[e], offset + e, position, row_weight * weight);
          }
        }
      }
    };

    Candidate<A> results[kEach];
    const bool finds_maxima = !kBackward && !args.average;
#pragma unroll
    for (int e = 0; e < kEach; ++e)
      results[e] = {finds_maxima ? -INFINITY : A{0}, rows.begin * from_width + columns.begin};
    if (args.average) {
      gather([&](int e, A value, std::int64_t, int, A weight) { results[e].value += value * weight; });
    } else if constexpr (kBackward) {
      gather([&](int e, A dy, std::int64_t offset, int, A) {
        results[e].value += args.winners.as<int>()[offset] == pixel ? dy : 0;
      });
    } else {
      gather([&](int e, A value, std::int64_t, int position, A) {
        if (beats(value, results[e].value)) results[e] = {value, position};
      });
    }
    if (lanes > 1) {
      const auto merge = [&](Candidate<A> a, Candidate<A> b) {
        return finds_maxima ? Candidate<A>::better(a, b) : Candidate<A>{a.value + b.value, 0};
      };
#pragma unroll
      for (int e = 0; e < kEach; ++e) results[e] = warp_reduce(results[e], merge, lanes);
    }

#pragma unroll
    for (int p = 0; p < kPlanes<Access>; ++p) {
      if (lane != 0 || item >= items.count || first_plane + p >= to.shape[0]) break;
      const std::int64_t offset = (first_plane + p) * to.strides[0] + pixel * to.strides[1] + channel;
      std::array<A, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        values[e] = results[p + e].value;
        if (finds_maxima && args.winners) args.winners.as<int>()[offset + e] = results[p + e].position;
      }
      Access::store(elements(to), offset, values);
    }
  }
}

/// The two inputs between which an output lies along one axis. At an edge, or if the axis keeps its length, there is
/// one.
template <class A>
struct Neighbours {
  int first, step;
  A share = 0;  // of the second

  __device__ __forceinline__ Neighbours(const Resizing& axis, int output) : first(output), step(0) {
    if (!axis.interpolates) return;
    const double place = axis.place(output);
    first = static_cast<int>(place);
    step = first + 1 < axis.inputs ? 1 : 0;
    share = static_cast<A>(place - first);
  }
  __device__ __forceinline__ A blend(A a, A b) const { return step == 0 ? a : a * (1 - share) + b * share; }
};

/// Interpolation's forward pass has four terms at most, so it needs no loops and all its loads are in flight at once.
template <class Access>
__global__ void RETAPE_LAUNCH_BOUNDS(kThreads, 3)
    interpolate_kernel(const RETAPE_GRID_CONSTANT PoolArgs args, Items items) {
  using A = typename Access::Value;
  constexpr int kWidth = Access::kWidth;
  await_previous_kernel();
  for (std::int64_t item = grid_thread(); item < items.count; item += grid_threads()) {
    const Site site(items, item);
    const Neighbours<A> rows(args.rows, site.row), columns(args.columns, site.column);
    const std::int64_t first_plane = site.group * kPlanes<Access>, channel = site.pack * kWidth;
    const std::int64_t across = columns.step * args.x.strides[1],
                       down = rows.step * args.columns.inputs * args.x.strides[1];
    std::int64_t from = first_plane * args.x.strides[0] +
                        (rows.first * args.columns.inputs + columns.first) * args.x.strides[1] + channel;
    typename Access::Loaded corners[kPlanes<Access>][4];
#pragma unroll
    for (int p = 0; p < kPlanes<Access>; ++p) {
#pragma unroll
      for (int i = 0; i < 4; ++i) corners[p][i] = Access::load(elements(args.x), from + i / 2 * down + i % 2 * across);
      if (first_plane + p + 1 < args.x.shape[0]) from += args.x.strides[0];
    }
    std::int64_t to = first_plane * args.y.strides[0] + site.pixel * args.y.strides[1] + channel;
#pragma unroll
    for (int p = 0; p < kPlanes<Access>; ++p, to += args.y.strides[0]) {
      const auto& at = corners[p];
      std::array<A, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        values[e] = rows.blend(columns.blend(at[0][e], at[1][e]), columns.blend(at[2][e], at[3][e]));
      if (first_plane + p < args.y.shape[0]) Access::store(elements(args.y), to, values);
    }
  }
}

template <bool kBackward>
void run(const PoolArgs& args) {
  const View& to = kBackward ? args.x : args.y;
  const auto side = [](const Resizing& axis) {
    return kBackward ? axis.outputs / axis.inputs : axis.inputs / axis.outputs;
  };
  dispatch_packs(to.dtype, to.shape[2], {args.x, args.y}, [&]<class Access>(Access) {
    const std::int64_t packs = to.shape[2] / Access::kWidth;
    Items items{Divisor(packs), Divisor(to.shape[1]),
                SmallDivisor(kBackward ? args.columns.inputs : args.columns.outputs),
                ceil_div(to.shape[0], kPlanes<Access>) * to.shape[1] * packs};
    const auto has_neighbours = [](const Resizing& axis) { return axis.interpolates || axis.inputs == axis.outputs; };
    if (!kBackward && args.average && has_neighbours(args.rows) && has_neighbours(args.columns))
      return launch(interpolate_kernel<Access>, one_thread_each(items.count), args, items);
    const auto wants_lanes = [&] {
      const int lanes = items.lanes_down * items.lanes_across;
      return lanes < properties().warp_size && items.count * lanes < 512 * properties().multiprocessors;
    };
    // With one channel, neighbouring lanes along a long row also make the loads contiguous.
    const auto coalesces = [&] {
      return to.shape[2] == 1 && items.lanes_across < 16 && 8 * items.lanes_across <= side(args.columns);
    };
    while (coalesces() || (wants_lanes() && 2 * items.lanes_across <= side(args.columns))) items.lanes_across *= 2;
    while (wants_lanes() && 2 * items.lanes_down <= side(args.rows)) items.lanes_down *= 2;
    const std::int64_t blocks = capped_blocks(items.count, kThreads / (items.lanes_down * items.lanes_across));
    launch(resize_kernel<Access, kBackward>, {.grid = blocks, .block = kThreads, .early = true}, args, items);
  });
}

}  // namespace

void resize_images(const PoolArgs& args, bool backward) { backward ? run<true>(args) : run<false>(args); }

}  // namespace retape::detail::gpu
