// FlashAttention-2's forward pass (Dao, 2023): a block keeps a tile of queries and streams keys and values past it.
// For decoding, the heads of a group share the tile, and several blocks each take a part of the keys.

#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm80/attention_common.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

/// What one part of the keys gives each query: [parts, batch, heads, queries], and for `out` also [dim].
struct Partials {
  float* out = nullptr;
  float2* max_and_sum = nullptr;
  std::int64_t queries = 0;
};

struct Params {
  AttentionArgs args;
  TileOrder order;
  const Magnitudes* magnitudes;
  Partials partials;
  bool aligned;
  BadIndexFlag bad_sequence;
};

template <class L>
struct Shared {
  typename L::KeptTile q;
  typename L::StreamedTile k[2], v[2];
  std::uint32_t key_words[2][L::kBlock];
};

template <class L>
__global__ void __launch_bounds__(L::kThreads) attention_forward_kernel(const __grid_constant__ Params p) {
  using T = typename L::Element;
  const AttentionArgs& args = p.args;
  Shared<L>& shared = *dynamic_shared<Shared<L>>();
  await_previous_kernel();
  if (blockIdx.x == 0) sequences_are_valid(args.visibility, p.bad_sequence);

  const TileIndex tile = p.order[blockIdx.x];
  const Sequence s = args.visibility.sequence(tile.sequence);
  const int fold = L::kGeneral ? p.order.fold : 1;
  const int rows = static_cast<int>(s.queries) * fold - tile.first_row;
  if (rows <= 0) return;
  const auto position_of = [&](int row) { return (tile.first_row + row) / fold; };
  const auto head_of = [&](int row) { return tile.head * fold + (tile.first_row + row) % fold; };
  const auto index_of = [&](int row) {
    return query_index(args, s.batch, head_of(row), s.first_query + position_of(row));
  };
  const int kv_head = tile.head * fold / group_size(args);
  const auto dim = static_cast<int>(args.q.shape[3]);
  const bool aligned = !L::kGeneral || p.aligned;
  const bool dropout = L::kGeneral && args.dropout.query_words != nullptr;
  const Units units = Magnitudes::units<T>(p.magnitudes, args, tile.sequence, kv_head);
  const float factor = score_factor<L>(args, units);

  const Band band = Band::of_queries(s);
  const auto blocks_of = [&](int first, int count) {
    return band.from(position_of(first)).blocks(position_of(first + count - 1) - position_of(first) + 1, L::kBlock);
  };
  Range blocks = blocks_of(0, L::kRows);
  if constexpr (L::kGeneral) {
    const int share = ceil_div(blocks.size(), static_cast<int>(gridDim.y));
    blocks.begin = min(blocks.begin + share * static_cast<int>(blockIdx.y), blocks.end);
    blocks.end = min(blocks.begin + share, blocks.end);
  }
  const int warp_row = warp_id() * L::kWarpRows;
  const Range warp_blocks = blocks_of(warp_row, L::kWarpRows);

  int positions[L::kBands][2];
  std::uint32_t query_words[L::kBands][2] = {};
  OnlineSoftmax<L::kGeneral> softmax[L::kBands];
  Fragment<L::kDim> out[L::kBands] = {};
#pragma unroll
  for (int i = 0; i < 2 * L::kBands; ++i) {
    const int row = warp_row + fragment_row(i);
    positions[i / 2][i % 2] = position_of(row);
    if (dropout && row < rows) query_words[i / 2][i % 2] = args.dropout.query_words[index_of(row)];
  }

  if (blocks.size() > 0)
    shared.q.load([&](int row) { return row_of<T>(args.q, s.batch, head_of(row), s.first_query + position_of(row)); },
                  rows, dim, aligned);
  const auto load = [&](int step, int stage) {
    const int key = (blocks.begin + step) * L::kBlock;
    shared.k[stage].load(rows_from<T>(args.k, s.batch, kv_head, s.first_key + key), band.columns - key, dim, aligned);
    shared.v[stage].load(rows_from<T>(args.v, s.batch, kv_head, s.first_key + key), band.columns - key, dim, aligned);
    if (dropout)
      load_words(shared.key_words[stage],
                 args.dropout.key_words + key_index(args, s.batch, tile.head, s.first_key + key), band.columns - key);
  };
  const auto split = [&](int step, int stage) {
    if (step == 0) shared.q.split(units.q);
    shared.k[stage].split(units.k);
    shared.v[stage].split(units.v);
  };
  stream_tiles(blocks.size(), load, split, [&](int step, int stage) {
    const int block = blocks.begin + step;
    if (block < warp_blocks.begin || block >= warp_blocks.end) return;
    const int key = block * L::kBlock;
    const bool covered = band.from(position_of(warp_row)).covers(L::kWarpRows, key, L::kBlock);
    Fragment<L::kBlock> scores[L::kBands];
    Operand<T, L::kBlock> weights[L::kBands];
    multiply_abt(scores, shared.q, warp_row, shared.k[stage]);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
      const ScoreSite<false> site{
          s.batch,
          {head_of(warp_row + fragment_row(2 * b)), head_of(warp_row + fragment_row(2 * b + 1))},
          {s.first_query + positions[b][0], s.first_query + positions[b][1]},
          s.first_key + key};
      make_scores<L>(scores[b], args, factor, band, positions[b], key, covered, site);
    }
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
      softmax[b].update(scores[b], factor, L::kGeneral || kPieces<T> == 2 ? 0 : kSoftmaxSlack);
      if (dropout) {
        const std::uint32_t* words = shared.key_words[stage] + fragment_column();
#pragma unroll
        for (int i = 0; i < scores[b].kSize; ++i)
          if (!args.dropout.keeps(query_words[b][scores[b].half(i)], words[scores[b].offset(i)])) scores[b].at[i] = 0;
      }
      weights[b].set_weights(scores[b]);
    }
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) softmax[b].rescale(out[b]);
    add_ab(out, weights, shared.v[stage]);
  });

