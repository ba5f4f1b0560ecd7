#pragma once

#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/sm80/attention_backward.hpp>
#include <retape/backends/gpu/sm80/attention_bias_gradient.hpp>

namespace retape::detail::gpu::sm80 {

template <class L>
struct QueryTiles {
  typename L::KeptTile q, dout;
  typename L::StreamedTile k[2], v[2];
  std::uint32_t key_words[2][L::kOptionWords];
  PairedProducts<L> paired;
};

/// With few queries, blocks that differ in blockIdx.z divide the keys, and write their sums here instead of to dQ.
struct QueryParts {
  float2* sums = nullptr;   // [parts, queries, dim]: of dQ, and of the keys' weighted mean
  float* excess = nullptr;  // [parts, queries]
  std::int64_t queries = 0;
};

/// One thread for each element of dQ.
template <class T>
__global__ void sum_query_parts_kernel(const __grid_constant__ BackwardParams p, const QueryParts parts, int count) {
  const Shape& shape = p.args.q.shape;
  const auto dim = static_cast<int>(shape[3]), queries = static_cast<int>(shape[2]), heads = static_cast<int>(shape[1]);
  const auto item = static_cast<int>(grid_thread()), index = item / dim;
  await_previous_kernel();
  if (index >= parts.queries) return;
  float dq = 0, mean_key = 0, excess = 0;
#pragma unroll 8
  for (int part = 0; part < count; ++part) {
    const float2 sums = parts.sums[part * parts.queries * dim + item];
    dq += sums.x;
    mean_key += sums.y;
    excess += parts.excess[part * parts.queries + index];
  }
  if constexpr (kPieces<T> == 2) dq -= excess * mean_key;
  row_of<T>(p.gradients.dq, index / queries / heads, index / queries % heads, index % queries)[item % dim] =
      from_float<T>(dq * static_cast<float>(p.args.scale));
}

/// The four lanes of a row call this together.
template <class T>
__device__ __forceinline__ float row_dot(const T* a, const T* b, int columns, bool aligned) {
  float sum = 0;
  if (aligned) {
#pragma unroll 2
    for (int column = lane_id() % 4 * kPackSize<T>; column < columns; column += 4 * kPackSize<T>) {
      const Pack<T> x = load_pack<kPackSize<T>>(a + column);
      const Pack<T> y = load_pack<kPackSize<T>>(b + column);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) sum += x[i] * y[i];
    }
  } else {
#pragma unroll 1
    for (int column = lane_id() % 4; column < columns; column += 4) sum += to_float(a[column]) * to_float(b[column]);
  }
  return across_row(sum, Sum{});
}

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kResident)
    attention_query_gradients_kernel(const __grid_constant__ BackwardParams p, const TileOrder order,
                                     const __grid_constant__ BiasGradient dbias, const BadIndexFlag bad_sequence,
                                     const __grid_constant__ ScoreTerms terms, const QueryParts parts) {
  using T = typename L::Element;
  using Products = typename L::Products;
  const AttentionArgs& args = p.args;
  const AttentionGradients& gradients = p.gradients;
  QueryTiles<L>& shared = shared_memory<QueryTiles<L>>();
  await_previous_kernel();
  if (blockIdx.x == 0) sequences_are_valid(args.visibility, bad_sequence);

  const TileIndex tile = order[blockIdx.x];
  const Sequence s = args.visibility.sequence(tile.sequence);
  const Band band = Band::of_queries(s).from(tile.first_row);
  if (band.rows <= 0) return;
  const std::int64_t first_query = s.first_query + tile.first_row;
  const int kv_head = tile.head / group_size(args);
  const auto dim = static_cast<int>(args.q.shape[3]);
  const auto value_dim = static_cast<int>(args.v.shape[3]);
  const int first_column = first_column_of_slice<L>();
  const bool aligned = !L::kGeneral || p.aligned;
  const bool dropout = L::kGeneral && args.dropout.query_words != nullptr;
  const float factor = score_factor<L>(args);
  const float gain = L::kGeneral ? static_cast<float>(args.dropout.scale) : 1;
  Range blocks = band.blocks(L::kRows, L::kBlock);
  if constexpr (L::kGeneral) {
    const int share = ceil_div(blocks.size(), static_cast<int>(gridDim.z));
    blocks.begin = min(blocks.begin + share * static_cast<int>(blockIdx.z), blocks.end);
    blocks.end = min(blocks.begin + share, blocks.end);
  }
  const bool is_first_part = !L::kGeneral || blockIdx.z == 0;
  const MaskOutline outline = outline_of<L>(terms, s.batch, tile.head, 1, tile.first_row);
  const auto is_hidden = [&](int step) { return outline.hides_all((blocks.begin + step) * L::kBlock); };
  const int warp_row = L::warp_row();
  const Band warp_band = band.from(warp_row);
  const Range team_blocks = band.from(L::team_row()).blocks(L::kTeamRows, L::kBlock);

  const auto dout_row = rows_from<T>(gradients.dout, s.batch, tile.head, first_query);
  if (blocks.size() > 0) {
    shared.q.load(rows_from<T>(args.q, s.batch, tile.head, first_query), band.rows, dim, aligned);
    shared.dout.load(dout_row, band.rows, value_dim, aligned);
  }
  int rows[L::kBands][2];
  float lse[L::kBands][2], shift[L::kBands][2], delta[L::kBands][2], excess[L::kBands][2];
  std::uint32_t query_words[L::kBands][2];
#pragma unroll
  for (int i = 0; i < 2 * L::kBands; ++i) {
    const int b = i / 2, half = i % 2;
    rows[b][half] = warp_row + fragment_row(i);
    const int row = min(rows[b][half], band.rows - 1);  // the rows beyond are masked, and never stored
    const std::int64_t index = query_index(args, s.batch, tile.head, first_query + row);
    const float dlse = gradients.dlse ? gradients.dlse.as<float>()[index] : 0;
    const float dot =
        row_dot(row_of<T>(args.out, s.batch, tile.head, first_query + row), dout_row(row), value_dim, aligned);
    lse[b][half] = load_lse(args, index) * (L::kGeneral ? 1 : kLog2E);
    delta[b][half] = lse[b][half] == INFINITY ? 0 : dot - dlse;
    excess[b][half] = lse[b][half] == INFINITY || fragment_column() != 0 || !is_first_part ? 0 : -dlse;
    shift[b][half] = L::kGeneral && args.shift ? args.shift.as<float>()[index] : 0;
    query_words[b][half] = dropout ? args.dropout.query_words[index] : 0;
    if (row == rows[b][half] && fragment_column() == 0 && first_column == 0 && is_first_part) {
      // A plain problem with split keys runs this kernel's general form, but still the fast kernel for dK and dV.
      const bool to_base_2 = L::kGeneral && kHasFastKernels<T, L::kDim> && p.plain;
      p.statistics.lse[index] = lse[b][half] * (to_base_2 ? kLog2E : 1);
      p.statistics.delta[index] = delta[b][half];
    }
  }

  Fragment<kSliceColumns<L>> dq[L::kBands] = {};
  [[maybe_unused]] Fragment<kSliceColumns<L>> mean_key[L::kBands] = {};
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
    if (step == 0) {
      shared.q.split();
      shared.dout.split();
    }
    if (is_hidden(step)) return;
    shared.k[stage].split();
    shared.v[stage].split();
  };
  stream_tiles<Products>(blocks.size(), load, split, [&](int step, int stage) {
    const int block = blocks.begin + step;
    if (block < team_blocks.begin || block >= team_blocks.end || is_hidden(step)) return;
    const int key = block * L::kBlock;
    const auto site = [&](int b) {
      return ScoreSite<false>{
          s.batch, {tile.head, tile.head}, {first_query + rows[b][0], first_query + rows[b][1]}, s.first_key + key};
    };
    Fragment<L::kBlock> weights[L::kBands], dscores[L::kBands];
    if constexpr (L::kPaired)
      shared.paired.multiply(weights, shared.q, shared.k[stage], dscores, shared.dout, shared.v[stage]);
    else multiply_abt<Products>(weights, shared.q, warp_row, shared.k[stage]);
    const bool covered = warp_band.covers(L::kWarpRows, key, L::kBlock);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b)
      make_scores<L>(weights[b], args, terms, factor, band, rows[b], key, covered, site(b));
    if constexpr (!L::kPaired) multiply_abt<Products>(dscores, shared.dout, warp_row, shared.v[stage]);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
#pragma unroll
      for (int i = 0; i < weights[b].kSize; ++i) {
        const int half = weights[b].half(i);
        const bool dropped =
            dropout && !args.dropout.keeps(query_words[b][half],
                                           shared.key_words[stage][fragment_column() + weights[b].offset(i)]);
        weights[b].at[i] = recomputed_weight<L>(weights[b].at[i], factor, shift[b][half], lse[b][half]);
        dscores[b].at[i] = weights[b].at[i] * fmaf(dropped ? 0 : dscores[b].at[i], gain, -delta[b][half]);
        excess[b][half] += dscores[b].at[i];
      }
      if (L::kGeneral && dbias.sums && first_column == 0) {
#pragma unroll
        for (int i = 0; i < weights[b].kSize; ++i) {
          const Range seen = band.from(rows[b][weights[b].half(i)]).seen(1);
          const int column = key + fragment_column() + weights[b].offset(i);
          if (column >= seen.begin && column < seen.end) dbias.add(site(b).in(dbias.sums, i), dscores[b].at[i]);
        }
      }
    }
    if (L::kGeneral && args.softcap > 0) {
      Fragment<L::kBlock> slopes[L::kBands];
      multiply_abt<Products>(slopes, shared.q, warp_row, shared.k[stage]);
      to_cap_slopes<L>(slopes[0], args, factor);
#pragma unroll
      for (int i = 0; i < slopes[0].kSize; ++i) {
        dscores[0].at[i] *= slopes[0].at[i];
        weights[0].at[i] *= slopes[0].at[i];
      }
    }
    add_ab<Products>(dq, dscores, shared.k[stage], first_column);
    if constexpr (kPieces<T> == 2) add_ab<Products, true>(mean_key, weights, shared.k[stage], first_column);
  });

  if (L::kGeneral && parts.sums != nullptr) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = across_row(excess[0][half], Sum{});
      if (rows[0][half] >= band.rows) continue;
      const std::int64_t row =
          blockIdx.z * parts.queries + query_index(args, s.batch, tile.head, first_query + rows[0][half]);
      if (fragment_column() == 0 && first_column == 0) parts.excess[row] = total;
