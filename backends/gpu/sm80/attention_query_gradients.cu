#include <bit>
#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/sm80/attention_backward.hpp>
#include <retape/backends/gpu/sm80/attention_bias_gradient.hpp>
#include <retape/core/kernels/primitives.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

template <class L>
struct Shared {
  typename L::KeptTile q, dout;
  typename L::StreamedTile k[2], v[2];
  std::uint32_t key_words[2][L::kBlock];
};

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
__global__ void __launch_bounds__(L::kThreads)
    attention_query_gradients_kernel(const __grid_constant__ BackwardParams p, const TileOrder order,
                                     const __grid_constant__ BiasGradient dbias, const BadIndexFlag bad_sequence) {
  using T = typename L::Element;
  const AttentionArgs& args = p.args;
  const AttentionGradients& gradients = p.gradients;
  Shared<L>& shared = *dynamic_shared<Shared<L>>();
  await_previous_kernel();
  if (blockIdx.x == 0) sequences_are_valid(args.visibility, bad_sequence);

  const TileIndex tile = order[blockIdx.x];
  const Sequence s = args.visibility.sequence(tile.sequence);
  const Band band = Band::of_queries(s).from(tile.first_row);
  if (band.rows <= 0) return;
  const std::int64_t first_query = s.first_query + tile.first_row;
  const int kv_head = tile.head / group_size(args);
  const auto dim = static_cast<int>(args.q.shape[3]);
  const int first_column = L::kDim > kSliceColumns<L> ? blockIdx.y * kSliceColumns<L> : 0;
  const bool aligned = !L::kGeneral || p.aligned;
  const bool dropout = L::kGeneral && args.dropout.query_words != nullptr;
  const Units units = Magnitudes::units<T>(p.magnitudes, args, tile.sequence, kv_head);
  const float factor = score_factor<L>(args, units);
  const float dweight_unit = (L::kGeneral ? static_cast<float>(args.dropout.scale) : 1) * units.dout * units.v;
  const Range blocks = band.blocks(L::kRows, L::kBlock);
  const int warp_row = warp_id() * L::kWarpRows;
  const Band warp_band = band.from(warp_row);
  const Range warp_blocks = warp_band.blocks(L::kWarpRows, L::kBlock);

  const auto dout_row = rows_from<T>(gradients.dout, s.batch, tile.head, first_query);
  if (blocks.size() > 0) {
    shared.q.load(rows_from<T>(args.q, s.batch, tile.head, first_query), band.rows, dim, aligned);
    shared.dout.load(dout_row, band.rows, dim, aligned);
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
    const float dot = row_dot(row_of<T>(args.out, s.batch, tile.head, first_query + row), dout_row(row), dim, aligned);
    lse[b][half] = load_lse(args, index) * (L::kGeneral ? 1 : kLog2E);
    delta[b][half] = lse[b][half] == INFINITY ? 0 : dot - dlse;
    excess[b][half] = lse[b][half] == INFINITY || fragment_column() != 0 ? 0 : -dlse;
    shift[b][half] = L::kGeneral && args.shift ? args.shift.as<float>()[index] : 0;
    query_words[b][half] = dropout ? args.dropout.query_words[index] : 0;
    if (row == rows[b][half] && fragment_column() == 0 && first_column == 0) {
      p.statistics.lse[index] = lse[b][half];
      p.statistics.delta[index] = delta[b][half];
    }
  }

  Fragment<kSliceColumns<L>> dq[L::kBands] = {};
  [[maybe_unused]] Fragment<kSliceColumns<L>> mean_key[L::kBands] = {};
  const auto load = [&](int step, int stage) {
    const int key = (blocks.begin + step) * L::kBlock;
    shared.k[stage].load(rows_from<T>(args.k, s.batch, kv_head, s.first_key + key), band.columns - key, dim, aligned);
    shared.v[stage].load(rows_from<T>(args.v, s.batch, kv_head, s.first_key + key), band.columns - key, dim, aligned);
    if (dropout)
      load_words(shared.key_words[stage],
                 args.dropout.key_words + key_index(args, s.batch, tile.head, s.first_key + key), band.columns - key);
  };
  const auto split = [&](int step, int stage) {
    if (step == 0) {
      shared.q.split(units.q);
      shared.dout.split(units.dout);
    }
    shared.k[stage].split(units.k);
    shared.v[stage].split(units.v);
  };
  stream_tiles(blocks.size(), load, split, [&](int step, int stage) {
    const int block = blocks.begin + step;
    if (block < warp_blocks.begin || block >= warp_blocks.end) return;
    const int key = block * L::kBlock;
    const auto site = [&](int b) {
      return ScoreSite<false>{
          s.batch, {tile.head, tile.head}, {first_query + rows[b][0], first_query + rows[b][1]}, s.first_key + key};
    };
    Fragment<L::kBlock> weights[L::kBands], dscores[L::kBands];
    Operand<T, L::kBlock> operand[L::kBands];
    multiply_abt(weights, shared.q, warp_row, shared.k[stage]);
    const bool covered = warp_band.covers(L::kWarpRows, key, L::kBlock);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) make_scores<L>(weights[b], args, factor, band, rows[b], key, covered, site(b));
    multiply_abt(dscores, shared.dout, warp_row, shared.v[stage]);
#pragma unroll
    for (int b = 0; b < L::kBands; ++b) {
#pragma unroll
      for (int i = 0; i < weights[b].kSize; ++i) {
        const int half = weights[b].half(i);
        const bool dropped =
            dropout && !args.dropout.keeps(query_words[b][half],
                                           shared.key_words[stage][fragment_column() + weights[b].offset(i)]);
        weights[b].at[i] = recomputed_weight<L>(weights[b].at[i], factor, shift[b][half], lse[b][half]);
        dscores[b].at[i] = weights[b].at[i] * fmaf(dropped ? 0 : dscores[b].at[i], dweight_unit, -delta[b][half]);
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
      operand[b].set(dscores[b]);
    }
    add_ab(dq, operand, shared.k[stage], first_column);
    if constexpr (kPieces<T> == 2) {
#pragma unroll
      for (int b = 0; b < L::kBands; ++b) operand[b].set_weights(weights[b]);
      add_ab<true>(mean_key, operand, shared.k[stage], first_column);
    }
  });

#pragma unroll
  for (int b = 0; b < L::kBands; ++b) {
    if constexpr (kPieces<T> == 2) {
      // A row of dS sums to the gradient of its lse. Rounding leaves an excess, which meets whatever all keys have in
      // common and can then outweigh f32's precision by far; so it is taken out again.
      const float totals[2] = {across_row(excess[b][0], Sum{}), across_row(excess[b][1], Sum{})};
#pragma unroll
      for (int i = 0; i < dq[b].kSize; ++i) dq[b].at[i] -= totals[dq[b].half(i)] * mean_key[b].at[i];
    }
    const float scale = static_cast<float>(args.scale) * units.k;
    dq[b].scale_rows({scale, scale});
    const int first = warp_row + 16 * b;
    const auto row_at = rows_from<T>(gradients.dq, s.batch, tile.head, first_query + first);
    store_result<T>(dq[b], shared.q.bytes + first * kPanelRowBytes, band.rows - first, dim - first_column, aligned,
                    [&](int row) { return row_at(row) + first_column; });
  }
}

