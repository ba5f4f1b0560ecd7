// Attention over so few keys that one block holds them all, as in a window of an image. The softmax is then whole, so
// backward is a single kernel with no scratch, and the mask and the bias are read where they lie. Blocks are small and
// short-lived, and hide each other's waits.

#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm80/attention_common.hpp>
#include <retape/backends/gpu/small_divisor.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

constexpr int kQueries = 64, kThreads = 128, kBackwardKeys = 64, kMostKeys = 128;

template <class T, int Rows, int Dim>
using ShortTile = Tile<T, Rows, Dim, kThreads, WarpProducts::kTileAlignment>;

/// A warp's 16 queries.
struct Queries {
  int batch, head, first;
  Band band;  // as seen from the first

  __device__ __forceinline__ std::int64_t index(const AttentionArgs& args, int half) const {
    return query_index(args, batch, head, first + fragment_row(half));
  }
  __device__ __forceinline__ bool has(int half) const { return fragment_row(half) < band.rows; }

  /// Element i of a fragment of scores, in a view of all the scores.
  template <class Term>
  __device__ __forceinline__ Term& term(const View& x, int i) const {
    const int column = fragment_column() + Fragment<8>::offset(i);
    return row_of<Term>(x, batch, head,
                        first + fragment_row(Fragment<8>::half(i)))[column * static_cast<int>(x.strides[3])];
  }

  /// The bias or 0 where a score is visible, and -inf elsewhere.
  template <class T, int Keys>
  __device__ __forceinline__ Fragment<Keys> terms(const AttentionArgs& args) const {
    Fragment<Keys> result = {};
    mask(result, band, {fragment_row(0), fragment_row(1)}, 0);
    const auto read = [&]<class Term>(Term, const View& x, const auto& apply) {
      Term loaded[result.kSize] = {};
#pragma unroll
      for (int i = 0; i < result.kSize; ++i)
        if (result.at[i] == 0) loaded[i] = term<Term>(x, i);
#pragma unroll
      for (int i = 0; i < result.kSize; ++i) result.at[i] += apply(loaded[i]);
    };
    if (args.mask) read(std::uint8_t{}, args.mask, [](std::uint8_t visible) { return visible != 0 ? 0 : -INFINITY; });
    if (args.bias && args.bias.dtype == f32) read(float{}, args.bias, [](float x) { return x; });
    else if (args.bias) read(T{}, args.bias, [](T x) { return to_float(x); });
    return result;
  }
};

/// Replaces the products by weights that are not yet divided by their sums.
template <int Keys>
__device__ __forceinline__ OnlineSoftmax<Units::exact> weigh(Fragment<Keys>& products, const Fragment<Keys>& terms,
                                                             float scale) {
#pragma unroll
  for (int i = 0; i < products.kSize; ++i)
    products.at[i] = terms.at[i] == -INFINITY ? -INFINITY : fmaf(products.at[i], scale, terms.at[i]);
  OnlineSoftmax<Units::exact> softmax;
  softmax.update(products, 1, 0);
  softmax.finish(1);
  return softmax;
}

struct ForwardParams {
  AttentionArgs args;
  SmallDivisor tiles, heads, group;
  BadIndexFlag bad_sequence;
};

template <class T, int Dim, int Keys>
struct ForwardTiles {
  ShortTile<T, kQueries, Dim> q;
  ShortTile<T, Keys, Dim> k, v;
};

