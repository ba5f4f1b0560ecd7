#include <optional>
#include <retape/backends/gpu/primitives/map.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>
#include <utility>

namespace retape::detail::gpu {
namespace {

struct Identity {
  template <class Value>
  __device__ __forceinline__ Value operator()(const std::array<Value, 1>& x) const {
    return x[0];
  }
};

/// Fills with a 32-bit pattern. A Scalar could not carry arbitrary bits, since it is converted by value.
struct Pattern {
  std::uint32_t bits;
  __device__ __forceinline__ float operator()(const Floats<1>& /*x*/) const { return __uint_as_float(bits); }
};

/// Moves whole words of any dtype as f32, which keeps their bits, and removes them from the Map.
template <class Op>
void run_as_words(Map<1>& map, const Op& op) {
  const DType dtype = map.arrays[0].dtype;
  const auto bytes = static_cast<std::int64_t>(size_of(dtype));
  const bool repeats = map.arrays[1].data != nullptr && map.layout.strides[0][1] == 0;
  if (repeats || !map.has_packs(pack_size(dtype))) return;
  // Only a long vector is worth a second launch for the elements after its last word.
  constexpr std::int64_t kLong = 1 << 16;
  const std::int64_t whole = map.layout.sizes[0] * bytes / 4 * 4 / bytes;
  if (whole < map.layout.sizes[0] && whole < kLong) return;
  Map<1> words = map;
  words.layout.sizes[0] = whole * bytes / 4;
  for (int axis = 1; axis < words.layout.rank; ++axis) {
    for (std::int64_t& stride : words.layout.strides[axis]) stride = stride * bytes / 4;
  }
  words.arrays[0].dtype = words.arrays[1].dtype = f32;
  words.run_packs<float>(op);
  if (words.layout.sizes[0] == 0) map.skip(whole);
}

constexpr int kCopiesEach = 4;

/// The indexer's views are out and in.
template <class Bits>
__device__ __forceinline__ void copy_bits(Bits* out, const Bits* in, const Indexer<2>& indexer) {
  for (std::int64_t first = grid_thread(); first < indexer.count(); first += kCopiesEach * grid_threads()) {
    std::int64_t places[kCopiesEach];
    Bits bits[kCopiesEach];
#pragma unroll
    for (int u = 0; u < kCopiesEach; ++u) {
      if (first + u * grid_threads() >= indexer.count()) break;
      const auto offsets = indexer.offsets(first + u * grid_threads());
      places[u] = offsets[0];
      bits[u] = in[offsets[1]];
    }
#pragma unroll
    for (int u = 0; u < kCopiesEach; ++u)
      if (first + u * grid_threads() < indexer.count()) out[places[u]] = bits[u];
  }
}

template <class Bits>
__global__ void copy_strided(Bits* out, const Bits* in, const RETAPE_GRID_CONSTANT Indexer<2> indexer) {
  await_previous_kernel();
  copy_bits(out, in, indexer);
}

/// Kernel parameters are limited to 4 KiB.
constexpr int kMostSources = 256;

struct Copies {
  void* out;
  std::int64_t step;
  Indexer<2> indexer;
  const void* sources[kMostSources] = {};
};

template <class Bits>
__global__ void copy_from_each(const RETAPE_GRID_CONSTANT Copies copies) {
  await_previous_kernel();
  copy_bits(static_cast<Bits*>(copies.out) + blockIdx.y * copies.step,
            static_cast<const Bits*>(copies.sources[blockIdx.y]), copies.indexer);
}

/// A square is one thread's share of a transposition: 8 by 8 elements of 2 bytes, or 4 by 4 of 4 bytes. A block has 16
/// by 16 squares.
constexpr int kSquares = 16;

struct Transposition {
  void* out;
  const void* in;
  std::int64_t out_squares, in_squares;  // along the contiguous axis of `out`, and of `in`; or elements, if unpacked
  std::int64_t out_stride, in_stride;    // along each array's other axis
  Divisor out_tiles, in_tiles;
  Indexer<2> matrices;
  std::int64_t tiles;
};

/// Where a tile starts: along the contiguous axes of `out` and of `in`, and in which matrix.
struct TileOrigin {
  std::int64_t x, y;
  Indexer<2>::Offsets matrix;