__global__ void convert_bias_gradient_kernel(const __grid_constant__ BiasGradient dbias, std::int64_t count) {
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) dbias.convert(i);
}

template <class L>
void run(const BackwardParams& params) {
  const TileOrder order(params.args, TileOrder::Side::queries, L::kRows);
  const auto run_pass = [&](const BiasGradient& dbias) {
    launch(attention_query_gradients_kernel<L>,
           {.grid = {order.count(), L::kDim / kSliceColumns<L>},
            .block = L::kThreads,
            .shared_bytes = sizeof(Shared<L>),
            .early = true},
           params, order, dbias, bad_sequence_flag());
  };
  context().kernel = L::kGeneral ? "sm80 mma general" : "sm80 mma";
  BiasGradient dbias{params.gradients.dbias};
  std::int64_t count = 1;
  std::uint64_t terms = 1;
  for (int axis = 0; axis < dbias.sums.shape.rank(); ++axis) {
    count += (dbias.sums.shape[axis] - 1) * dbias.sums.strides[axis];
    if (dbias.sums.strides[axis] == 0) terms *= dbias.sums.shape[axis];
  }
  if (!params.gradients.deterministic || terms == 1) return run_pass(dbias);

  const Buffer integers(current_device(), (count + 1) * sizeof(std::int64_t));
  primitives().fill({integers.data(), i64, {count + 1}, {1}}, 0);
  dbias.integers = integers.data<unsigned long long>();
  dbias.largest_bits = reinterpret_cast<unsigned*>(dbias.integers + count);
  dbias.term_bits = 62 - static_cast<int>(std::bit_width(terms));
  for (const auto pass : {BiasGradient::Pass::find_largest, BiasGradient::Pass::add_integers}) {
    dbias.pass = pass;
    run_pass(dbias);
  }
  launch(convert_bias_gradient_kernel, {.grid = capped_blocks(count, 256)}, dbias, count);
}

}  // namespace

void query_gradients(const BackwardParams& params) {
  dispatch_float(params.args.q.dtype, [&]<class T>(T) {
    dispatch_dim(params.args, [&](auto dim) {
      constexpr int kRowBytes = dim * sizeof(T);
      if constexpr (kRowBytes <= 256) {
        if constexpr (std::is_same_v<T, BFloat16>) if (params.plain && knob("VQ", 0)) return run<Layout<T, dim, dim == 64 ? 2 : 1, dim == 64 ? 32 : 64, false>>(params);
        if (params.plain) return run<Layout<T, dim, 2 / kPieces<T>, dim == 64 ? 64 : 32, false>>(params);
      }
      run<Layout<T, dim, 1, kRowBytes <= 256 ? 32 : 16, true>>(params);
    });
  });
}

void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  const MeasuredMagnitudes magnitudes(args, gradients.dout);
  const std::int64_t queries = args.q.shape.product(0, 3);
  const Buffer statistics(current_device(), 2 * queries * sizeof(float));
  const bool aligned = is_aligned_throughout(args) && has_aligned_rows(gradients.dout) &&
                       has_aligned_rows(gradients.dq) && has_aligned_rows(gradients.dk) &&
                       has_aligned_rows(gradients.dv);
  const BackwardParams params{args,
                              gradients,
                              magnitudes.data(),
                              {statistics.data<float>(), statistics.data<float>() + queries},
                              aligned,
                              aligned && has_plain_scores(args)};
  query_gradients(params);
  key_gradients(params);
}

}  // namespace retape::detail::gpu::sm80
