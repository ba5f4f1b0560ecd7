// FlashAttention-3's forward pass (Shah et al., 2024). A persistent block takes one tile of queries after another.
// One warp loads through TMA; each other warpgroup owns 64 queries, and runs one block's softmax while the tensor
// cores multiply the previous block's weights by its values.

#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm80/attention_softmax.hpp>
#include <retape/backends/gpu/sm80/attention_terms.hpp>
#include <retape/backends/gpu/sm80/guest_counters.hpp>
#include <retape/backends/gpu/sm90/wgmma.hpp>

namespace retape::detail::gpu::sm90 {
namespace {

constexpr int kTurnBarrier = 1;
constexpr int kGroupBarrier = 4;

__device__ unsigned tile_counter = 0;

struct Params {
  CUtensorMap q, k, v;
  AttentionArgs args;
  TileOrder order;
  ScoreTerms terms;
  bool reads_bias_in_place;
  float factor;      // from a product, or with a soft cap from its tanh, to a score
  float cap_factor;  // scale / softcap, or 0
  float gain;
  BadIndexFlag bad_sequence;
  unsigned* guest_counter;

  __device__ __forceinline__ unsigned& counter() const {
    return guest_counter != nullptr ? *guest_counter : tile_counter;
  }
};

/// A tile of queries, as the loader warp describes it to the warpgroups. band.rows == 0 means no more work.
struct Work {
  Band band;
  Coordinates query;
  MaskOutline outline;
  bool keys_end_early;  // before the tensor does, so TMA reads on instead of filling in zeros
};

/// With one warpgroup, three blocks share a multiprocessor. They drift apart, so that the start and the end of one
/// block's tile, which dominate a short sequence, run under the others' products.
template <class T, int Dim, int Groups, Options kOptions, int ValueDim = Dim>
struct Forward {
  static constexpr bool kAny = kOptions == Options::any, kMayDrop = kOptions != Options::none;
  static constexpr int kKeys = Dim == 256 || Groups == 1 ? 64 : 128;
  static constexpr int kResident = Groups == 1 ? 3 : 1;
  static constexpr int kQueries = Groups * kGroupRows;
  static constexpr int kThreads = (Groups + 1) * kGroupThreads;
  static constexpr int kGroupRegisters = Groups == 1 ? 136 : Groups == 3 ? 160 : kAny && Dim > 64 ? 240 : 232;
  static constexpr int kLoaderRegisters = Groups == 1 ? 24 : Groups == 3 ? 32 : 504 - 2 * kGroupRegisters;
  static constexpr unsigned kStages = Groups == 1 ? 3 : Dim == 64 ? 4 : 2;
  static constexpr unsigned kQueryStages = Dim > 128 ? 1 : 2 + (Dim == 64 && Groups == 2);

  SharedTile<kQueries, Dim> q[kQueryStages];
  SharedTile<kKeys, Dim> k[kStages];
  SharedTile<kKeys, ValueDim> v[kStages];
  std::uint32_t key_words[kStages][kKeys];
  Work work[kQueryStages];
  Ring<kQueryStages, true> q_ring;
  Ring<kStages, kMayDrop> k_ring;
  Ring<kStages> v_ring;

  __device__ __forceinline__ void init() {
    q_ring.init(1, Groups * kGroupWarps);
    k_ring.init(kMayDrop ? 1 + kWarpSize : 1, Groups * kGroupWarps);
    v_ring.init(1, Groups * kGroupWarps);
    fence_shared_for_async();
  }

  __device__ __forceinline__ static bool drops(const Params& p) {
    return kAny ? p.args.dropout.query_words != nullptr : kMayDrop;
  }

