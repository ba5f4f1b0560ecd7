// Attention for one query or very few, as when a class token pools a sequence. They would leave a tile almost empty,
// and the work is bound by reading K and V. So a team of a few lanes takes each key, on ordinary arithmetic, and blocks
// that differ in blockIdx.y divide the keys.

#include <bit>
#include <cmath>
#include <retape/backends/gpu/attention/parts.hpp>
#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/fast_math.hpp>
#include <retape/backends/gpu/small_divisor.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 256, kColumns = 8, kMostRows = 4, kMostParts = 32;
/// The bytes of K that a lane has in flight in one round, and as many of V.
constexpr int kRoundBytes = 64;

struct Params {
  AttentionArgs args;
  AttentionGradients gradients;
  SmallDivisor queries, heads, group;
  int lane_bits;
  Partials partials;  // in backward, `out` holds the parts of dQ
  BadIndexFlag bad_sequence;
};

/// One query, by its number in [batch, heads, queries].
struct Query {
  int number, batch, head, position;

  Query() = default;
  __device__ __forceinline__ Query(const Params& p, int index) : number(index), batch(index) {
    position = p.queries.divide(batch);
    head = p.heads.divide(batch);
  }

  template <class Term>
  __device__ __forceinline__ Term& term(const View& x, int key) const {
    return row_of<Term>(x, batch, head, position)[key * x.strides[3]];
  }

  /// For N keys `step` apart: the bias or 0 where the key is visible and before `end`, and -inf elsewhere. The loads
  /// have no branches between them, so that they are in flight together.
  template <class T, int N>
  __device__ __forceinline__ Floats<N> offsets(const AttentionArgs& args, const Sequence& s, int first, int step,
                                               int end) const {
    Floats<N> result{};
    const auto read = [&]<class Term>(Term, const View& x, const auto& apply) {
      Term loaded[N];
#pragma unroll
      for (int i = 0; i < N; ++i) loaded[i] = term<Term>(x, std::min(first + i * step, end - 1));
#pragma unroll
      for (int i = 0; i < N; ++i) apply(result[i], loaded[i]);
    };
    const auto take = [](float& offset, auto bias) { offset = to_float(bias); };
    if (args.bias && args.bias.dtype == f32) read(float{}, args.bias, take);
    else if (args.bias) read(T{}, args.bias, take);
    if (args.mask)
      read(std::uint8_t{}, args.mask,
           [](float& offset, std::uint8_t visible) { offset = visible != 0 ? offset : -INFINITY; });
    const auto low = static_cast<int>(position + s.low),
               high = static_cast<int>(std::min(position + s.high, s.keys - 1));
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (const int key = first + i * step; key >= end || key < low || key > high) result[i] = -INFINITY;
    return result;
  }
};

/// The lanes that share a key. Each holds kColumns of every row.
template <class T>
struct Team {
  using Part = Pack<T, kColumns>;
  int lanes, count, number, column;

  __device__ __forceinline__ explicit Team(int lane_bits)
      : lanes(1 << lane_bits),
        count(kBlock >> lane_bits),
        number(threadIdx.x >> lane_bits),
        column((threadIdx.x & (lanes - 1)) * kColumns) {}

  __device__ __forceinline__ Part load(const View& x, int batch, int head, int position, bool present = true) const {
    return present && column < x.shape[3] ? load_pack<kColumns>(row_of<T>(x, batch, head, position) + column) : Part{};
  }
  __device__ __forceinline__ Part load(const View& x, const Query& query) const {
    return load(x, query.batch, query.head, query.position);
  }
  /// This lane's share of a dot product, for total().
  __device__ __forceinline__ static float dot(const Part& a, const Part& b) {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) sum += a[c] * b[c];
    return sum;
  }
  /// Several sums at once, so that their shuffles overlap.
  template <std::size_t N>
  __device__ __forceinline__ std::array<float, N> total(std::array<float, N> sums) const {
#pragma unroll 1
    for (int mask = lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (std::size_t i = 0; i < N; ++i) sums[i] += shuffle_xor(sums[i], mask);
    }
    return sums;
  }

  /// Adds up a row over the block's teams. Thread i gets column i.
  __device__ __forceinline__ float add_up(const Floats<kColumns>& own) const {
    __shared__ Pack<float, kColumns> shares[kBlock];
    __syncthreads();
    shares[threadIdx.x] = Pack<float, kColumns>::from(own);
    __syncthreads();
    float sum = 0;
#pragma unroll 8
    for (int team = 0; team < (threadIdx.x < lanes * kColumns ? count : 0); ++team)
      sum += shares[team * lanes + threadIdx.x / kColumns].words[threadIdx.x % kColumns];
    return sum;
  }
};

