// After FlashAttention-3's backward pass. A persistent block keeps 128 keys and their values, streams the queries past
// them, and holds dK and dV in registers. It computes the transposed scores, 64 keys to a warpgroup, so that Pᵀ and dSᵀ
// are left operands without a transposition. dQ needs the dS of both warpgroups, so dS goes through shared memory and
// is multiplied one step late. Neither warpgroup then waits for the other, and the exponentials of each overlap the
// other's products.

#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm80/guest_counters.hpp>
#include <retape/backends/gpu/sm90/attention_gradients.hpp>
#include <retape/backends/gpu/sm90/attention_scratch.hpp>
#include <retape/backends/gpu/sm90/wgmma.hpp>

namespace retape::detail::gpu::sm90 {
namespace {

constexpr int kKeys = 2 * kGroupRows;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kGroupBarrier = 1;

__device__ unsigned tile_counter = 0;

struct Params {
  CUtensorMap q, k, v, dout;
  AttentionArgs args;
  View dk, dv, dbias;
  TileOrder order;
  BackwardScratch scratch;
  ScoreRules rules;
  BadIndexFlag bad_sequence;
  unsigned* guest_counter;

  __device__ __forceinline__ unsigned& counter() const {
    return guest_counter != nullptr ? *guest_counter : tile_counter;
  }
};

/// A tile of keys, as the loader warp describes it to the warpgroups. stored_keys == 0 means no more work.
struct Work {
  Band band;
  Coordinates key;
  MaskOutline outline;
  int stored_keys;
  int first_row, first_slot, first_query;
  bool keys_end_early, queries_end_early;  // before the tensor does, so TMA reads on instead of filling in zeros
};

/// The current step of a tile of keys. Steps go through the query heads that share the KV head, and within each head
/// from the last block of queries to the first.
struct Cursor {
  int head, block;

  template <int Width>
  __device__ __forceinline__ void advance(Range blocks, const VisibleBlocks<Width>& visible) {
    block = visible.before(block);
    if (block >= blocks.begin) return;
    block = visible.before(blocks.end);
    ++head;
  }
  __device__ __forceinline__ int slot(const Params& p, const Work& work) const {
    return head * p.scratch.order.slots() + work.first_slot + block;
  }
};

template <class T, int Dim, Options kOptions>
struct Backward {
  static constexpr bool kAny = kOptions == Options::any;
  static constexpr int kQueries = backward_queries(Dim);
  static constexpr unsigned kQueryStages = 3;
  using Statistics = QueryStatistics<kQueries>;

  SharedTile<kKeys, Dim> k, v;
  SharedTile<kQueries, Dim> q[kQueryStages], dout[2];
  SharedTile<kKeys, kQueries> dscores[2];
  DqChannel channels[2];
  Statistics statistics[kQueryStages];
  Work works[2];
  Ring<1, true> kv_ring;
  Ring<kQueryStages, true> q_ring;
  Ring<2> dout_ring, dscores_ring;

  __device__ __forceinline__ void init() {
    kv_ring.init(1, kBackwardWarps);
    for (DqChannel& channel : channels) channel.ring.init(kGroupWarps, 1);
    q_ring.init(1, kBackwardWarps);
    dout_ring.init(1, kBackwardWarps);
    dscores_ring.init(kBackwardWarps, kBackwardWarps);
    fence_shared_for_async();
  }

  __device__ __forceinline__ void load_tiles(const Params& p) {
    const int group = group_size(p.args);
    unsigned kv_use = 0;
    unsigned use = 0;
    for (int index = blockIdx.x; index < p.order.count(); index = next_tile(p.counter(), p.order.count())) {
      const TileIndex tile = p.order[index];
      const Sequence s = p.args.visibility.sequence(tile.sequence);
      if (tile.first_row >= s.stored_keys) continue;
      Work& next = works[kv_use % 2];
      if (elected()) {
        next = {Band::of_keys(s).from(tile.first_row),
                {static_cast<int>(s.first_key) + tile.first_row, tile.head, static_cast<int>(s.batch)},
                {},
                static_cast<int>(s.stored_keys) - tile.first_row,
                tile.first_row,
                p.scratch.order.first_slot(tile.sequence),
                static_cast<int>(s.first_query),
                s.first_key + s.keys < p.args.k.shape[2],
                s.first_query + s.queries < p.args.q.shape[2]};
        k.prefetch(p.k, next.key);
        v.prefetch(p.v, next.key);
      }
      sync_warp();

      VisibleBlocks<kQueries> visible{};
      if constexpr (kAny) {
        visible.outline = p.rules.terms.outline<2>(next.key.batch, next.key.head * group, group, next.first_row);
        // For a deterministic dQ, each tile of keys waits for all earlier tiles' additions, so none may skip a block.
        if (p.scratch.additions != nullptr) visible.outline.hidden = 0;
        if (elected()) next.outline = visible.outline;
      }

      const Range blocks = uniform(next.band).blocks(kKeys, kQueries);
      Cursor at{tile.head * group, visible.before(blocks.end)};
      const int steps = visible.count(blocks.begin, blocks.end) * group;
      // The first queries are loaded before the keys, because K and V have a single buffer, which is freed last.
      if (steps > 0) load_queries(p, next, at, use++);
      Barrier& full = kv_ring.wait_empty(kv_use++);
      if (elected()) {
        full.arrive_expecting(2 * k.kBytes);
        k.load(p.k, next.key, full);
        v.load(p.v, next.key, full);
      }
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        at.advance(blocks, visible);
        load_queries(p, next, at, use++);
      }
    }
    Barrier& full = kv_ring.wait_empty(kv_use);
    if (elected()) {
      works[kv_use % 2].stored_keys = 0;
      full.arrive();
    }
  }