#pragma unroll
  for (int b = 0; b < L::kBands; ++b) {
    const int first = warp_row + 16 * b;
    softmax[b].finish(static_cast<float>(args.dropout.scale) * units.v);
    out[b].scale_rows(softmax[b].correction);
    const bool partial = L::kGeneral && gridDim.y > 1;
    const std::int64_t part = blockIdx.y * p.partials.queries;
    if (partial) {
      store_result<float>(out[b], nullptr, rows - first, dim, dim % 2 == 0,
                          [&](int row) { return p.partials.out + (part + index_of(first + row)) * dim; });
    } else {
      store_result<T>(out[b], shared.q.bytes + first * kPanelRowBytes, rows - first, dim, aligned, [&](int row) {
        return row_of<T>(args.out, s.batch, head_of(first + row), s.first_query + position_of(first + row));
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + fragment_row(half);
      if (fragment_column() != 0 || row >= rows) continue;
      if (partial)
        p.partials.max_and_sum[part + index_of(row)] = {softmax[b].largest_score(half), softmax[b].sum[half]};
      else store_statistics(args, index_of(row), softmax[b].largest_score(half), softmax[b].sum[half]);
    }
  }
}

constexpr int kMaxParts = 64;

/// One block for each query, and one thread for each of its columns.
template <class T>
__global__ void combine_parts_kernel(const __grid_constant__ AttentionArgs args, const Partials partials, int parts) {
  await_previous_kernel();
  const std::int64_t index = blockIdx.x;
  const std::int64_t dim = args.q.shape[3];
  const int column = min(threadIdx.x, static_cast<unsigned>(dim - 1));
  float values[kMaxParts];
#pragma unroll
  for (int part = 0; part < kMaxParts; ++part)
    values[part] = part < parts ? partials.out[(part * partials.queries + index) * dim + column] : 0;

  constexpr int kLaneParts = kMaxParts / kWarpSize;
  float2 own[kLaneParts];
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kLaneParts; ++i) {
    const int part = i * kWarpSize + lane_id();
    own[i] = part < parts ? partials.max_and_sum[part * partials.queries + index] : float2{-INFINITY, 0};
    largest = fmaxf(largest, own[i].x);
  }
  largest = warp_reduce(largest, Max{});
  float sum = 0;
  float result = 0;
#pragma unroll
  for (int i = 0; i < kLaneParts; ++i) {
    const float weight = own[i].y == 0 ? 0 : own[i].y * fast_exp2((own[i].x - largest) * kLog2E);
    sum += warp_reduce(weight, Sum{});
#pragma unroll
    for (int lane = 0; lane < kWarpSize; ++lane) result += shuffle(weight, lane) * values[i * kWarpSize + lane];
  }
  const auto queries = static_cast<unsigned>(args.q.shape[2]);
  const auto heads = static_cast<unsigned>(args.q.shape[1]);
  T* row = row_of<T>(args.out, blockIdx.x / queries / heads, blockIdx.x / queries % heads, blockIdx.x % queries);
  if (threadIdx.x < dim) row[column] = from_float<T>(sum == 0 ? 0 : result / sum);
  if (threadIdx.x == 0) store_statistics(args, index, largest, sum);
}