/// This block's share of the keys from `begin` to `end`.
__device__ __forceinline__ void take_share(int& begin, int& end, int teams) {
  const int share = round_up(ceil_div(std::max(end - begin, 0), static_cast<int>(gridDim.y)), teams);
  begin += static_cast<int>(blockIdx.y) * share;
  end = std::min(begin + share, end);
}

/// One block for each query. The heads of a group find their keys in the L2 cache.
template <class T>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 3) attention_few_queries_forward(const RETAPE_GRID_CONSTANT Params p) {
  constexpr int kKeys = kRoundBytes / sizeof(Pack<T, kColumns>);
  const AttentionArgs& args = p.args;
  const Team<T> team(p.lane_bits);
  const Query query(p, static_cast<int>(blockIdx.x));
  int kv_head = query.head;
  p.group.divide(kv_head);
  await_previous_kernel();
  const Sequence s = args.visibility.sequence(query.batch);
  if (!s.valid) p.bad_sequence.report();
  const auto q = team.load(args.q, query);
  auto begin = static_cast<int>(std::max<std::int64_t>(query.position + s.low, 0)), end = static_cast<int>(s.keys);
  take_share(begin, end, team.count);

  float largest = -INFINITY, sum = 0;
  Floats<kColumns> out{};
  const auto weight_of = [&](float score) { return score == -INFINITY ? 0 : fast_exp(score - largest); };
  const auto raise_largest = [&](float score) {
    const float before = largest;
    largest = fmaxf(largest, score);
    const float shrink = weight_of(before);
    sum *= shrink;
#pragma unroll
    for (float& x : out) x *= shrink;
  };
  for (int first = begin; first < end; first += kKeys * team.count) {
    Pack<T, kColumns> k[kKeys], v[kKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int key = first + i * team.count + team.number;
      k[i] = team.load(args.k, query.batch, kv_head, key, key < end);
      v[i] = team.load(args.v, query.batch, kv_head, key, key < end);
    }
    Floats<kKeys> scores = query.offsets<T, kKeys>(args, s, first + team.number, team.count, end), products;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) products[i] = team.dot(q, k[i]);
    products = team.total(products);
    float most = -INFINITY;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (scores[i] != -INFINITY) scores[i] = fmaf(products[i], static_cast<float>(args.scale), scores[i]);
      most = fmaxf(most, scores[i]);
    }
    raise_largest(most);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float weight = weight_of(scores[i]);
      sum += weight;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) out[c] += weight * v[i][c];
    }
  }
  raise_largest(block_reduce(largest, Max{}, -INFINITY));
  sum = block_reduce(team.column == 0 ? sum : 0.0F, Sum{}, 0.0F);
  const float total = team.add_up(out), result = sum == 0 ? 0 : total / sum;
  const std::int64_t dim = args.v.shape[3], part = blockIdx.y * p.partials.queries + query.number;
  if (threadIdx.x >= dim) return;
  if (gridDim.y > 1) {
    p.partials.out[part * dim + threadIdx.x] = result;
    if (threadIdx.x == 0) p.partials.max_and_sum[part] = {largest, sum};
  } else {
    row_of<T>(args.out, query.batch, query.head, query.position)[threadIdx.x] = from_float<T>(result);
    if (threadIdx.x == 0) store_statistics(args, query.number, largest, sum);
  }
}

/// What backward keeps for one query.
template <class T>
struct Row {
  Query query;
  Pack<T, kColumns> q, dout;
  float shift, lse, delta;
  Floats<kColumns> dq;