  /// Asks the L2 cache for the start of the block's first tile, while the previous kernel may still be running.
  __device__ __forceinline__ void prefetch_first_tile(const Params& p) {
    if (p.args.visibility.query_offsets != nullptr || p.args.visibility.key_lengths != nullptr ||
        p.args.visibility.query_start != nullptr)
      return;
    const TileIndex tile = p.order[blockIdx.x];
    const Range blocks =
        Band::of_queries(p.args.visibility.sequence(tile.sequence)).from(tile.first_row).blocks(kQueries, kKeys);
    q[0].prefetch(p.q, {tile.first_row, tile.head, tile.sequence});
    for (int block = blocks.end - 1; block >= max(blocks.begin, blocks.end - 2); --block) {
      const Coordinates key{block * kKeys, tile.head / group_size(p.args), tile.sequence};
      k[0].prefetch(p.k, key);
      v[0].prefetch(p.v, key);
    }
  }

  __device__ __forceinline__ void load_tiles(const Params& p) {
    unsigned q_use = 0;
    unsigned use = 0;
    for (int index = blockIdx.x; index < p.order.count(); index = next_tile(p.counter(), p.order.count())) {
      const TileIndex tile = p.order[index];
      const Sequence s = p.args.visibility.sequence(tile.sequence);
      const Band band = Band::of_queries(s).from(tile.first_row);
      if (band.rows <= 0) continue;
      const int batch = static_cast<int>(s.batch);
      const int first_key = static_cast<int>(s.first_key);
      const int kv_head = tile.head / group_size(p.args);
      const Coordinates query{static_cast<int>(s.first_query) + tile.first_row, tile.head, batch};
      if (kQueryStages == 1 && elected()) q[0].prefetch(p.q, query);
      const VisibleBlocks<kKeys> visible{kAny ? p.terms.outline<Groups>(batch, tile.head, 1, tile.first_row)
                                              : MaskOutline{}};

      Barrier& q_full = q_ring.wait_empty(q_use);
      if (elected()) {
        work[q_use % kQueryStages] = {band, query, visible.outline, first_key + band.columns < p.args.k.shape[2]};
        q_full.arrive_expecting(q[0].kBytes);
        q[q_use % kQueryStages].load(p.q, query, q_full);
      }
      ++q_use;

      const Range blocks = band.blocks(kQueries, kKeys);
      for (int block = visible.before(blocks.end); block >= blocks.begin; block = visible.before(block), ++use) {
        const Coordinates key{first_key + block * kKeys, kv_head, batch};
        Barrier& k_full = k_ring.wait_empty(use);
        if (drops(p)) {
          const std::uint32_t* words = p.args.dropout.key_words + key_index(p.args, batch, tile.head, key.position);
#pragma unroll
          for (int i = 0; i < kKeys; i += kWarpSize)
            key_words[use % kStages][i + lane_id()] = words[min(i + lane_id(), band.columns - block * kKeys - 1)];
        }
        if constexpr (kMayDrop) k_full.arrive();
        if (elected()) {
          k_full.arrive_expecting(k[0].kBytes);
          k[use % kStages].load(p.k, key, k_full);
        }
        Barrier& v_full = v_ring.wait_empty(use);
        if (elected()) {
          v_full.arrive_expecting(v[0].kBytes);
          v[use % kStages].load(p.v, key, v_full);
        }
      }
    }
    Barrier& q_full = q_ring.wait_empty(q_use);
    if (elected()) {
      work[q_use % kQueryStages].band.rows = 0;
      q_full.arrive();
    }
  }

  // Ping-pong scheduling: the warpgroups issue their products in turn, so that each softmax overlaps another
  // warpgroup's products.
  __device__ __forceinline__ static void take_turn(int group) {
    if (Groups > 1) named_sync(kTurnBarrier + group, 2 * kGroupThreads);
  }
  __device__ __forceinline__ static void pass_turn(int group) {
    if (Groups > 1) named_arrive(kTurnBarrier + (group + 1 == Groups ? 0 : group + 1), 2 * kGroupThreads);
  }

