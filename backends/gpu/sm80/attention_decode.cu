// Attention for at most 16 queries to a KV head, in one launch. Each warp copies its own next keys and values to shared
// memory while it multiplies the current ones, and the warps' results are merged at the end. A long context is split
// between blocks (Flash-Decoding), and the last block to finish merges their results. How many blocks take part is
// decided on the device, from the actual number of keys.

#include <optional>
#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm80/attention_common.hpp>
#include <retape/backends/gpu/sm80/guest_counters.hpp>
#include <retape/backends/gpu/vendor/nvidia_prefetch.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

constexpr int kRows = 16, kMostWarps = 8, kMostParts = 64, kMostSplitHeads = 1024;

/// For each KV head, the blocks that have finished. The last one wraps the count to 0 for the next launch.
__device__ unsigned finished_parts[kMostSplitHeads] = {};

/// Results over parts of the keys, not yet divided by their sums: [parts, rows, Dim / 4] and [parts, rows].
struct Parts {
  float4* out;
  float2* max_and_sum;
};

struct Params {
  AttentionArgs args;
  Parts parts;  // for each KV head in turn
  BadIndexFlag bad_sequence;
  unsigned* guest_counters;
};

/// Four columns of one query's result.
struct Merged {
  float4 out{};
  float max = -INFINITY, sum = 0;

  /// Merges in the first min(count, Count) parts, as an online softmax does. `part(i, out, max_and_sum)` loads part i.
  template <int Count, class Load>
  __device__ __forceinline__ void add(int count, const Load& part) {
    float4 outs[Count];
    float2 statistics[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) part(min(i, count - 1), outs[i], statistics[i]);
    float largest = max;
#pragma unroll
    for (int i = 0; i < Count; ++i) largest = fmaxf(largest, statistics[i].x);
    const auto weight_of = [&](float x) { return x == -INFINITY ? 1 : fast_exp2((x - largest) * kLog2E); };
    const float shrink = weight_of(max);
    out = {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink};
    sum *= shrink;
    max = largest;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i >= count) continue;
      const float w = weight_of(statistics[i].x);
      out = {out.x + w * outs[i].x, out.y + w * outs[i].y, out.z + w * outs[i].z, out.w + w * outs[i].w};
      sum += w * statistics[i].y;
    }
  }
};

struct alignas(16) Chunk {
  std::uint32_t words[4];
};

/// Asks the L2 cache for the rows that a warp will load. That is harmless even if an earlier kernel still writes them.
template <class T>
__device__ __forceinline__ void prefetch_rows(StridedRows<T> rows, int count, int dim) {
  const bool is_one_run = rows(1) == rows(0) + dim;
  if (lane_id() < (is_one_run ? min(count, 1) : count))
    prefetch_run(rows(lane_id()), (is_one_run ? count : 1) * dim * sizeof(T));
}

/// A warp's keys or values of one round, swizzled so that neither Operands::load_keys nor load_values has bank
/// conflicts.
template <class T, int Dim>
struct StagedRows {
  static constexpr int kRowChunks = Dim / 8, kChunks = 256;
  Chunk chunks[kChunks];

  static constexpr int place(int key, int column) { return key * kRowChunks + (column / 8 ^ (key & 6) ^ key % 2 * 4); }
  __device__ __forceinline__ Chunk operator()(int key, int column) const { return chunks[place(key, column)]; }

  /// What lies beyond `count` rows or `dim` columns becomes 0. Each row is read once, so the L2 cache may drop it
  /// first.
  __device__ __forceinline__ void start_copy(StridedRows<T> rows, int count, int dim) {
    std::uint64_t policy = 0;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#pragma unroll
    for (int first = 0; first < kChunks; first += kWarpSize) {
      const int key = first / kRowChunks + lane_id() / kRowChunks, column = lane_id() % kRowChunks * 8;
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                       shared_address(&chunks[place(key, column)])),
                   "l"(rows(key) + column), "r"(key < count && column < dim ? 16 : 0), "l"(policy)
                   : "memory");
    }
  }
};

/// The keys that this block attends to, and how many blocks have any.
struct Share {
  int begin, end, parts;

  /// `round` is the keys that all the warps of a block load together.
  __device__ __forceinline__ Share(Range seen, int round) {
    // Merging across blocks takes about as long as two rounds of loads.
    const int keys = seen.size() <= 2 * round ? 2 * round : round_up(ceil_div(seen.size(), int(gridDim.y)), round);
    parts = max(ceil_div(seen.size(), keys), 1);
    begin = seen.begin + blockIdx.y * keys;
    end = min(begin + keys, seen.end);
  }
};

