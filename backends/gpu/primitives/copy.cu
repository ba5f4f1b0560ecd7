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

/// Moves whole packs of any dtype as f32, which keeps their bits, and removes them from the Map.
template <class Op>
void run_as_words(Map<1>& map, const Op& op) {
  const DType dtype = map.arrays[0].dtype;
  const auto bytes = static_cast<std::int64_t>(size_of(dtype));
  const bool repeats = map.arrays[1].data != nullptr && map.layout.strides[0][1] == 0;
  if (repeats || !map.has_packs(pack_size(dtype))) return;
  const std::int64_t whole = map.layout.sizes[0] / pack_size(dtype) * pack_size(dtype);
  Map<1> words = map;
  words.layout.sizes[0] = whole * bytes / 4;
  for (int axis = 1; axis < words.layout.rank; ++axis) {
    for (std::int64_t& stride : words.layout.strides[axis]) stride = stride * bytes / 4;
  }
  words.arrays[0].dtype = words.arrays[1].dtype = f32;
  words.run_packs<float>(op);
  if (words.layout.sizes[0] == 0) map.skip(whole);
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
  Bits* const out = static_cast<Bits*>(copies.out) + blockIdx.y * copies.step;
  const auto* const in = static_cast<const Bits*>(copies.sources[blockIdx.y]);
#pragma unroll 4
  for (std::int64_t i = grid_thread(); i < copies.indexer.count(); i += grid_threads()) {
    const auto offsets = copies.indexer.offsets(i);
    out[offsets[0]] = in[offsets[1]];
  }
}

auto copying_kernel(std::size_t bytes) {
  if (bytes == 8) return copy_from_each<std::uint64_t>;
  if (bytes == 4) return copy_from_each<std::uint32_t>;
  return bytes == 2 ? copy_from_each<std::uint16_t> : copy_from_each<std::uint8_t>;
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
    std::int64_t rest = tile;
    const std::int64_t x = args.out_tiles.divide(rest) * kSquares, y = args.in_tiles.divide(rest) * kSquares;
    const auto offsets = args.matrices.offsets(rest);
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
    std::int64_t rest = tile;
    const std::int64_t x = args.out_tiles.divide(rest) * kTileSide, y = args.in_tiles.divide(rest) * kTileSide;
    const auto offsets = args.matrices.offsets(rest);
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
  if (!packed && 3 * filled(0) * filled(across) < kTileSide * kTileSide) return false;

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
  const auto real = value.as<float>();
  if (dtype == f32) return Pattern{std::bit_cast<std::uint32_t>(real)};
  if (dtype == f16) return Pattern{Half(real).bits * 0x10001U};
  if (dtype == bf16) return Pattern{BFloat16(real).bits * 0x10001U};
  if (dtype == u8 && value.is_integer()) return Pattern{value.as<std::uint8_t>() * 0x1010101U};
  if (std::bit_cast<std::uint64_t>(value.as<double>()) == 0) return Pattern{0};
  return std::nullopt;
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
    launch(copying_kernel(size_of(out.dtype)),
           {.grid = {ceil_div(copies.indexer.count(), kElementsOfABlock), std::ssize(batch)}, .early = true}, copies);
  }
}

}  // namespace retape::detail::gpu