  __device__ __forceinline__ void load(const Params& p, const Team<T>& team, int number) {
    query = Query(p, number);
    q = team.load(p.args.q, query);
    dout = team.load(p.gradients.dout, query);
    shift = p.args.shift ? p.args.shift.as<float>()[number] : 0;
    lse = load_lse(p.args, number);
    const float dlse = p.gradients.dlse ? p.gradients.dlse.as<float>()[number] : 0;
    delta = team.total(Floats<1>{team.dot(dout, team.load(p.args.out, query))})[0] - dlse;
    dq = {};
  }
};

/// One block for each KV head, whose queries are its rows.
template <class T, int kRows>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, kRows == 1 ? 2 : 1)
    attention_few_queries_backward(const RETAPE_GRID_CONSTANT Params p) {
  constexpr int kKeys = kRoundBytes / sizeof(Pack<T, kColumns>);
  const AttentionArgs& args = p.args;
  const AttentionGradients& gradients = p.gradients;
  const Team<T> team(p.lane_bits);
  const int count = kRows == 1 ? 1 : p.queries.value() * p.group.value();
  const auto scale = static_cast<float>(args.scale);
  await_previous_kernel();
  Row<T> rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r].load(p, team, blockIdx.x * count + std::min(r, count - 1));
  int kv_head = rows[0].query.head, begin = 0, end = static_cast<int>(args.k.shape[2]);
  p.group.divide(kv_head);
  const int batch = rows[0].query.batch;
  const Sequence s = args.visibility.sequence(batch);
  if (!s.valid) p.bad_sequence.report();
  take_share(begin, end, team.count);

  for (int first = begin; first < end; first += kKeys * team.count) {
    Pack<T, kColumns> k[kKeys], v[kKeys];
    Floats<kKeys> offsets[kRows] = {};
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int key = first + i * team.count + team.number;
      k[i] = team.load(args.k, batch, kv_head, key, key < end && key < s.keys);
      v[i] = team.load(args.v, batch, kv_head, key, key < end && key < s.keys);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if (r < count)
        offsets[r] = rows[r].query.template offsets<T, kKeys>(args, s, first + team.number, team.count, end);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int key = first + i * team.count + team.number;
      Floats<2 * kRows> products;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        products[2 * r] = team.dot(rows[r].q, k[i]);
        products[2 * r + 1] = team.dot(rows[r].dout, v[i]);
      }
      products = team.total(products);
      Floats<kColumns> dk{}, dv{};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r >= count || offsets[r][i] == -INFINITY) continue;
        Row<T>& row = rows[r];
        // The forward pass may have rounded a huge score differently, which can leave the exponent above 0. It is
        // clamped, since a softmax weight is at most 1.
        const float exponent = fmaf(products[2 * r], scale, offsets[r][i]) - row.shift - row.lse;
        const float weight = fast_exp(exponent > 0 ? 0 : exponent), dscore = weight * (products[2 * r + 1] - row.delta);
        if (gradients.dbias && team.column == 0)
          atomicAdd(&row.query.template term<float>(gradients.dbias, key), dscore);
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          dk[c] += dscore * scale * row.q[c];
          dv[c] += weight * row.dout[c];
          row.dq[c] += dscore * scale * k[i][c];
        }
      }
      if (key < end && team.column < args.k.shape[3])
        store_floats(row_of<T>(gradients.dk, batch, kv_head, key) + team.column, dk);
      if (key < end && team.column < args.v.shape[3])
        store_floats(row_of<T>(gradients.dv, batch, kv_head, key) + team.column, dv);
    }
  }
  const std::int64_t dim = args.q.shape[3];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r >= count) continue;
    const Query& query = rows[r].query;
    const float dq = team.add_up(rows[r].dq);
    if (threadIdx.x >= dim) continue;
    if (gridDim.y > 1) p.partials.out[(blockIdx.y * p.partials.queries + query.number) * dim + threadIdx.x] = dq;
    else row_of<T>(gradients.dq, batch, query.head, query.position)[threadIdx.x] = from_float<T>(dq);
  }
}

int lane_bits(const AttentionArgs& args) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>((widest_head(args) - 1) / kColumns)));
}

std::int64_t rows_of_a_head(const AttentionArgs& args) { return args.q.shape[2] * group_size(args); }