#pragma unroll
      for (int i = 0; i < dq[0].kSize; ++i) {
        const int column = first_column + fragment_column() + dq[0].offset(i);
        if (dq[0].half(i) == half && column < dim) parts.sums[row * dim + column] = {dq[0].at[i], mean_key[0].at[i]};
      }
    }
    return;
  }
#pragma unroll
  for (int b = 0; b < L::kBands; ++b) {
    if constexpr (kPieces<T> == 2) {
      // A row of dS should sum to the gradient of its lse. Rounding leaves an excess, which dQ = dS K multiplies by the
      // keys' weighted mean. With a large mean that error far exceeds f32's precision, so it is subtracted.
      const float totals[2] = {across_row(excess[b][0], Sum{}), across_row(excess[b][1], Sum{})};
#pragma unroll
      for (int i = 0; i < dq[b].kSize; ++i) dq[b].at[i] -= totals[dq[b].half(i)] * mean_key[b].at[i];
    }
    const float scale = static_cast<float>(args.scale);
    dq[b].scale_rows({scale, scale});
    const int first = warp_row + 16 * b;
    const auto row_at = rows_from<T>(gradients.dq, s.batch, tile.head, first_query + first);
    store_result<T>(dq[b], shared.q.bytes + first * kPanelRowBytes, band.rows - first, dim - first_column, aligned,
                    [&](int row) { return row_at(row) + first_column; });
  }
}