/// One block for each tile of queries.
template <class T, int Dim, int Keys>
__global__ void __launch_bounds__(kThreads, Dim* Keys <= 4096 ? 5 : (Dim * Keys <= 8192 ? 3 : 2))
    attention_short_forward_kernel(const __grid_constant__ ForwardParams p) {
  const AttentionArgs& args = p.args;
  auto& shared = shared_memory<ForwardTiles<T, Dim, Keys>>();
  int batch = blockIdx.x;
  const int first = p.tiles.divide(batch) * kQueries, head = p.heads.divide(batch), row = warp_id() * 16;
  int kv_head = head;
  p.group.divide(kv_head);
  const int dim = static_cast<int>(args.q.shape[3]), value_dim = static_cast<int>(args.v.shape[3]);
  await_previous_kernel();
  const Sequence s = args.visibility.sequence(batch);
  if (!s.valid) p.bad_sequence.report();
  const Band band = Band::of_queries(s).from(first);
  shared.q.load(rows_from<T>(args.q, batch, head, first), band.rows, dim, true);
  shared.k.load(rows_from<T>(args.k, batch, kv_head, 0), band.columns, dim, true);
  shared.v.load(rows_from<T>(args.v, batch, kv_head, 0), band.columns, value_dim, true);

  const Queries own{batch, head, first + row, band.from(row)};
  Fragment<Keys> terms;
  if (own.band.rows > 0) terms = own.terms<T, Keys>(args);
  ptx::wait_for_copies();
  __syncthreads();
  if (own.band.rows <= 0) return;

  Fragment<Keys> weights[1];
  multiply_abt<WarpProducts>(weights, shared.q, row, shared.k);
  const auto softmax = weigh(weights[0], terms, static_cast<float>(args.scale));
  Fragment<Dim> out[1] = {};
  add_ab<WarpProducts>(out, weights, shared.v);
  out[0].scale_rows(softmax.correction);
  store_result<T>(out[0], shared.q.bytes + row * kPanelRowBytes, own.band.rows, value_dim, true,
                  rows_from<T>(args.out, batch, head, own.first));
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (fragment_column() == 0 && own.has(half))
      store_statistics(args, own.index(args, half), softmax.largest_score(half), softmax.sum[half]);
}

/// A square of weights, or of their gradients, that is written by queries and read by keys.
template <class T>
struct alignas(16) Square {
  char bytes[kQueries * kPanelRowBytes];

  __device__ __forceinline__ char* own_rows() { return bytes + warp_id() * 16 * kPanelRowBytes; }

  __device__ __forceinline__ void write(const Operand<T, kBackwardKeys>& x) {
#pragma unroll
    for (int i = 0; i < x.pieces[0].kSize; ++i)
      *reinterpret_cast<std::uint32_t*>(own_rows() + swizzled(fragment_row(i % 2), i / 2) + 2 * fragment_column()) =
          x.pieces[0].at[i];
  }

  /// sums += the transpose of this warp's 16 columns, times the tile
  template <int Dim>
  __device__ __forceinline__ void add_transposed(Fragment<Dim> (&sums)[1],
                                                 const ShortTile<T, kQueries, Dim>& tile) const {
    const std::uint32_t first =
        shared_address(bytes) + swizzled(lane_id() % 8 + lane_id() / 16 * 8, 2 * warp_id() + lane_id() / 8 % 2);
    Operand<T, kQueries> left[1];
#pragma unroll
    for (int step = 0; step < kQueries / 16; ++step) {
      std::uint32_t words[4];
      ptx::load_matrices<true>(words, first + step * 16 * kPanelRowBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) left[0].pieces[0].at[4 * step + i] = words[i];
    }
    WarpProducts::add_ab<1>(sums, left, tile, 0, 0);
  }
};

struct BackwardParams {
  AttentionArgs args;
  AttentionGradients gradients;
  SmallDivisor kv_heads, tiles;
  int group;
  BadIndexFlag bad_sequence;
};

template <class T, int Dim>
struct BackwardTiles {
  ShortTile<T, kQueries, Dim> q, dout;
  ShortTile<T, kBackwardKeys, Dim> k, v;
  Square<T> weights, dscores;
};