  __device__ __forceinline__ TileOrigin(const Transposition& args, std::int64_t tile, int side)
      : x(args.out_tiles.divide(tile) * side),
        y(args.in_tiles.divide(tile) * side),
        matrix(args.matrices.offsets(tile)) {}
};

/// Each thread transposes a square in its registers, and swaps it with the thread across the block's diagonal, so that
/// warps read and write whole cache lines.
template <class Bits>
__global__ void __launch_bounds__(kSquares* kSquares) transpose(const RETAPE_GRID_CONSTANT Transposition args) {
  constexpr int kSide = 16 / sizeof(Bits), kPerWord = 4 / sizeof(Bits);
  struct alignas(16) Line {
    std::uint32_t words[4];
  };
  __shared__ Line turned[kSide][kSquares][kSquares];  // the last index is swizzled against bank conflicts
  await_previous_kernel();
  const int fast = threadIdx.x % kSquares, slow = threadIdx.x / kSquares;
  for (std::int64_t tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    const auto [x, y, offsets] = TileOrigin(args, tile, kSquares);
    if (x + slow < args.out_squares && y + fast < args.in_squares) {
      const Bits* in =
          static_cast<const Bits*>(args.in) + offsets[1] + ((x + slow) * args.in_stride + y + fast) * kSide;
      Line lines[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) lines[i] = *reinterpret_cast<const Line*>(in + i * args.in_stride);
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        Line line{};
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
          const std::uint32_t element = static_cast<Bits>(lines[i].words[j / kPerWord] >> (j % kPerWord * 16));
          line.words[i / kPerWord] |= element << (i % kPerWord * 16);
        }
        turned[j][fast][slow ^ fast] = line;
      }
    }
    __syncthreads();
    if (x + fast < args.out_squares && y + slow < args.in_squares) {
      Bits* out = static_cast<Bits*>(args.out) + offsets[0] + ((y + slow) * args.out_stride + x + fast) * kSide;
#pragma unroll
      for (int j = 0; j < kSide; ++j)
        *reinterpret_cast<Line*>(out + j * args.out_stride) = turned[j][slow][slow ^ fast];
    }
    __syncthreads();
  }
}

constexpr int kTileSide = 32, kTileRowsAtOnce = 4;

/// For odd sizes and alignments: a block turns a tile of single elements in shared memory.
template <class Bits>
__global__ void __launch_bounds__(kTileSide* kTileRowsAtOnce)
    transpose_elements(const RETAPE_GRID_CONSTANT Transposition args) {
  __shared__ std::uint32_t turned[kTileSide][kTileSide + 1];  // padded against bank conflicts
  await_previous_kernel();
  const int fast = threadIdx.x % kTileSide, slow = threadIdx.x / kTileSide;
  for (std::int64_t tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    const auto [x, y, offsets] = TileOrigin(args, tile, kTileSide);
    const Bits* in = static_cast<const Bits*>(args.in) + offsets[1] + (x + slow) * args.in_stride + y + fast;
    Bits* out = static_cast<Bits*>(args.out) + offsets[0] + (y + slow) * args.out_stride + x + fast;
#pragma unroll
    for (int i = 0; i < kTileSide; i += kTileRowsAtOnce)
      turned[slow + i][fast] =
          x + slow + i < args.out_squares && y + fast < args.in_squares ? in[i * args.in_stride] : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTileSide; i += kTileRowsAtOnce)
      if (x + fast < args.out_squares && y + slow + i < args.in_squares)
        out[i * args.out_stride] = static_cast<Bits>(turned[fast][slow + i]);
    __syncthreads();
  }
}

constexpr int kTileBits = 10, kTileThreads = 128, kShortestSide = 4;

/// Views 0 and 1 of each indexer are `out` and `in`.
struct RunTransposition {
  void* out;
  const void* in;
  Indexer<2> along_out, along_in;  // the innermost axes of `out`, and of `in`, each of them one run of memory
  int out_bits;                    // a tile has 2^out_bits elements along `out`
  Divisor out_tiles, in_tiles;
  Indexer<2> matrices;
  std::int64_t tiles;
};