  /// Releases `count` blocks of keys that only other warpgroups can see, keeping the rings and the turns in step.
  __device__ __forceinline__ void skip(int group, int count, unsigned& use, bool first_has_turn = true) {
    for (int i = 0; i < count; ++i, ++use) {
      k_ring.wait_full(use);
      k_ring.release(use);
      if (i > 0 || first_has_turn) {
        take_turn(group);
        pass_turn(group);
      }
      v_ring.wait_full(use);
      v_ring.release(use);
    }
  }

  __device__ __forceinline__ void attend(const Params& p, int group) {
    const int warp_row = warp_id() % kGroupWarps * 16;
    const int rows[2] = {warp_row + fragment_row(0), warp_row + fragment_row(1)};
    if (group == Groups - 1) pass_turn(group);
    unsigned use = 0;
    for (unsigned q_use = 0;; ++q_use) {
      q_ring.wait_full(q_use);
      const Work& tile = work[q_use % kQueryStages];
      const Band whole = uniform(tile.band);
      if (whole.rows == 0) return;
      const Band band = whole.from(group * kGroupRows);
      const Range loaded = whole.blocks(kQueries, kKeys);
      const Range blocks = band.blocks(kGroupRows, kKeys);
      const VisibleBlocks<kKeys> visible{kAny ? uniform(tile.outline) : MaskOutline{}};
      auto& queries = q[q_use % kQueryStages];
      const auto first_index = [&] {
        return query_index(p.args, tile.query.batch, tile.query.head, tile.query.position + group * kGroupRows);
      };

      std::uint32_t query_words[2] = {};
      if (drops(p)) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          if (rows[half] < band.rows) query_words[half] = p.args.dropout.query_words[first_index() + rows[half]];
      }

      OnlineSoftmax<kAny ? Units::natural : Units::base_2> softmax;
      Fragment<ValueDim> out;
      Fragment<kKeys> scores;
      PackedFragment<kKeys> weights;
      out.clear();
      // A block's mask and bias are prefetched right after the previous block's softmax.
      [[maybe_unused]] MaskBits<kKeys> bits;
      [[maybe_unused]] PackedFragment<kKeys> bias;
      const auto site = [&](int block) {
        const Coordinates& query = tile.query;
        return TermSite{query.batch, query.head, query.position + group * kGroupRows + warp_row, block * kKeys};
      };
      const auto fetch_terms = [&](int block) {
        if constexpr (kAny) {
          bits = {};
          bias = {};
          if (visible.outline.hides_some(block * kKeys)) p.terms.load(bits, site(block));
          if (p.reads_bias_in_place) load_in_place(bias, p.args.bias, site(block));
          else if (p.terms.bias != nullptr) p.terms.load(bias, site(block));
        }
      };
      const auto weigh = [&](int block) {
        if (!drops(p)) k_ring.release(use);
        float factor = p.factor;
        if constexpr (kAny) {
          if (p.cap_factor != 0) apply_tanh<T>(scores, p.cap_factor);
          if (p.args.bias) {
            p.terms.add_bias<T>(scores, factor, bias, site(block));
            factor = 1;
          }
          if (visible.outline.hides_some(block * kKeys)) bits.hide(scores);
        }
        if (!band.covers(kGroupRows, block * kKeys, kKeys)) mask(scores, band, rows, block * kKeys);
        softmax.update(scores, factor, kSoftmaxSlack);
        // Keeps the compiler from moving the sums below the branch, where they would need a copy of the weights.
        if constexpr (kAny) asm volatile("" : "+f"(softmax.sum[0]), "+f"(softmax.sum[1]));
        if (drops(p)) {
          const std::uint32_t* words = key_words[use % kStages] + fragment_column();
#pragma unroll
          for (int i = 0; i < scores.kSize; ++i)
            if (!p.args.dropout.keeps(query_words[scores.half(i)], words[scores.offset(i)])) scores.at[i] = 0;
          k_ring.release(use);
        }
        pin(scores);
        fetch_terms(max(visible.before(block), blocks.begin));
      };

      if (int block = visible.before(blocks.end); block < blocks.begin) {
        skip(group, visible.count(loaded.begin, loaded.end), use, false);
      } else {
        fetch_terms(block);
        skip(group, visible.count(blocks.end, loaded.end), use);
        k_ring.wait_full(use);
        issue_abt<T>(scores, queries, group * kGroupRows, k[use % kStages]);
        wait_products<0>(scores);
        weigh(block);
        pack<T>(weights, scores);
        if (const int keys = band.columns - block * kKeys; keys < kKeys && tile.keys_end_early) {
          v_ring.wait_full(use);
          v[use % kStages].zero_rows(keys, kGroupBarrier + group);
        }

        for (++use; (block = visible.before(block)) >= blocks.begin; ++use) {
          k_ring.wait_full(use);
          take_turn(group);
          issue_abt<T>(scores, queries, group * kGroupRows, k[use % kStages]);
          v_ring.wait_full(use - 1);
          issue_add_ab<T>(out, weights, v[(use - 1) % kStages]);
          pass_turn(group);
          wait_products<1>(scores);
          weigh(block);
          v_ring.hold_schedule(use - 1);
          wait_products<0>(out, weights);
          v_ring.release(use - 1);
          pack<T>(weights, scores);
          softmax.rescale(out);
        }

        v_ring.wait_full(use - 1);
        issue_add_ab<T>(out, weights, v[(use - 1) % kStages]);
        wait_products<0>(out, weights);
        v_ring.release(use - 1);
        skip(group, visible.count(loaded.begin, blocks.begin), use);
      }

      softmax.finish(p.gain);
      out.scale_rows(softmax.correction);
      T* first =
          row_of<T>(p.args.out, tile.query.batch, tile.query.head, tile.query.position + group * kGroupRows + warp_row);
      store_rows<T>(
          out, queries.bytes + (group * kGroupRows + warp_row) * kPanelRowBytes, static_cast<int>(p.args.v.shape[3]),
          [&](int row) { return warp_row + row < band.rows ? first + row * p.args.out.strides[2] : nullptr; });
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (fragment_column() == 0 && rows[half] < band.rows)
          store_statistics(p.args, first_index() + rows[half], softmax.largest_score(half), softmax.sum[half]);
      q_ring.release(q_use);
    }
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResident)
    attention_forward_kernel(const __grid_constant__ Params p) {
  Block& block = shared_memory<Block>();
  if (threadIdx.x == 0) {
    prefetch_map(p.q);
    prefetch_map(p.k);
    prefetch_map(p.v);
    block.init();
  }
  if (threadIdx.x == kWarpSize) block.prefetch_first_tile(p);
  __syncthreads();
  await_previous_kernel();
  if (!sequences_are_valid(p.args.visibility, p.bad_sequence)) return;
  const int warp = uniform(warp_id());
  if (warp < kGroupWarps) {
    shrink_registers<Block::kLoaderRegisters>();
    if (warp == 0) block.load_tiles(p);
  } else {
    grow_registers<Block::kGroupRegisters>();
    block.attend(p, warp / kGroupWarps - 1);
  }
}

template <class Block>
void run(AttentionArgs args) {
  const BiasInPlace bias(args.bias);
  const auto in_place = static_cast<bool>(bias.view);
  AttentionArgs to_arrange = args;
  if (in_place) {
    to_arrange.bias = {};
    args.bias = bias.view;
  }
  const ArrangedTerms arranged(to_arrange, TileOrder::Side::queries, Block::kQueries);
  const bool capped = args.softcap > 0;
  const GuestCounters counter(1);
  const Params params{tensor_map(args.q, Block::kQueries),
                      tensor_map(args.k, Block::kKeys),
                      tensor_map(args.v, Block::kKeys),
                      args,
                      TileOrder(args, TileOrder::Side::queries, Block::kQueries),
                      arranged.terms,
                      in_place,
                      static_cast<float>(Block::kAny ? (capped ? args.softcap : args.scale) : args.scale * kLog2E),
                      capped ? static_cast<float>(args.scale / args.softcap) : 0,
                      static_cast<float>(args.dropout.scale),
                      bad_sequence_flag(),
                      counter.data()};
  const int blocks = std::min(params.order.count(), Block::kResident * properties().multiprocessors);
  launch(attention_forward_kernel<Block>,
         {.grid = blocks, .block = Block::kThreads, .shared_bytes = sizeof(Block), .early = true}, params);
}

/// About how many keys a query sees.
std::int64_t typical_keys(const AttentionArgs& args) {
  const Visibility& visibility = args.visibility;
  const std::int64_t keys = args.k.shape[2] / std::max<std::int64_t>(visibility.packed, 1);
  const std::int64_t seen =
      visibility.causal ? keys - std::min(args.q.shape[2] / std::max<std::int64_t>(visibility.packed, 1), keys) / 2
                        : keys;
  return visibility.window > 0 ? std::min<std::int64_t>(seen, visibility.window * (visibility.causal ? 1 : 2)) : seen;
}

template <class T, Options kOptions>
void run_for_shape(const AttentionArgs& args) {
  if (widest_head(args) > 64) return run<Forward<T, 128, 2, kOptions>>(args);
  if constexpr (kOptions != Options::any) {
    if (typical_keys(args) <= 512) return run<Forward<T, 64, 1, kOptions>>(args);
    // A third warpgroup hides more of the exponentials, but its larger tiles suit only long sequences. It must cut the
    // waves of blocks by a quarter. Causal tiles differ in cost, and need more than two waves to even out.
    const auto waves = [&](int groups) {
      return ceil_div(args.q.shape.product(0, 2) * ceil_div(args.q.shape[2], groups * kGroupRows),
                      properties().multiprocessors);
    };
    if (args.q.shape[2] / std::max<std::int64_t>(args.visibility.packed, 1) > 512 &&
        (args.visibility.causal ? waves(3) > 2 : 4 * waves(3) <= 3 * waves(2)))
      return run<Forward<T, 64, 3, kOptions>>(args);
  }
  run<Forward<T, 64, 2, kOptions>>(args);
}

template <class T>
void run_for_options(const AttentionArgs& args) {
  if (widest_head(args) > 128) {
    if (fits_192_and_128(args) && options_of(args) == Options::none)
      return run<Forward<T, 192, 2, Options::none, 128>>(args);
    return run<Forward<T, 256, 2, Options::any>>(args);
  }
  switch (options_of(args)) {
    case Options::none: return run_for_shape<T, Options::none>(args);
    case Options::dropout: return run_for_shape<T, Options::dropout>(args);
    case Options::any: return run_for_shape<T, Options::any>(args);
  }
}

}  // namespace

bool serves_attention(const AttentionArgs& args) {
  if (args.q.dtype == f32 && (widest_head(args) > 64 || options_of(args) != Options::none)) return false;
  if (args.mask || args.bias) {
    // At most 64 by 64 scores would fill a quarter of a tile here, but can fill a whole tile of the mma.sync kernels.
    if (std::max(args.q.shape[2], args.k.shape[2]) <= kSquare || !can_arrange_terms(args, 2 * kGroupRows)) return false;
  }
  return has_plain_scale(args) && has_tensor_map(args.q) && has_tensor_map(args.k) && has_tensor_map(args.v) &&
         has_aligned_rows(args.out);
}

void attention_forward(const AttentionArgs& args) {
  context().kernel = "attention-wgmma";
  if (args.q.dtype == f32) return f32_attention_forward(args);
  args.q.dtype == f16 ? run_for_options<Half>(args) : run_for_options<BFloat16>(args);
}

}  // namespace retape::detail::gpu::sm90