/// A dot product does not depend on the order of its terms, so a lane loads eight contiguous columns of Q and K in
/// place of the scattered columns that mma.sync assigns it. V is loaded likewise, which permutes the result's columns
/// as add_values() describes.
template <class T, int Dim>
struct Operands {
  static constexpr int kKeys = 2048 / Dim;
  Chunk q[2][Dim / 32], k[kKeys / 8][Dim / 32], v[kKeys / 16][Dim / 64][4];

  __device__ __forceinline__ void load_queries(int half, const T* row, bool present, int dim) {
#pragma unroll
    for (int c = 0; c < Dim / 32; ++c) {
      const int column = 32 * c + lane_id() % 4 * 8;
      q[half][c] = present && column < dim ? *reinterpret_cast<const Chunk*>(row + column) : Chunk{};
    }
  }
  /// `chunk_at(key, column)` gives eight columns of one of the warp's keys.
  template <class ChunkAt>
  __device__ __forceinline__ void load_keys(const ChunkAt& chunk_at) {
#pragma unroll
    for (int i = 0; i < kKeys / 8 * Dim / 32; ++i)
      k[i / (Dim / 32)][i % (Dim / 32)] =
          chunk_at(fragment_row(i / (Dim / 32)), i % (Dim / 32) * 32 + lane_id() % 4 * 8);
  }
  template <class ChunkAt>
  __device__ __forceinline__ void load_values(const ChunkAt& chunk_at) {
#pragma unroll
    for (int i = 0; i < kKeys / 4 * Dim / 64; ++i) {
      const int step = i / 4 / (Dim / 64), panel = i / 4 % (Dim / 64);
      v[step][panel][i % 4] =
          chunk_at(16 * step + i % 4 / 2 * 8 + fragment_column() + i % 2, 64 * panel + lane_id() / 4 * 8);
    }
  }

  __device__ __forceinline__ Fragment<kKeys> scores() const {
    Fragment<kKeys> d = {};
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      const int c = step / 2, w = step % 2 * 2;
      const std::uint32_t a[4] = {q[0][c].words[w], q[1][c].words[w], q[0][c].words[w + 1], q[1][c].words[w + 1]};
#pragma unroll
      for (int j = 0; j < kKeys / 8; j += 2) {
        const std::uint32_t b[4] = {k[j][c].words[w], k[j][c].words[w + 1], k[j + 1][c].words[w],
                                    k[j + 1][c].words[w + 1]};
        ptx::mma<T>(d.at + 4 * j, a, b);
      }
    }
    return d;
  }

  /// Element 32 p + 4 e + i of `out` is column 64 p + 8 (fragment_column() + i % 2) + e.
  __device__ __forceinline__ void add_values(Fragment<Dim>& out, const PackedFragment<kKeys>& weights) const {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int pair = 0; pair < Dim / 16; ++pair) {
        const Chunk(&rows)[4] = v[step][pair / 4];
        std::uint32_t b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          b[i] = __byte_perm(rows[i % 2 * 2].words[pair % 4], rows[i % 2 * 2 + 1].words[pair % 4],
                             i < 2 ? 0x5410 : 0x7632);
        ptx::mma<T>(out.at + 8 * pair, weights.at + 4 * step, b);
      }
    }
  }
};

