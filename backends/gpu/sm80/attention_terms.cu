#include <array>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/sm80/attention_terms.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {
namespace {

/// A mask or a bias, as its squares are read.
struct Source {
  View view;
  int squares[4];   // along batch, heads, queries and keys
  bool transposed;  // keys are the rows
  bool aligned;     // rows can be read 16 bytes at a time

  Source(const View& x, int tile, bool keys_are_rows) : view(x), transposed(keys_are_rows) {
    const auto chunk = static_cast<std::int64_t>(16 / size_of(x.dtype));
    aligned = is_aligned(x.data) && x.strides[3] == 1;
    for (int axis = 0; axis < 4; ++axis) {
      if (x.shape[axis] == 1) view.strides[axis] = 0;
      const std::int64_t count = axis < 2 ? x.shape[axis] : round_up(x.shape[axis], tile) / kSquare;
      squares[axis] = view.strides[axis] == 0 ? 1 : static_cast<int>(count);
      aligned &= axis == 3 || view.strides[axis] % chunk == 0;
    }
  }

  std::int64_t count() const { return std::int64_t{squares[0]} * squares[1] * squares[2] * squares[3]; }
  SquareStrides strides() const {
    const auto of = [&](int axis, int stride) { return view.strides[axis] == 0 ? 0 : stride; };
    const int queries = of(2, squares[3]), keys = of(3, 1), head = squares[2] * squares[3];
    return {of(0, squares[1] * head), of(1, head), transposed ? keys : queries, transposed ? queries : keys};
  }
};

/// A block rearranges one square. Bits is an unsigned integer of the element's size; one byte means a mask.
template <class Bits>
__global__ void __launch_bounds__(kSquareThreads)
    arrange_kernel(const __grid_constant__ Source source, void* out, std::uint8_t* summaries) {
  constexpr int kChunk = 16 / sizeof(Bits), kRowChunks = kSquare / kChunk;
  __shared__ __align__(16) Bits square[kSquare][kSquare + kChunk];
  await_previous_kernel();
  const View& x = source.view;
  const Bits* corner = x.as<Bits>();
  int present[4];
  unsigned rest = blockIdx.x;
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) {
    const std::int64_t first = rest % source.squares[axis] * (axis < 2 ? 1 : kSquare);
    rest /= source.squares[axis];
    corner += first * x.strides[axis];
    present[axis] = x.strides[axis] == 0 ? kSquare : static_cast<int>(x.shape[axis] - first);
  }

  // What lies beyond the ends counts as neither visible nor hidden.
  unsigned summary = 0;
  if (source.aligned && present[3] >= kSquare) {
#pragma unroll
    for (int pass = 0; pass < kSquare * kRowChunks / kSquareThreads; ++pass) {
      const int i = pass * kSquareThreads + threadIdx.x, query = i / kRowChunks, key = i % kRowChunks * kChunk;
      uint4 four{};
      if (query < present[2]) {
        four = *reinterpret_cast<const uint4*>(corner + query * x.strides[2] + key);
        summary |= ((four.x | four.y | four.z | four.w) != 0 ? kSomeVisible : 0) |
                   ((four.x & four.y & four.z & four.w) != 0x01010101 ? kSomeHidden : 0);
      }
      *reinterpret_cast<uint4*>(&square[query][key]) = four;
    }
  } else {
    const int key = threadIdx.x % kSquare;
    Bits values[kSquare / 2];
#pragma unroll
    for (int i = 0; i < kSquare / 2; ++i) {
      const int query = 2 * i + threadIdx.x / kSquare;
      values[i] = query < present[2] && key < present[3] ? corner[query * x.strides[2] + key * x.strides[3]] : 0;
    }
#pragma unroll
    for (int i = 0; i < kSquare / 2; ++i) {
      const int query = 2 * i + threadIdx.x / kSquare;
      if (query < present[2] && key < present[3]) summary |= values[i] != 0 ? kSomeVisible : kSomeHidden;
      square[query][key] = values[i];
    }
  }
  const bool some_visible = __syncthreads_or(summary & kSomeVisible) != 0;

