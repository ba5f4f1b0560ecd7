#pragma once

// The kernel for dK and dV. Keys are the rows here, so it computes Pᵀ and dSᵀ, which are the left operands of the next
// products without a transposition.

#include <retape/backends/gpu/sm80/attention_backward.hpp>

namespace retape::detail::gpu::sm80 {

template <class L>
struct KeyTiles {
  typename L::KeptTile k, v;
  typename L::StreamedTile q[2], dout[2];
  float lse[2][L::kBlock], delta[2][L::kBlock], shift[2][L::kOptionWords];
  std::uint32_t query_words[2][L::kOptionWords];
  PairedProducts<L> paired;
};

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kResident)
    attention_key_gradients_kernel(const __grid_constant__ BackwardParams p, const TileOrder order,
                                   const __grid_constant__ ScoreTerms terms) {
  using T = typename L::Element;
  using Products = typename L::Products;
  const AttentionArgs& args = p.args;
  KeyTiles<L>& shared = shared_memory<KeyTiles<L>>();
  await_previous_kernel();

  const TileIndex tile = order[blockIdx.x];
  const Sequence s = args.visibility.sequence(tile.sequence);
  const int stored_rows = static_cast<int>(s.stored_keys) - tile.first_row;
  if (stored_rows <= 0) return;
  const Band band = Band::of_keys(s).from(tile.first_row);
  const std::int64_t first_key = s.first_key + tile.first_row;
  const auto dim = static_cast<int>(args.q.shape[3]);
  const auto value_dim = static_cast<int>(args.v.shape[3]);
  const int first_column = first_column_of_slice<L>();
  const bool aligned = !L::kGeneral || p.aligned;
  const bool dropout = L::kGeneral && args.dropout.query_words != nullptr;
  const bool shifted = L::kGeneral && args.shift;
  const float factor = score_factor<L>(args);
  const float gain = L::kGeneral ? static_cast<float>(args.dropout.scale) : 1;
  const Range blocks = band.blocks(L::kRows, L::kBlock);
  const int warp_row = L::warp_row();
  const Band warp_band = band.from(warp_row);
  const Range team_blocks = band.from(L::team_row()).blocks(L::kTeamRows, L::kBlock);

  // Steps go through the blocks of queries, for each head of the group in turn.
  struct Cursor {
    int head, block;
  };
  const int group = group_size(args);
  const MaskOutline outline = outline_of<L>(terms, s.batch, tile.head * group, group, tile.first_row);
  Cursor loading{tile.head * group, blocks.begin};
  Cursor computing = loading;
  const auto take = [&](Cursor& cursor) {
    const Cursor current = cursor;
    cursor =
        cursor.block + 1 < blocks.end ? Cursor{cursor.head, cursor.block + 1} : Cursor{cursor.head + 1, blocks.begin};
    return current;
  };

  if (blocks.size() > 0) {
    shared.k.load(rows_from<T>(args.k, s.batch, tile.head, first_key), band.rows, dim, aligned);
    shared.v.load(rows_from<T>(args.v, s.batch, tile.head, first_key), band.rows, value_dim, aligned);
  }
  const auto load = [&](int, int stage) {
    const auto [head, block] = take(loading);
    if (outline.hides_all(block * L::kBlock)) return;
    const std::int64_t query = s.first_query + block * L::kBlock;
    const int count = band.columns - block * L::kBlock;
    shared.q[stage].load(rows_from<T>(args.q, s.batch, head, query), count, dim, aligned);
    shared.dout[stage].load(rows_from<T>(p.gradients.dout, s.batch, head, query), count, value_dim, aligned);
    const std::int64_t index = query_index(args, s.batch, head, query);
    load_words(shared.lse[stage], p.statistics.lse + index, count);
    load_words(shared.delta[stage], p.statistics.delta + index, count);
    if (shifted) load_words(shared.shift[stage], args.shift.as<float>() + index, count);
    if (dropout) load_words(shared.query_words[stage], args.dropout.query_words + index, count);
  };
  const auto split = [&](int step, int stage) {
    if (step == 0) {
      shared.k.split();
      shared.v.split();
    }
    if (outline.hides_all(computing.block * L::kBlock)) return;
    shared.q[stage].split();
    shared.dout[stage].split();
  };

  Fragment<kSliceColumns<L>> dk[L::kBands] = {}, dv[L::kBands] = {};
  stream_tiles<Products>(blocks.size() * group, load, split, [&](int, int stage) {
    const Cursor at = take(computing);
    if (at.block < team_blocks.begin || at.block >= team_blocks.end || outline.hides_all(at.block * L::kBlock)) return;
    const int query = at.block * L::kBlock;
    Fragment<L::kBlock> weights[L::kBands], dscores[L::kBands];
    std::uint32_t key_words[L::kBands][2] = {};
    if constexpr (L::kPaired)
      shared.paired.multiply(weights, shared.k, shared.q[stage], dscores, shared.v, shared.dout[stage]);
    else multiply_abt<Products>(weights, shared.k, warp_row, shared.q[stage]);
    const bool covered = warp_band.covers(L::kWarpRows, query, L::kBlock);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
      const int rows[2] = {warp_row + fragment_row(2 * b), warp_row + fragment_row(2 * b + 1)};
      const ScoreSite<true> site{
          s.batch, {at.head, at.head}, {first_key + rows[0], first_key + rows[1]}, s.first_query + query};
      make_scores<L>(weights[b], args, terms, factor, band, rows, query, covered, site);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (dropout && rows[half] < band.rows)
          key_words[b][half] = args.dropout.key_words[key_index(args, s.batch, at.head, site.rows[half])];
    }
    if constexpr (!L::kPaired) multiply_abt<Products>(dscores, shared.v, warp_row, shared.dout[stage]);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
#pragma unroll
      for (int i = 0; i < weights[b].kSize; ++i) {
        const int column = fragment_column() + weights[b].offset(i);
        const bool dropped =
            dropout && !args.dropout.keeps(shared.query_words[stage][column], key_words[b][weights[b].half(i)]);
        const float weight = recomputed_weight<L>(weights[b].at[i], factor, shifted ? shared.shift[stage][column] : 0,
                                                  shared.lse[stage][column]);
        dscores[b].at[i] = weight * fmaf(dropped ? 0 : dscores[b].at[i], gain, -shared.delta[stage][column]);
        weights[b].at[i] = dropped ? 0 : weight;
      }
    }
    add_ab<Products>(dv, weights, shared.dout[stage], first_column);
    if (L::kGeneral && args.softcap > 0) {
      multiply_abt<Products>(weights, shared.k, warp_row, shared.q[stage]);
      to_cap_slopes<L>(weights[0], args, factor);
#pragma unroll
      for (int i = 0; i < weights[0].kSize; ++i) dscores[0].at[i] *= weights[0].at[i];
    }
    add_ab<Products>(dk, dscores, shared.q[stage], first_column);
  });