std::int64_t rounds_of_a_head(const AttentionArgs& args) {
  return ceil_div((args.k.shape[2] << lane_bits(args)) * kColumns * size_of(args.k.dtype), kBlock * kRoundBytes);
}

/// Into how many parts to split the keys, each with its own blocks, so as to fill the device. Merging the parts takes
/// about as long as one round (an iteration of the loop over keys), so two rounds or fewer are not split.
int parts_for(const AttentionArgs& args, std::int64_t blocks, int resident) {
  const std::int64_t rounds = rounds_of_a_head(args), room = resident * properties().multiprocessors;
  const std::int64_t wanted = rounds <= 2          ? 1
                              : 2 * blocks <= room ? room / blocks
                                                   : std::min(4 * room / blocks, rounds / 4);
  return static_cast<int>(std::clamp<std::int64_t>(std::min(wanted, rounds), 1, +kMostParts));
}

Params params_of(const AttentionArgs& args, const AttentionGradients& gradients, const Partials& partials) {
  context().kernel = "attention-few-queries";
  return {args,
          gradients,
          SmallDivisor(args.q.shape[2]),
          SmallDivisor(args.q.shape[1]),
          SmallDivisor(group_size(args)),
          lane_bits(args),
          partials,
          bad_sequence_flag()};
}

bool can_serve(const AttentionArgs& args) {
  return rows_of_a_head(args) <= kMostRows && args.q.shape.product(0, 3) <= kMaxBlocks && args.k.shape[2] < 1 << 29 &&
         args.softcap == 0 && args.visibility.query_offsets == nullptr && args.dropout.query_words == nullptr &&
         has_aligned_rows(args.q) && has_aligned_rows(args.k) && has_aligned_rows(args.v) && has_aligned_rows(args.out);
}

/// Whether these kernels beat the tensor-core kernels even with several query rows to a KV head. Their time grows with
/// the rows and the tensor cores' does not, so they win only on small problems. The limit is higher in f32, where the
/// tensor-core kernels have the largest fixed cost.
bool is_little_work(const AttentionArgs& args) {
  const std::int64_t rounds = args.k.shape.product(0, 2) * (rounds_of_a_head(args) + 1);
  return rounds <= (args.k.dtype == f32 ? 8 : 4) * properties().multiprocessors || tier() == Tier::portable;
}

}  // namespace

bool suits_few_queries(const AttentionArgs& args) {
  return can_serve(args) && (rows_of_a_head(args) <= 2 || is_little_work(args));
}

bool suits_few_queries(const AttentionArgs& args, const AttentionGradients& gradients) {
  return can_serve(args) && (rows_of_a_head(args) == 1 || is_little_work(args)) && has_aligned_rows(gradients) &&
         is_contiguous(gradients.dq.shape, gradients.dq.strides) && !sums_bias_in_order(gradients);
}

void few_queries_forward(const AttentionArgs& args) {
  const std::int64_t queries = args.q.shape.product(0, 3);
  const int count = parts_for(args, queries, 3);
  const KeyParts parts(args, count);
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    launch(attention_few_queries_forward<T>, {.grid = {queries, count}, .block = kBlock, .early = true},
           params_of(args, {}, parts.partials()));
  });
  parts.combine(args);
}

void few_queries_backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  const std::int64_t heads = args.k.shape.product(0, 2), size = args.q.shape.numel();
  const bool one_row = rows_of_a_head(args) == 1;
  const int parts = parts_for(args, heads, one_row ? 2 : 1);
  const Buffer dq(current_device(), parts > 1 ? parts * size * sizeof(float) : 0);
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    launch(one_row ? attention_few_queries_backward<T, 1> : attention_few_queries_backward<T, kMostRows>,
           {.grid = {heads, parts}, .block = kBlock, .early = true},
           params_of(args, gradients, {.out = dq.data<float>(), .queries = args.q.shape.product(0, 3)}));
  });
  if (parts > 1)
    primitives().reduce(ReduceOp::sum, {gradients.dq.data, gradients.dq.dtype, {1, size}, {size, 1}},
                        {dq.data(), f32, {1, parts, size}, {parts * size, size, 1}}, false);
}

}  // namespace retape::detail::gpu