template <class L>
void run(const AttentionArgs& args) {
  const bool decoding = L::kGeneral && is_decoding(args);
  // Dropout words belong to one head, and a tile loads those of one.
  const int fold = decoding && args.dropout.query_words == nullptr ? group_size(args) : 1;
  const MeasuredMagnitudes magnitudes(args, {});
  Params params{args,
                TileOrder(args, TileOrder::Side::queries, L::kRows, fold),
                magnitudes.data(),
                {},
                is_aligned_throughout(args),
                bad_sequence_flag()};

  // As many parts as give each multiprocessor two blocks.
  const auto most_parts = static_cast<int>(std::clamp<std::int64_t>(args.k.shape[2] / L::kBlock, 1, +kMaxParts));
  const int parts = decoding ? std::clamp(2 * properties().multiprocessors / params.order.count(), 1, most_parts) : 1;
  const std::int64_t queries = args.q.shape.product(0, 3);
  std::optional<Buffer> scratch;
  if (parts > 1) {
    scratch.emplace(current_device(), parts * queries * (sizeof(float2) + args.q.shape[3] * sizeof(float)));
    params.partials = {scratch->data<float>() + 2 * parts * queries, scratch->data<float2>(), queries};
  }
  context().kernel = parts > 1 ? "sm80 mma split keys" : L::kGeneral ? "sm80 mma general" : "sm80 mma";
  launch(
      attention_forward_kernel<L>,
      {.grid = {params.order.count(), parts}, .block = L::kThreads, .shared_bytes = sizeof(Shared<L>), .early = true},
      params);
  if (parts > 1)
    launch(combine_parts_kernel<typename L::Element>, {.grid = queries, .block = L::kDim, .early = true}, args,
           params.partials, parts);
}

}  // namespace

bool serves_attention(const AttentionArgs& args) {
  // Positions and tile numbers are 32-bit here, and the widest f32 tiles do not fit the smaller cards.
  constexpr std::int64_t kLimit = 1 << 29;
  const std::int64_t longest = std::max(args.q.shape[2], args.k.shape[2]);
  const std::int64_t tiles = args.q.shape[1] * (args.q.shape[0] * ceil_div(longest, 32) + args.visibility.sequences());
  const bool fits = args.q.dtype != f32 || args.q.shape[3] <= 128 || properties().shared_limit >= 132 << 10;
  return longest * group_size(args) < kLimit && tiles < kLimit / 8 && fits;
}

bool is_decoding(const AttentionArgs& args) {
  const std::int64_t sequences = std::max<std::int64_t>(args.visibility.packed, 1);
  return args.q.shape[2] * group_size(args) <= 64 * sequences && args.k.shape[2] >= 256 * sequences;
}

void attention_forward(const AttentionArgs& args) {
  const bool plain = has_plain_scores(args) && is_aligned_throughout(args) && !is_decoding(args);
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    dispatch_dim(args, [&](auto dim) {
      constexpr int kRowBytes = dim * sizeof(T);
      if constexpr (kRowBytes <= 256) {
        if constexpr (std::is_same_v<T, BFloat16>) if (plain && knob("VF", 0)) return run<Layout<T, dim, 2, dim == 64 ? 128 : 32, false>>(args);
        if constexpr (std::is_same_v<T, float>) if (plain && knob("VF", 0)) return run<Layout<T, dim, 1, 64, false>>(args);
        if (plain) return run<Layout<T, dim, 2, 64, false>>(args);
      }
      run<Layout<T, dim, 1, std::min(64, 16384 / kRowBytes), true>>(args);
    });
  });
}

}  // namespace retape::detail::gpu::sm80