  __device__ __forceinline__ void load_queries(const Params& p, const Work& work, Cursor at, unsigned use) {
    const Coordinates query{work.first_query + at.block * kQueries, at.head, work.key.batch};
    Barrier& q_full = q_ring.wait_empty(use);
    if (elected()) {
      q_full.arrive_expecting(q[0].kBytes + sizeof(Statistics));
      q[use % kQueryStages].load(p.q, query, q_full);
      bulk_load(&statistics[use % kQueryStages], static_cast<Statistics*>(p.scratch.statistics) + at.slot(p, work),
                sizeof(Statistics), q_full);
    }
    Barrier& dout_full = dout_ring.wait_empty(use);
    if (elected()) {
      dout_full.arrive_expecting(dout[0].kBytes);
      dout[use % 2].load(p.dout, query, dout_full);
    }
  }

  __device__ __forceinline__ void issue_dq(Fragment<64>& dq, int group, unsigned use) {
    dscores_ring.wait_full(use);
    issue_atb<T>(dq, dscores[use % 2], Dim == 64 ? group : 0, k, Dim == 64 ? 0 : group);
  }

  __device__ __forceinline__ void differentiate(const Params& p, int warp) {
    const int group = warp / kGroupWarps;
    const int rows[2] = {warp * 16 + fragment_row(0), warp * 16 + fragment_row(1)};
    DqChannel& channel = channels[group];
    Piece& staging = channel.staging[warp % kGroupWarps];
    unsigned use = 0;
    for (unsigned kv_use = 0;; ++kv_use) {
      kv_ring.wait_full(kv_use);
      const Work& work = works[kv_use % 2];
      if (uniform(work.stored_keys) == 0) break;
      const Band band = uniform(work.band);
      const Range blocks = band.blocks(kKeys, kQueries);
      const VisibleBlocks<kQueries> visible{kAny ? uniform(work.outline) : MaskOutline{}};
      Fragment<Dim> dk;
      Fragment<Dim> dv;
      Fragment<64> dq;
      dk.clear();
      dv.clear();

      Cursor at{uniform(work.key.head) * group_size(p.args), visible.before(blocks.end)};
      Cursor late = at;
      const auto addition = [&] {
        const int unseen_keys = max(late.block * kQueries + work.first_row - band.high, 0);
        return DqChannel::Addition{late.slot(p, work), work.first_row / kKeys - unseen_keys / kKeys};
      };
      const auto step = [&](auto is_first) {
        const auto [head, block] = at;
        const unsigned q_stage = use % kQueryStages;
        const bool drops = kAny ? p.args.dropout.query_words != nullptr : kOptions == Options::dropout;
        ColumnStatistics<kQueries> columns{statistics[q_stage], {}};
        if (drops) {
#pragma unroll
          for (int half = 0; half < 2; ++half)
            if (rows[half] < band.rows)
              columns.key_words[half] =
                  p.args.dropout.key_words[key_index(p.args, work.key.batch, head, work.key.position + rows[half])];
        }
        const auto site = [&] {
          return TermSite{work.key.batch, at.head, work.key.position + rows[0], at.block * kQueries};
        };
        [[maybe_unused]] MaskBits<kQueries> bits{};
        [[maybe_unused]] PackedFragment<kQueries> bias{};
        if constexpr (kAny) {
          if (visible.outline.hides_some(block * kQueries)) p.rules.terms.load(bits, site());
          if (p.rules.terms.bias != nullptr) p.rules.terms.load(bias, site());
        }
        q_ring.wait_full(use);
        if (const int queries = band.columns - block * kQueries; queries < kQueries && work.queries_end_early) {
          dout_ring.wait_full(use);
          q[q_stage].zero_rows(queries, kGroupBarrier + group);
          dout[use % 2].zero_rows(queries, kGroupBarrier + group);
        }
        Fragment<kQueries> weights;
        Fragment<kQueries> dweights;
        issue_abt<T>(weights, k, group * kGroupRows, q[q_stage]);
        if constexpr (kAny) {
          // The bias occupies registers that the next product needs, so it is applied before that product starts.
          wait_products<0>(weights);
          p.rules.to_scores<T>(weights, bias, site(), columns);
          pin(weights);
        }
        dout_ring.wait_full(use);
        issue_abt<T>(dweights, v, group * kGroupRows, dout[use % 2]);

        if constexpr (!kAny) wait_products<1>(weights);
        else if (visible.outline.hides_some(block * kQueries)) bits.hide(weights);
        if (!band.from(group * kGroupRows).covers(kGroupRows, block * kQueries, kQueries))
          mask(weights, band, rows, block * kQueries);
        if (!kAny || !p.rules.capped()) p.rules.to_weights(weights, columns);
        pin(weights);

        dout_ring.hold_schedule(use);
        wait_products<0>(dweights);
        if constexpr (kAny) {
          p.rules.differentiate(weights, dweights, columns, p.args.dropout);
        } else {
#pragma unroll
          for (int i = 0; i < weights.kSize; ++i) {
            if constexpr (kOptions == Options::dropout) {
              const float dropped = columns.keeps(p.args.dropout, i) ? weights.at[i] : 0;
              dweights.at[i] = fmaf(dropped * p.rules.gain, dweights.at[i], -weights.at[i] * columns.delta(i));
              weights.at[i] = dropped;
            } else {
              dweights.at[i] = weights.at[i] * (dweights.at[i] - columns.delta(i));
            }
          }
        }
        if (kAny && p.dbias)
          add_to_bias_gradient<true>(p.dbias, dweights, site(), band.rows - rows[0], band.columns - block * kQueries);
        PackedFragment<kQueries> packed_weights;
        PackedFragment<kQueries> packed_dscores;
        pack<T>(packed_weights, weights);
        pack<T>(packed_dscores, dweights);
        pin(packed_dscores);

        issue_add_ab<T>(dv, packed_weights, dout[use % 2]);
        Barrier& dscores_full = dscores_ring.wait_empty(use);
        store_fragment(dscores[use % 2], warp * 16, packed_dscores);
        fence_shared_for_async();
        sync_warp();
        if (elected()) dscores_full.arrive();
        if constexpr (!is_first) issue_dq(dq, group, use - 1);
        issue_add_ab<T>(dk, packed_dscores, q[q_stage]);

        wait_products<is_first ? 1 : 2>(dv, packed_weights);
        dout_ring.release(use);
        if constexpr (!is_first) {
          wait_products<1>(dq);
          dscores_ring.release(use - 1);
          channel.ring.wait_empty(use - 1);
          staging.store(dq);
          channel.send(addition());
        }
        wait_products<0>(dk, packed_dscores);
        q_ring.release(use);

        ++use;
        late = at;
        at.advance(blocks, visible);
      };

      const int steps = visible.count(blocks.begin, blocks.end) * group_size(p.args);
      if (steps > 0) {
        if (band.rows < kKeys && work.keys_end_early) {
          k.zero_rows(band.rows, kGroupBarrier + group);
          v.zero_rows(band.rows, kGroupBarrier + group);
        }
        step(std::true_type{});
#pragma unroll 1
        for (int i = 1; i < steps; ++i) step(std::false_type{});
        issue_dq(dq, group, use - 1);
        wait_products<0>(dq);
        dscores_ring.release(use - 1);
      }
      const Coordinates key = work.key;
      const DqChannel::Addition last = addition();
      const int stored_rows = work.stored_keys - warp * 16;
      kv_ring.release(kv_use);

      const auto store = [&](Fragment<Dim>& sum, float factor, const View& to) {
        sum.scale_rows({factor, factor});
        T* first = row_of<T>(to, key.batch, key.head, key.position + warp * 16);
        store_rows<T>(sum, reinterpret_cast<char*>(&staging), static_cast<int>(to.shape[3]),
                      [&](int row) { return row < stored_rows ? first + row * to.strides[2] : nullptr; });
      };
      channel.ring.wait_empty(steps > 0 ? use - 1 : use);
      store(dk, p.rules.scale, p.dk);
      store(dv, p.rules.gain, p.dv);
      sync_warp();
      if (steps > 0) {
        staging.store(dq);
        channel.send(last);
      }
    }
    channel.ring.wait_empty(use);
    channel.send({});
  }
};

template <class Block>
__global__ void __launch_bounds__(kThreads, 1) attention_backward_kernel(const __grid_constant__ Params p) {
  Block& block = shared_memory<Block>();
  if (threadIdx.x == 0) {
    prefetch_map(p.q);
    prefetch_map(p.k);
    prefetch_map(p.v);
    prefetch_map(p.dout);
    block.init();
  }
  __syncthreads();
  await_previous_kernel();
  if (!sequences_are_valid(p.args.visibility, p.bad_sequence)) return;
  const int warp = uniform(warp_id());
  if (warp < kGroupWarps) {
    shrink_registers<24>();
    if (warp == 0) block.load_tiles(p);
    else if (warp <= 2 && elected()) block.channels[warp - 1].serve(p.scratch, warp - 1);
  } else {
    grow_registers<240>();
    block.differentiate(p, warp - kGroupWarps);
  }
}

template <class Block>
void run(const AttentionArgs& args, const AttentionGradients& gradients) {
  TileOrder query_order(args, TileOrder::Side::queries, Block::kQueries);
  query_order.cohort = 1;
  const std::size_t pieces = std::size_t{kBackwardWarps} * query_order.count();
  const Buffer dq(current_device(), pieces * sizeof(Piece));
  const Buffer statistics(current_device(), query_order.count() * sizeof(typename Block::Statistics));
  const Buffer additions(current_device(), gradients.deterministic ? pieces * sizeof(int) : 0);
  const ArrangedTerms arranged(args, TileOrder::Side::keys, kKeys);
  const GuestCounters counter(1);
  const Params params{
      tensor_map(args.q, Block::kQueries),
      tensor_map(args.k, kKeys),
      tensor_map(args.v, kKeys),
      tensor_map(gradients.dout, Block::kQueries),
      args,
      gradients.dk,
      gradients.dv,
      gradients.dbias,
      TileOrder(args, TileOrder::Side::keys, kKeys),
      {query_order, dq.data<Piece>(), statistics.data(), gradients.deterministic ? additions.data<int>() : nullptr},
      {args, arranged.terms},
      bad_sequence_flag(),
      counter.data()};
  prepare_backward(args, gradients, params.scratch);
  const int blocks = std::min(params.order.count(), properties().multiprocessors);
  launch(attention_backward_kernel<Block>,
         {.grid = blocks, .block = kThreads, .shared_bytes = sizeof(Block), .early = true}, params);
  finish_backward(args, gradients, params.scratch);
}

template <class T, int Dim>
void run_for_options(const AttentionArgs& args, const AttentionGradients& gradients) {
  switch (options_of(args)) {
    case Options::none: return run<Backward<T, Dim, Options::none>>(args, gradients);
    case Options::dropout: return run<Backward<T, Dim, Options::dropout>>(args, gradients);
    case Options::any: return run<Backward<T, Dim, Options::any>>(args, gradients);
  }
}

template <class T>
void run_for_shape(const AttentionArgs& args, const AttentionGradients& gradients) {
  (widest_head(args) > 64 ? run_for_options<T, 128> : run_for_options<T, 64>)(args, gradients);
}

}  // namespace

bool serves_attention(const AttentionArgs& args, const AttentionGradients& gradients) {
  if (args.softcap > 0 && (args.bias || args.dropout.query_words != nullptr)) return false;
  // For wide heads and for f32, one block walks all the keys to compute a tile of dQ. With few query tiles and many
  // keys that leaves the device idle, so the mma.sync kernel, which splits the keys among blocks, is faster.
  const std::int64_t tiles = args.q.shape.product(0, 2) * ceil_div(args.q.shape[2], kGroupRows);
  if ((args.q.dtype == f32 || widest_head(args) > 128) && args.k.shape[2] >= 1024 &&
      tiles <= properties().multiprocessors / 4)
    return false;
  return !sums_bias_in_order(gradients) && has_tensor_map(gradients.dout) && has_aligned_rows(gradients);
}

void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  context().kernel = "attention-wgmma";
  if (args.q.dtype == f32) return f32_attention_backward(args, gradients);
  if (widest_head(args) > 128) return wide_attention_backward(args, gradients);
  (args.q.dtype == f16 ? run_for_shape<Half> : run_for_shape<BFloat16>)(args, gradients);
}

}  // namespace retape::detail::gpu::sm90
