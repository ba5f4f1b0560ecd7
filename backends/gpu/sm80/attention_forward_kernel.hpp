#pragma once

// FlashAttention-2's forward pass (Dao, 2023): a block keeps a tile of queries and streams keys and values past it.
// For decoding, the heads of a group share the tile, and several blocks each take a part of the keys.

#include <retape/backends/gpu/attention/parts.hpp>
#include <retape/backends/gpu/sm80/attention_common.hpp>

namespace retape::detail::gpu::sm80 {

struct ForwardParams {
  AttentionArgs args;
  TileOrder order;
  Partials partials;
  bool aligned;
  BadIndexFlag bad_sequence;
  ScoreTerms terms{};
};

template <class L>
struct ForwardTiles {
  typename L::KeptTile q;
  typename L::StreamedTile k[2], v[2];
  std::uint32_t key_words[2][L::kOptionWords];
};

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kResident)
    attention_forward_kernel(const __grid_constant__ ForwardParams p) {
  using T = typename L::Element;
  using Products = typename L::Products;
  const AttentionArgs& args = p.args;
  ForwardTiles<L>& shared = shared_memory<ForwardTiles<L>>();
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
  const auto value_dim = static_cast<int>(args.v.shape[3]);
  const bool aligned = !L::kGeneral || p.aligned;
  const bool dropout = L::kGeneral && args.dropout.query_words != nullptr;
  const float factor = score_factor<L>(args);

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
  const MaskOutline outline = outline_of<L>(p.terms, s.batch, tile.head, 1, tile.first_row);
  const auto is_hidden = [&](int step) { return outline.hides_all((blocks.begin + step) * L::kBlock); };
  const int warp_row = L::warp_row();
  const Range team_blocks = blocks_of(L::team_row(), L::kTeamRows);

  int positions[L::kBands][2];
  std::uint32_t query_words[L::kBands][2] = {};
  OnlineSoftmax<L::kGeneral ? Units::exact : Units::base_2> softmax[L::kBands];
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
    if (is_hidden(step)) return;
    const int key = (blocks.begin + step) * L::kBlock;
    shared.k[stage].load(rows_from<T>(args.k, s.batch, kv_head, s.first_key + key), band.columns - key, dim, aligned);
    shared.v[stage].load(rows_from<T>(args.v, s.batch, kv_head, s.first_key + key), band.columns - key, value_dim,
                         aligned);
    if (dropout)
      load_words(shared.key_words[stage],
                 args.dropout.key_words + key_index(args, s.batch, tile.head, s.first_key + key), band.columns - key);
  };
  const auto split = [&](int step, int stage) {
    if (step == 0) shared.q.split();
    if (is_hidden(step)) return;
    shared.k[stage].split();
    shared.v[stage].split();
  };
  stream_tiles<Products>(blocks.size(), load, split, [&](int step, int stage) {
    const int block = blocks.begin + step;
    if (block < team_blocks.begin || block >= team_blocks.end || is_hidden(step)) return;
    const int key = block * L::kBlock;
    const bool covered = band.from(position_of(warp_row)).covers(L::kWarpRows, key, L::kBlock);
    Fragment<L::kBlock> scores[L::kBands];
    multiply_abt<Products>(scores, shared.q, warp_row, shared.k[stage]);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
      const ScoreSite<false> site{
          s.batch,
          {head_of(warp_row + fragment_row(2 * b)), head_of(warp_row + fragment_row(2 * b + 1))},
          {s.first_query + positions[b][0], s.first_query + positions[b][1]},
          s.first_key + key};
      make_scores<L>(scores[b], args, p.terms, factor, band, positions[b], key, covered, site);
    }
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
      softmax[b].update(scores[b], factor, L::kGeneral ? 0 : kSoftmaxSlack);
      if (dropout) {
        const std::uint32_t* words = shared.key_words[stage] + fragment_column();
#pragma unroll
        for (int i = 0; i < scores[b].kSize; ++i)
          if (!args.dropout.keeps(query_words[b][scores[b].half(i)], words[scores[b].offset(i)])) scores[b].at[i] = 0;
      }
    }
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) softmax[b].rescale(out[b]);
    add_ab<Products>(out, scores, shared.v[stage]);
  });

#pragma unroll
  for (int b = 0; b < L::kBands; ++b) {
    const int first = warp_row + 16 * b;
    softmax[b].finish(static_cast<float>(args.dropout.scale));
    out[b].scale_rows(softmax[b].correction);
    const bool partial = L::kGeneral && gridDim.y > 1;
    const std::int64_t part = blockIdx.y * p.partials.queries;
    if (partial) {
      store_result<float>(out[b], nullptr, rows - first, value_dim, value_dim % 2 == 0,
                          [&](int row) { return p.partials.out + (part + index_of(first + row)) * value_dim; });
    } else {
      store_result<T>(out[b], shared.q.bytes + first * kPanelRowBytes, rows - first, value_dim, aligned, [&](int row) {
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

template <class L>
void launch_forward(ForwardParams params, int parts = 1) {
  std::optional<ArrangedTerms> arranged;
  if (params.order.fold == 1)
    params.terms = arranged.emplace(params.args, TileOrder::Side::queries, std::max(L::kRows, +kSquare)).terms;
  launch(attention_forward_kernel<L>,
         {.grid = {params.order.count(), parts},
          .block = L::kThreads,
          .shared_bytes = sizeof(ForwardTiles<L>),
          .early = true},
         params);
}

}  // namespace retape::detail::gpu::sm80