template <class T, int Dim>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1) attention_decode_kernel(const __grid_constant__ Params p) {
  constexpr int kKeys = Operands<T, Dim>::kKeys, kQuads = Dim / 4;
  const AttentionArgs& args = p.args;
  const int fold = group_size(args), queries = static_cast<int>(args.q.shape[2]), rows = fold * queries;
  const int kv_heads = static_cast<int>(args.k.shape[1]), warps = blockDim.x / kWarpSize;
  const int batch = blockIdx.x / kv_heads, kv_head = blockIdx.x % kv_heads;
  const int dim = static_cast<int>(args.q.shape[3]), value_dim = static_cast<int>(args.v.shape[3]);
  const int positions[2] = {fragment_row(0) / fold, fragment_row(1) / fold};
  const int heads[2] = {kv_head * fold + fragment_row(0) % fold, kv_head * fold + fragment_row(1) % fold};
  const int round = warps * kKeys;
  // Lengths in memory may not be read before the previous kernel has ended.
  if (args.visibility.key_lengths == nullptr && args.visibility.query_start == nullptr) {
    const Share early(Band::of_queries(args.visibility.sequence(batch)).seen(queries), round);
    const int rounds = early.end - early.begin >= 8 * round ? 2 : 1;  // a second round delays a short run
    for (int i = 0, key = early.begin + warp_id() * kKeys; i < rounds; ++i, key += round) {
      prefetch_rows(rows_from<T>(args.k, batch, kv_head, key), min(early.end - key, kKeys), dim);
      prefetch_rows(rows_from<T>(args.v, batch, kv_head, key), min(early.end - key, kKeys), value_dim);
    }
  }
  Operands<T, Dim> operands;
  await_previous_kernel();
#pragma unroll
  for (int half = 0; half < 2; ++half)
    operands.load_queries(half, row_of<T>(args.q, batch, heads[half], positions[half]), positions[half] < queries, dim);

  const Sequence s = args.visibility.sequence(batch);
  if (!s.valid) p.bad_sequence.report();
  const Band band = Band::of_queries(s);
  const Share share(band.seen(queries), round);
  const int begin = share.begin, end = share.end, parts = share.parts;
  if (blockIdx.y >= parts) return;

  OnlineSoftmax<Units::exact> softmax;
  Fragment<Dim> out = {};
  auto* const staged = dynamic_shared<StagedRows<T, Dim>>() + 2 * warp_id();
  const auto start_copy = [&](int slot, const View& from, int first, int columns) {
    const int key = first + warp_id() * kKeys;
    if (key < end) staged[slot].start_copy(rows_from<T>(from, batch, kv_head, key), end - key, columns);
    commit_copies();
  };
  // One round of copies in flight keeps the memory busy, and more make it slower. So does asking for a round's rows at
  // different times, as they lie side by side in memory: hence the barrier.
  const auto refill = [&](int slot, const View& from, int first, int columns) {
    if (first < end) __syncthreads();
    start_copy(slot, from, first, columns);
  };
  start_copy(0, args.k, begin, dim);
  start_copy(1, args.v, begin, value_dim);
#pragma unroll 1
  for (int first = begin; first < end; first += round) {
    const int key = first + warp_id() * kKeys;
    if (key >= end) break;  // only in the last round, which has no barrier
    await_copies<1>();
    sync_warp();
    operands.load_keys(staged[0]);
    refill(0, args.k, first + round, dim);
    Fragment<kKeys> scores = operands.scores();
    const ScoreSite<false> site{batch, {heads[0], heads[1]}, {positions[0], positions[1]}, key};
    make_scores<Layout<T, Dim, 1, kKeys, true>>(scores, args, {}, static_cast<float>(args.scale), band, positions, key,
                                                false, site);
    softmax.update(scores, 1, 0);
    softmax.rescale(out);
    PackedFragment<kKeys> weights;
    pack<T>(weights, scores);
    await_copies<1>();
    sync_warp();
    operands.load_values(staged[1]);
    refill(1, args.v, first + round, value_dim);
    operands.add_values(out, weights);
  }
  softmax.finish(1);
  __syncthreads();  // the results take the place of the staged rows

  const Parts shared{dynamic_shared<float4>(), dynamic_shared<float2>() + 2 * warps * rows * kQuads};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (fragment_row(half) >= rows) continue;
    const int row = warp_id() * rows + fragment_row(half);
    shared.max_and_sum[row] = {softmax.largest_score(half), softmax.sum[half]};
#pragma unroll
    for (int i = 0; i < Dim / 16; ++i) {
      const float* at = out.at + i / 4 * 32 + i % 2 * 16 + 2 * half + i / 2 % 2;
      shared.out[row * kQuads + i / 4 * 16 + 2 * fragment_column() + i % 4] = {at[0], at[4], at[8], at[12]};
    }
  }
  __syncthreads();

  const auto finish = [&](int item, const Merged& merged) {
    const int row = item / kQuads, column = item % kQuads * 4, head = kv_head * fold + row % fold;
    const float factor = merged.sum == 0 ? 0 : fast_reciprocal(merged.sum);
    const float4& x = merged.out;
    if (column < value_dim) {
      store_floats(row_of<T>(args.out, batch, head, row / fold) + column,
                   Floats<4>{x.x * factor, x.y * factor, x.z * factor, x.w * factor});
    }
    if (column == 0) store_statistics(args, query_index(args, batch, head, row / fold), merged.max, merged.sum);
  };
  const std::int64_t first_row = std::int64_t{blockIdx.x} * gridDim.y * rows;
  const Parts global{p.parts.out + first_row * kQuads, p.parts.max_and_sum + first_row};
  const int items = rows * kQuads;
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    Merged merged;
    merged.add<kMostWarps>(warps, [&](int warp, float4& values, float2& statistics) {
      values = shared.out[warp * items + item];
      statistics = shared.max_and_sum[warp * rows + item / kQuads];
    });
    if (parts == 1) {
      finish(item, merged);
    } else {
      global.out[blockIdx.y * items + item] = merged.out;
      if (item % kQuads == 0) global.max_and_sum[blockIdx.y * rows + item / kQuads] = {merged.max, merged.sum};
    }
  }
  if (parts == 1) return;

  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    unsigned* const finished = p.guest_counters != nullptr ? p.guest_counters : finished_parts;
    // Releases this block's results and acquires the others', for less than two __threadfence() cost.
    unsigned before = 0;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&finished[blockIdx.x]), "r"(parts - 1)
                 : "memory");
    last = before == parts - 1;
  }
  if (__syncthreads_or(last) == 0) return;
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    Merged merged;
#pragma unroll 1
    for (int first = 0; first < parts; first += 16) {
      merged.add<16>(parts - first, [&](int part, float4& values, float2& statistics) {
        values = __ldcg(global.out + (first + part) * items + item);
        statistics = __ldcg(global.max_and_sum + (first + part) * rows + item / kQuads);
      });
    }
    finish(item, merged);
  }
}