template <class L>
void launch_query_gradients(const BackwardParams& params, const BiasGradient& dbias = {}) {
  const TileOrder order(params.args, TileOrder::Side::queries, L::kRows);
  const ArrangedTerms arranged(params.args, TileOrder::Side::queries, std::max(L::kRows, +kSquare));
  constexpr int kSlices = kSliceBlocks<L>;
  const int splits = L::kGeneral ? key_splits(params.args, order.count() * kSlices) : 1;
  const std::int64_t queries = params.args.q.shape.product(0, 3), elements = params.args.q.shape.numel();
  std::optional<Buffer> scratch;
  QueryParts parts;
  if (splits > 1) {
    scratch.emplace(current_device(), splits * (elements * sizeof(float2) + queries * sizeof(float)));
    parts = {scratch->data<float2>(), scratch->data<float>() + 2 * splits * elements, queries};
  }
  launch(attention_query_gradients_kernel<L>,
         {.grid = {order.count(), kSlices, splits},
          .block = L::kThreads,
          .shared_bytes = sizeof(QueryTiles<L>),
          .early = true},
         params, order, dbias, bad_sequence_flag(), arranged.terms, parts);
  if constexpr (L::kGeneral) {
    if (splits > 1)
      launch(sum_query_parts_kernel<typename L::Element>, one_thread_each(elements), params, parts, splits);
  }
}

}  // namespace retape::detail::gpu::sm80