/// As transpose_elements, for axes too short to fill its tiles: a side of the tile may span several axes.
template <class Bits>
__global__ void __launch_bounds__(kTileThreads) transpose_runs(const RETAPE_GRID_CONSTANT RunTransposition args) {
  constexpr int kTile = 1 << kTileBits, kLongestSide = kTile / kShortestSide;
  __shared__ std::uint32_t turned[kTile + kLongestSide];         // its rows are padded against bank conflicts
  __shared__ std::int64_t starts[kLongestSide + kShortestSide];  // of the tile's runs in `in`, then in `out`
  const int in_bits = kTileBits - args.out_bits, wide = 1 << args.out_bits, high = 1 << in_bits;
  await_previous_kernel();
  for (std::int64_t tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    std::int64_t rest = tile;
    const std::int64_t first_x = args.out_tiles.divide(rest) * wide, first_y = args.in_tiles.divide(rest) * high;
    const int xs = static_cast<int>(std::min<std::int64_t>(args.along_out.count() - first_x, wide));
    const int ys = static_cast<int>(std::min<std::int64_t>(args.along_in.count() - first_y, high));
    for (int i = threadIdx.x; i < xs + ys; i += kTileThreads)
      starts[i] = i < xs ? args.along_out.offsets(first_x + i)[1] : args.along_in.offsets(first_y + i - xs)[0];
    const auto matrix = args.matrices.offsets(rest);
    const Bits* in = static_cast<const Bits*>(args.in) + matrix[1] + first_y;
    Bits* out = static_cast<Bits*>(args.out) + matrix[0] + first_x;
    __syncthreads();
    Bits loaded[kTile / kTileThreads];
#pragma unroll
    for (int i = 0; i < kTile / kTileThreads; ++i) {
      const int e = i * kTileThreads + threadIdx.x, x = e >> in_bits, y = e & (high - 1);
      loaded[i] = x < xs && y < ys ? in[starts[x] + y] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTile / kTileThreads; ++i) {
      const int e = i * kTileThreads + threadIdx.x;
      turned[e + (e >> in_bits)] = loaded[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile / kTileThreads; ++i) {
      const int e = i * kTileThreads + threadIdx.x, x = e & (wide - 1), y = e >> args.out_bits;
      if (x < xs && y < ys) out[starts[xs + y] + x] = static_cast<Bits>(turned[x * (high + 1) + y]);
    }
    __syncthreads();
  }
}

/// Moves from `rest` the axes that make up the view's innermost run of memory, until the run is long.
Indexer<2> take_run(Layout<2>& rest, int view, int spared_axis) {
  constexpr std::int64_t kLongRun = 32;
  Layout<2> run{.rank = 0};
  for (std::int64_t length = 1; length < kLongRun;) {
    int axis = 0;
    while (axis < rest.rank && (rest.sizes[axis] == 1 || rest.strides[axis][view] != length)) ++axis;
    if (axis == rest.rank || axis == spared_axis) break;
    run.strides[run.rank] = rest.strides[axis];
    length *= run.sizes[run.rank++] = std::exchange(rest.sizes[axis], 1);
  }
  run.rank = std::max(run.rank, 1);
  return Indexer(run);
}

/// False, with nothing done, if most of each tile would be empty. `in` is contiguous along the axis `across`.
bool run_with_short_axes(const Map<1>& map, int across) {
  constexpr std::int64_t kShortestWrittenRun = 8;
  Layout<2> rest = map.layout;
  const Indexer<2> along_out = take_run(rest, 0, across), along_in = take_run(rest, 1, -1), matrices(rest);
  const std::int64_t xs = along_out.count(), ys = along_in.count();
  if (xs < kShortestWrittenRun || ys < kShortestSide || 3 * xs * ys < 1 << kTileBits) return false;
  const auto bits_for = [](std::int64_t size) {
    return std::min<int>(std::bit_width(static_cast<std::uint64_t>(size - 1)), kTileBits / 2);
  };
  const int out_bits = xs < ys ? bits_for(xs) : kTileBits - bits_for(ys);
  const std::int64_t out_tiles = ceil_div(xs, 1 << out_bits), in_tiles = ceil_div(ys, 1 << (kTileBits - out_bits));
  const std::int64_t tiles = out_tiles * in_tiles * matrices.count();
  launch(size_of(map.arrays[0].dtype) == 2 ? transpose_runs<std::uint16_t> : transpose_runs<std::uint32_t>,
         {.grid = capped_blocks(tiles), .block = kTileThreads, .early = true},
         {map.arrays[0].data, map.arrays[1].data, along_out, along_in, out_bits, Divisor(out_tiles), Divisor(in_tiles),
          matrices, tiles});
  return true;
}

/// False, with nothing done, unless the two arrays are contiguous along different axes, with whole packs or long runs.
bool run_transposed(const Map<1>& map) {
  const std::size_t bytes = size_of(map.arrays[0].dtype);
  const int side = pack_size(map.arrays[0].dtype);
  Layout<2> layout = map.layout;
  int across = 1;
  while (across < layout.rank && layout.strides[across][1] != 1) ++across;
  if ((bytes != 2 && bytes != 4) || across == layout.rank || layout.strides[0][0] != 1) return false;
  bool packed = is_aligned(map.arrays[0].data) && is_aligned(map.arrays[1].data) && layout.sizes[0] % side == 0 &&
                layout.sizes[across] % side == 0;
  for (int axis = 0; axis < layout.rank; ++axis) {
    packed &=
        (axis == 0 || layout.strides[axis][0] % side == 0) && (axis == across || layout.strides[axis][1] % side == 0);
  }
  const auto filled = [&](int axis) { return std::min<std::int64_t>(layout.sizes[axis], +kTileSide); };
  if (!packed && 3 * filled(0) * filled(across) < kTileSide * kTileSide) return run_with_short_axes(map, across);

  const std::int64_t out_squares = std::exchange(layout.sizes[0], 1) / (packed ? side : 1);
  const std::int64_t in_squares = std::exchange(layout.sizes[across], 1) / (packed ? side : 1);
  const int tile_side = packed ? kSquares : kTileSide;
  const std::int64_t out_tiles = ceil_div(out_squares, tile_side), in_tiles = ceil_div(in_squares, tile_side);
  const Indexer matrices(layout);
  const std::int64_t tiles = out_tiles * in_tiles * matrices.count();
  const auto narrow = packed ? transpose<std::uint16_t> : transpose_elements<std::uint16_t>;
  const auto wide = packed ? transpose<std::uint32_t> : transpose_elements<std::uint32_t>;
  launch(bytes == 2 ? narrow : wide,
         {.grid = capped_blocks(tiles), .block = tile_side * (packed ? kSquares : kTileRowsAtOnce), .early = true},
         {map.arrays[0].data, map.arrays[1].data, out_squares, in_squares, layout.strides[across][0],
          layout.strides[0][1], Divisor(out_tiles), Divisor(in_tiles), matrices, tiles});
  return true;
}

/// The 32-bit word that memory filled with `value` would repeat, if there is such a word.
std::optional<Pattern> pattern_of(DType dtype, Scalar value) {
  const std::uint64_t bits = bits_of(dtype, value);
  const auto word = static_cast<std::uint32_t>(bits);
  if (size_of(dtype) == 8) return bits >> 32 == word ? std::optional(Pattern{word}) : std::nullopt;
  return Pattern{word * (size_of(dtype) == 4 ? 1 : (size_of(dtype) == 2 ? 0x10001U : 0x1010101U))};
}

}  // namespace