/// Into how many parts to split the keys. A part of a wave of blocks still keeps the memory busy, so once there are
/// several waves, only long contexts repay the merging.
int parts_for(std::int64_t heads, std::int64_t resident, std::int64_t rounds) {
  constexpr std::int64_t kRoundsToMerge = 8;
  if (heads > kMostSplitHeads || rounds <= 2) return 1;
  if (2 * heads <= resident) return static_cast<int>(std::min({resident / heads, rounds, std::int64_t{kMostParts}}));
  for (int parts = 1; parts * kRoundsToMerge <= rounds; ++parts)
    if (4 * heads * parts >= 3 * round_up(heads * parts, resident)) return parts;
  return 1;
}

template <class T, int Dim>
void run(const AttentionArgs& args) {
  constexpr int kKeys = Operands<T, Dim>::kKeys;
  const std::int64_t heads = args.k.shape.product(0, 2), keys = args.k.shape[2];
  const int rows = static_cast<int>(args.q.shape[2]) * group_size(args), processors = properties().multiprocessors;
  // A multiprocessor has registers for kMostWarps warps. Many heads get smaller blocks, whose starts and ends then
  // overlap. Over many rounds it matters more that a large block reads long runs of memory.
  const bool is_long = keys >= 32 * kMostWarps * kKeys;
  const auto is_crowded = [&](int warps) { return !is_long && warps > 2 && heads * warps > processors * kMostWarps; };
  int warps = kMostWarps;
  while (warps > 1 && (warps / 2 * kKeys >= keys || is_crowded(warps))) warps /= 2;
  const int parts = parts_for(heads, processors * kMostWarps / warps, ceil_div(keys, warps * kKeys));
  constexpr std::size_t kRowBytes = Dim * sizeof(float) + sizeof(float2);
  const GuestCounters counters(parts > 1 ? heads : 0);
  Params params{args, {}, bad_sequence_flag(), counters.data()};
  std::optional<Buffer> scratch;
  if (parts > 1) {
    const std::int64_t count = heads * parts * rows;
    scratch.emplace(current_device(), count * kRowBytes);
    params.parts = {scratch->data<float4>(), scratch->data<float2>() + count * Dim / 2};
  }
  launch(attention_decode_kernel<T, Dim>,
         {.grid = {heads, parts},
          .block = warps * kWarpSize,
          .shared_bytes = warps * std::max(rows * kRowBytes, 2 * sizeof(StagedRows<T, Dim>)),
          .early = true},
         params);
}

}  // namespace

bool serves_decoding(const AttentionArgs& args) {
  return args.q.dtype != f32 && args.q.shape[2] * group_size(args) <= kRows && widest_head(args) <= 128 &&
         args.visibility.query_offsets == nullptr && args.dropout.query_words == nullptr && is_aligned_throughout(args);
}

void attention_decode(const AttentionArgs& args) {
  context().kernel = "attention-mma-decode";
  if (args.q.dtype == f16) widest_head(args) <= 64 ? run<Half, 64>(args) : run<Half, 128>(args);
  else widest_head(args) <= 64 ? run<BFloat16, 64>(args) : run<BFloat16, 128>(args);
}

}  // namespace retape::detail::gpu::sm80