  const int row_step = source.transposed ? 1 : kSquare + kChunk, column_step = source.transposed ? kSquare + kChunk : 1;
  const Bits* own = &square[0][0] + (warp_id() * 16 + fragment_row(0)) * row_step + fragment_column() * column_step;
  const auto element = [&](int i) {
    return own[8 * Fragment<kSquare>::half(i) * row_step + Fragment<kSquare>::offset(i) * column_step];
  };
  if constexpr (sizeof(Bits) == 1) {
    std::uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) word |= (element(i) != 0 ? 1U : 0U) << i;
    static_cast<std::uint32_t*>(out)[grid_thread()] = word;
    const bool some_hidden = __syncthreads_or(summary & kSomeHidden) != 0;
    if (threadIdx.x == 0) summaries[blockIdx.x] = (some_visible ? kSomeVisible : 0) | (some_hidden ? kSomeHidden : 0);
  } else {
    constexpr int kLoads = 32 / kChunk;
    struct alignas(16) Chunk {
      Bits at[kChunk];
    };
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk.at[i] = element(load * kChunk + i);
      static_cast<Chunk*>(out)[(std::int64_t{blockIdx.x} * kLoads + load) * kSquareThreads + threadIdx.x] = chunk;
    }
  }
}

LaunchConfig one_block_a_square(const Source& source) {
  return {.grid = source.count(), .block = kSquareThreads, .early = true};
}

}  // namespace

bool can_arrange_terms(const AttentionArgs& args, int tile) {
  const auto fits = [&](const View& x) {
    if (!x) return true;
    std::int64_t stored = 1;
    for (int axis = 0; axis < 4; ++axis) stored *= x.strides[axis] == 0 ? 1 : x.shape[axis];
    const std::int64_t allowed = 4 * stored + args.q.shape.numel() + args.k.shape.numel() + (1 << 22);
    const std::int64_t squares = Source(x, tile, false).count();
    return squares < 1 << 22 && squares * kSquare * kSquare <= allowed * (x.dtype == boolean ? 8 : 1);
  };
  return args.visibility.query_offsets == nullptr && fits(args.mask) && fits(args.bias);
}

BiasInPlace::BiasInPlace(const View& bias) {
  if (!bias || size_of(bias.dtype) != 2 || bias.strides[3] != 1) return;
  constexpr std::int64_t kFewScores = 1 << 23;
  View stored = bias;
  bool has_whole_pairs = is_aligned(bias.data, 4) && bias.shape[3] % 2 == 0;
  for (int axis = 0; axis < 3; ++axis) {
    has_whole_pairs &= bias.shape[axis] == 1 || bias.strides[axis] % 2 == 0;
    if (bias.strides[axis] == 0) stored.shape[axis] = 1;
  }
  const bool is_small = bias.shape.numel() <= kFewScores;
  if (has_whole_pairs && (is_small || bias.shape.numel() <= 2 * stored.shape.numel())) view = bias;
  if (has_whole_pairs || !is_small) return;

  // The spare element of each row lies beyond the keys, where scores are hidden.
  Shape padded = stored.shape;
  padded[3] = round_up(padded[3], 2);
  view = {copy_.emplace(current_device(), 2 * padded.numel()).data(), bias.dtype, stored.shape,
          contiguous_strides(padded)};
  primitives().copy(view, stored);
  view.shape = bias.shape;
  for (int axis = 0; axis < 3; ++axis)
    if (stored.shape[axis] == 1) view.strides[axis] = 0;
}

ArrangedTerms::ArrangedTerms(const AttentionArgs& args, TileOrder::Side rows, int tile) {
  const bool transposed = rows == TileOrder::Side::keys;
  terms.column_squares = static_cast<int>(ceil_div((transposed ? args.q : args.k).shape[2], kSquare));
  while (32 << (terms.outline_shift - 6) < terms.column_squares) ++terms.outline_shift;
  if (!can_arrange_terms(args, tile)) return;
  if (args.mask) {
    const Source source(args.mask, tile, transposed);
    const std::size_t word_bytes = source.count() * kSquareThreads * sizeof(std::uint32_t);
    std::uint8_t* summaries = mask_.emplace(current_device(), word_bytes + source.count()).data<std::uint8_t>();
    summaries += word_bytes;
    launch(arrange_kernel<std::uint8_t>, one_block_a_square(source), source, mask_->data(), summaries);
    terms.mask = mask_->data<std::uint32_t>();
    terms.summaries = summaries;
    terms.mask_strides = source.strides();
  }
  if (args.bias) {
    const Source source(args.bias, tile, transposed);
    bias_.emplace(current_device(), source.count() * kSquare * kSquare * size_of(args.bias.dtype));
    terms.bias = bias_->data<uint4>();
    terms.f32_bias = args.bias.dtype == f32;
    terms.bias_strides = source.strides();
    launch(terms.f32_bias ? arrange_kernel<std::uint32_t> : arrange_kernel<std::uint16_t>, one_block_a_square(source),
           source, bias_->data(), nullptr);
  }
}

}  // namespace retape::detail::gpu