/// Writes a warp's dQ, and gives its weights and their gradients.
template <class T, int Dim>
__device__ __forceinline__ void differentiate_queries(const BackwardParams& p, BackwardTiles<T, Dim>& shared,
                                                      const Queries& own, const Fragment<kBackwardKeys>& terms,
                                                      Operand<T, kBackwardKeys>& packed_weights,
                                                      Operand<T, kBackwardKeys> (&packed_dscores)[1]) {
  const AttentionGradients& gradients = p.gradients;
  const auto scale = static_cast<float>(p.args.scale);
  Fragment<kBackwardKeys> weights[1], dscores[1];
  multiply_abt<WarpProducts>(weights, shared.q, warp_id() * 16, shared.k);
  const auto softmax = weigh(weights[0], terms, scale);
  weights[0].scale_rows(softmax.correction);
  multiply_abt<WarpProducts>(dscores, shared.dout, warp_id() * 16, shared.v);

  float delta[2] = {};
#pragma unroll
  for (int i = 0; i < terms.kSize; ++i) delta[terms.half(i)] += weights[0].at[i] * dscores[0].at[i];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    delta[half] = across_row(delta[half], Sum{});
    if (gradients.dlse && softmax.sum[half] != 0) delta[half] -= gradients.dlse.as<float>()[own.index(p.args, half)];
  }
#pragma unroll
  for (int i = 0; i < terms.kSize; ++i) dscores[0].at[i] = weights[0].at[i] * (dscores[0].at[i] - delta[terms.half(i)]);
  if (gradients.dbias) {
#pragma unroll
    for (int i = 0; i < terms.kSize; ++i)
      if (weights[0].at[i] != 0 && own.has(terms.half(i)) && fragment_column() + terms.offset(i) < own.band.columns)
        atomicAdd(&own.term<float>(gradients.dbias, i), dscores[0].at[i]);
  }
  packed_weights.set(weights[0], shared.dout);
  packed_dscores[0].set(dscores[0], shared.k);

  // A panel at a time, since dK and dV take half of the registers.
  const auto dq_rows = rows_from<T>(gradients.dq, own.batch, own.head, own.first);
#pragma unroll
  for (int column = 0; column < Dim; column += kPanelColumns) {
    Fragment<kPanelColumns> dq[1] = {};
    WarpProducts::add_ab<1>(dq, packed_dscores, shared.k, column, 0);
    dq[0].scale_rows({scale, scale});
    store_result<T>(dq[0], shared.weights.own_rows(), own.band.rows, static_cast<int>(p.args.q.shape[3]) - column, true,
                    [&](int row) { return dq_rows(row) + column; });
  }
  sync_warp();
}

/// One block for each KV head. In each step a warp first takes 16 queries, for dQ, and then 16 keys, for dK and dV.
template <class T, int Dim>
__global__ void __launch_bounds__(kThreads, Dim == 64 ? 3 : 2)
    attention_short_backward_kernel(const __grid_constant__ BackwardParams p) {
  const AttentionArgs& args = p.args;
  auto& shared = shared_memory<BackwardTiles<T, Dim>>();
  int batch = blockIdx.x;
  const int kv_head = p.kv_heads.divide(batch), row = warp_id() * 16,
            own_keys = static_cast<int>(args.k.shape[2]) - row;
  const int dim = static_cast<int>(args.q.shape[3]), value_dim = static_cast<int>(args.v.shape[3]);
  await_previous_kernel();
  const Sequence s = args.visibility.sequence(batch);
  if (!s.valid) p.bad_sequence.report();
  const Band band = Band::of_queries(s);
  shared.k.load(rows_from<T>(args.k, batch, kv_head, 0), band.columns, dim, true);
  shared.v.load(rows_from<T>(args.v, batch, kv_head, 0), band.columns, value_dim, true);

  Fragment<Dim> dk[1] = {}, dv[1] = {};
#pragma unroll 1
  for (int step = 0; step < p.group * p.tiles.value(); ++step) {
    int member = step;
    const int first = p.tiles.divide(member) * kQueries, head = kv_head * p.group + member;
    shared.q.load(rows_from<T>(args.q, batch, head, first), band.rows - first, dim, true);
    shared.dout.load(rows_from<T>(p.gradients.dout, batch, head, first), band.rows - first, value_dim, true);
    const Queries own{batch, head, first + row, band.from(first + row)};
    Fragment<kBackwardKeys> terms;
    if (own.band.rows > 0) terms = own.terms<T, kBackwardKeys>(args);
    ptx::wait_for_copies();
    __syncthreads();

    Operand<T, kBackwardKeys> weights = {}, dscores[1] = {};
    if (own.band.rows > 0) differentiate_queries(p, shared, own, terms, weights, dscores);
    shared.weights.write(weights);
    shared.dscores.write(dscores[0]);
    __syncthreads();
    if (own_keys > 0) {
      shared.weights.add_transposed(dv, shared.dout);
      shared.dscores.add_transposed(dk, shared.q);
    }
    __syncthreads();
  }
  dk[0].scale_rows({static_cast<float>(args.scale), static_cast<float>(args.scale)});
  store_result<T>(dk[0], shared.weights.own_rows(), own_keys, dim, true,
                  rows_from<T>(p.gradients.dk, batch, kv_head, row));
  store_result<T>(dv[0], shared.weights.own_rows(), own_keys, value_dim, true,
                  rows_from<T>(p.gradients.dv, batch, kv_head, row));
}