#pragma unroll
  for (int b = 0; b < L::kBands; ++b) {
    const int first = warp_row + 16 * b;
    const auto store = [&](Fragment<kSliceColumns<L>>& sum, float scale, const View& to) {
      sum.scale_rows({scale, scale});
      const auto row_at = rows_from<T>(to, s.batch, tile.head, first_key + first);
      store_result<T>(sum, shared.k.bytes + first * kPanelRowBytes, stored_rows - first,
                      static_cast<int>(to.shape[3]) - first_column, aligned,
                      [&](int row) { return row_at(row) + first_column; });
    };
    store(dk[b], static_cast<float>(args.scale), p.gradients.dk);
    store(dv[b], gain, p.gradients.dv);
  }
}

template <class L>
void launch_key_gradients(const BackwardParams& params) {
  const TileOrder order(params.args, TileOrder::Side::keys, L::kRows);
  const ArrangedTerms arranged(params.args, TileOrder::Side::keys, std::max(L::kRows, +kSquare));
  launch(attention_key_gradients_kernel<L>,
         {.grid = {order.count(), kSliceBlocks<L>},
          .block = L::kThreads,
          .shared_bytes = sizeof(KeyTiles<L>),
          .early = true},
         params, order, arranged.terms);
}

}  // namespace retape::detail::gpu::sm80