void GpuPrimitives::fill(const View& out, Scalar value) {
  Map<1> map = make_map(out, Operand{.number = value});
  const std::optional<Pattern> pattern = pattern_of(out.dtype, value);
  if (pattern) run_as_words(map, *pattern);
  if (value.is_integer()) map.run_elements<std::int64_t>(Identity{});
  else map.run_elements<double>(Identity{});
}

void GpuPrimitives::copy(const View& out, const View& in) {
  Map<1> map = make_map(out, Operand{in});
  if (out.dtype == in.dtype) run_as_words(map, Identity{});
  if (map.layout.sizes[0] == 0 || (out.dtype == in.dtype && run_transposed(map))) return;
  if (out.dtype == in.dtype) {
    const Indexer indexer(map.layout);
    const std::int64_t threads = indexer.count() < 1 << 17 ? indexer.count() : ceil_div(indexer.count(), kCopiesEach);
    return dispatch_bits(out.dtype, [&]<class Bits>(Bits) {
      launch(copy_strided<Bits>, one_thread_each(threads), map.arrays[0].as<Bits>(), map.arrays[1].as<Bits>(), indexer);
    });
  }
  if (is_packable(out.dtype) && is_packable(in.dtype)) {
    dispatch_float(out.dtype, [&](auto to) {
      dispatch_float(in.dtype, [&](auto from) { map.run_packs<decltype(to), decltype(from)>(Identity{}); });
    });
  }
  dispatch_value(in.dtype, [&](auto zero) { map.run_elements<decltype(zero)>(Identity{}); });
}

void GpuPrimitives::copy_each(const View& out, std::int64_t step, const View& in, std::span<void* const> sources) {
  constexpr int kElementsOfABlock = 1024;
  Copies copies{out.data, step, Indexer(coalesce(out, in))};
  for (std::size_t first = 0; first < sources.size(); first += kMostSources) {
    const auto batch = sources.subspan(first, std::min<std::size_t>(sources.size() - first, kMostSources));
    std::ranges::copy(batch, copies.sources);
    copies.out = out.as<std::byte>() + first * step * size_of(out.dtype);
    dispatch_bits(out.dtype, [&]<class Bits>(Bits) {
      launch(copy_from_each<Bits>,
             {.grid = {ceil_div(copies.indexer.count(), kElementsOfABlock), std::ssize(batch)}, .early = true}, copies);
    });
  }
}

}  // namespace retape::detail::gpu