/// Calls `function(T{}, std::integral_constant<int, Dim>{})`.
template <class F>
void dispatch_kind(const AttentionArgs& args, const F& function) {
  context().kernel = "attention-mma-short";
  const auto with_dim = [&](auto zero) {
    if (widest_head(args) <= 64) function(zero, std::integral_constant<int, 64>{});
    else function(zero, std::integral_constant<int, 128>{});
  };
  args.q.dtype == f16 ? with_dim(Half{}) : with_dim(BFloat16{});
}

template <class T, int Dim, int Keys>
void run_forward(const AttentionArgs& args) {
  const std::int64_t tiles = ceil_div(args.q.shape[2], kQueries);
  launch(
      attention_short_forward_kernel<T, Dim, Keys>,
      {.grid = args.q.shape.product(0, 2) * tiles,
       .block = kThreads,
       .shared_bytes = sizeof(ForwardTiles<T, Dim, Keys>),
       .early = true},
      {args, SmallDivisor(tiles), SmallDivisor(args.q.shape[1]), SmallDivisor(group_size(args)), bad_sequence_flag()});
}

bool has_small_key_stride(const View& x) { return !x || x.strides[3] <= INT32_MAX / kMostKeys; }

}  // namespace

bool serves_short(const AttentionArgs& args) {
  const bool fits = args.k.shape[2] <= (widest_head(args) <= 128 ? kMostKeys : kMostKeys / 2);
  return args.q.dtype != f32 && fits && args.softcap == 0 && args.visibility.query_offsets == nullptr &&
         args.dropout.query_words == nullptr && is_aligned_throughout(args) && has_small_key_stride(args.mask) &&
         has_small_key_stride(args.bias);
}

bool serves_short(const AttentionArgs& args, const AttentionGradients& gradients) {
  return serves_short(args) && args.k.shape[2] <= kBackwardKeys && widest_head(args) <= 128 &&
         has_aligned_rows(gradients) && !sums_bias_in_order(gradients);
}

void short_attention_forward(const AttentionArgs& args) {
  dispatch_kind(args, [&]<class T>(T, auto dim) {
    if (widest_head(args) > dim)
      return args.k.shape[2] <= kMostKeys / 4 ? run_forward<T, 256, kMostKeys / 4>(args)
                                              : run_forward<T, 256, kMostKeys / 2>(args);
    args.k.shape[2] <= kMostKeys / 2 ? run_forward<T, dim, kMostKeys / 2>(args) : run_forward<T, dim, kMostKeys>(args);
  });
}

void short_attention_backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  dispatch_kind(args, [&]<class T>(T, auto dim) {
    launch(attention_short_backward_kernel<T, dim>,
           {.grid = args.k.shape.product(0, 2),
            .block = kThreads,
            .shared_bytes = sizeof(BackwardTiles<T, dim>),
            .early = true},
           {args, gradients, SmallDivisor(args.k.shape[1]), SmallDivisor(ceil_div(args.q.shape[2], kQueries)),
            group_size(args), bad_sequence_flag()});
  });
}

}  // namespace retape::detail::gpu::sm80
