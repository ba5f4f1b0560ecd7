#pragma once

// f32 products on tensor cores, as accurate as ordinary f32. Each number is split into two TF32 pieces, which keep
// f32's exponent range: a b = high high + (low high + high low), to 22 bits.
// - Tensor cores truncate as they add, so the main term is summed there for one step only, and then in ordinary f32.
// - The corrections are 2^11 times smaller, so truncation does them no harm. They have sums of their own, which are
//   dropped if they are not finite: an infinity then comes through the main term alone, as it would in f32.
// The left operand is split in registers, and the right one by a warpgroup of its own, into a third ring.

#include <retape/backends/gpu/sm90/product.hpp>

namespace retape::detail::gpu::sm90 {

/// Low pieces are scaled up, so that those of the smallest normal numbers do not underflow.
inline constexpr float kLowScale = 0x1p11F;

struct Pieces {
  float high, low;

  __device__ __forceinline__ explicit Pieces(float x) {
    asm("{.reg .b32 rounded; cvt.rn.tf32.f32 rounded, %1; min.xorsign.abs.f32 %0, rounded, 0f7F7FE000;}"
        : "=f"(high)
        : "f"(x));
    // The minimum above stops the largest finite numbers from rounding to infinity, but also makes inf and NaN finite.
    // Adding this negligible multiple of x brings those back.
    high = fmaf(x, 0x1p-100F, high);
    low = (x - high) * kLowScale;
  }
};

/// A thread's share of the left operand is two neighbouring rows by two neighbouring terms in every eight, which it
/// reads in pairs without bank conflicts, transposed or not. The right operand's terms are permuted to match.
template <class Problem>
struct F32Engine {
  using T = float;
  static constexpr int kColumns = 128, kThreads = 4 * kGroupThreads;
  static constexpr int kRightRows = kColumns + kHaloRows;
  static_assert(Problem::kColumns == kColumns);

  SlotRing<kGroupRows, 6> left;
  SlotRing<kRightRows, 3> right;
  SlotRing<2 * kRightRows, 3> pieces;  // high, then low
  EpilogueScratch<T, kColumns> scratch[2];

  __device__ __forceinline__ void init(const Schedule& schedule) {
    left.ring.init(1, kGroupWarps);
    right.ring.init(1, kGroupWarps);
    pieces.ring.init(kGroupWarps, kGroupWarps * schedule.parts);
  }
  __device__ __forceinline__ static void become_consumer() { grow_registers<224>(); }
  __device__ __forceinline__ static void become_producer() { shrink_registers<24>(); }

  __device__ __forceinline__ void assist(const Problem& problem) {
    shrink_registers<40>();
    unsigned use = 0;
    for (int index = blockIdx.x; index < problem.schedule.tiles; index += gridDim.x) {
      const Steps steps = problem.tile(index).steps;
      const int halo = steps.first_shift + (steps.uses - 1) * problem.schedule.shift;
      for (int load = 0; load < steps.loads; ++load, ++use) {
        right.ring.wait_full(use);
        Barrier& full = pieces.ring.wait_empty(use);
        char* out = pieces[use].bytes;
        const char* in = right[use].bytes;
#pragma unroll
        for (int first = 0; first < kColumns; first += 2 * kWarpSize) {
          const Floats<8> a = read_eight(in, first), b = read_eight(in, first + kWarpSize);
          write_pieces(out, first, a);
          write_pieces(out, first + kWarpSize, b);
        }
        if (!Problem::kRightTransposed && lane_id() < halo) write_pieces(out, kColumns, read_eight(in, kColumns));
        fence_shared_for_async();
        sync_warp();
        if (elected()) full.arrive();
        right.ring.release(use);
      }
    }
  }

  /// Warpgroups that share a tile take turns at every step, so that each splits its left operand while the other
  /// multiplies.
  __device__ __forceinline__ void multiply(Fragment<kColumns>& sums, const Schedule& schedule, const Steps& steps,
                                           Cursor at, Turns turns) {
    const std::uint32_t rights = ptx::operand_at(pieces.slots) + steps.first_shift * ptx::kOperandRow;
    Fragment<kColumns> corrections;
    corrections.clear();
    for (int load = 0; load < steps.loads; ++load, ++at.right) {
      for (int use = 0; use < steps.uses; ++use, at.left += schedule.parts) {
        Fragment<32> high, low;
        left.ring.wait_full(at.left);
        split_left(high, low, left[at.left].bytes);
        if (use == 0) pieces.ring.wait_full(at.right);
        const std::uint32_t right_high =
            rights + pieces.operand_offset(at.right) + use * schedule.shift * ptx::kOperandRow;
        const std::uint32_t right_low = right_high + kRightRows * ptx::kOperandRow;
        if (schedule.paired()) turns.take();
        // Registers hold half of the main term at a time. It is added up while the corrections are multiplied.
        pin(corrections);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Fragment<kColumns / 2> main;
          issue_tf32<false>(main, high, right_high + half * (kColumns / 2 * ptx::kOperandRow));
          issue_tf32<true>(corrections, half == 0 ? low : high, half == 0 ? right_high : right_low);
          if (half == 1 && schedule.paired()) turns.pass();
          wait_products<1>(main);
          // The left slot must not be released sooner. An mbarrier arrival can overtake split_left's loads from shared
          // memory, and TMA would then overwrite what they have yet to read.
          if (half == 0) left.ring.release(at.left);
#pragma unroll
          for (int i = 0; i < main.kSize; ++i) sums.at[half * main.kSize + i] += main.at[i];
          pin(sums);
        }
        pieces.ring.hold_schedule(at.right);
        wait_products<0>(corrections, high, low);
      }
      pieces.ring.release(at.right);
    }
    if (!schedule.paired()) turns.pass();
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i)
      if (isfinite(corrections.at[i])) sums.at[i] = fmaf(corrections.at[i], 1 / kLowScale, sums.at[i]);
  }

 private:
  // A lane of the assisting warpgroup takes one of 32 columns from `first` on, and its warp picks eight of the terms.
  __device__ __forceinline__ static Floats<8> read_eight(const char* slot, int first) {
    const int lane = lane_id(), eighth = warp_id() % kGroupWarps;
    Floats<8> x;
    slot += first * kPanelRowBytes;
    if constexpr (Problem::kRightTransposed) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        x[i] = *reinterpret_cast<const float*>(slot + (eighth * 8 + i) * kPanelRowBytes + (lane * 4 ^ i * 16));
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const Floats<4> four =
            load_floats<4>(reinterpret_cast<const float*>(slot + swizzled(lane, 2 * eighth + i / 4)));
#pragma unroll
        for (int j = 0; j < 4; ++j) x[i + j] = four[j];
      }
    }
    return x;
  }

  /// Stores the pieces of eight terms, the even terms before the odd, to match the order in which split_left reads.
  __device__ __forceinline__ static void write_pieces(char* slot, int first, const Floats<8>& x) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const Pieces a(x[odd]), b(x[2 + odd]), c(x[4 + odd]), d(x[6 + odd]);
      char* chunk = slot + first * kPanelRowBytes + swizzled(lane_id(), warp_id() % kGroupWarps * 2 + odd);
      *reinterpret_cast<float4*>(chunk) = {a.high, b.high, c.high, d.high};
      *reinterpret_cast<float4*>(chunk + kRightRows * kPanelRowBytes) = {a.low, b.low, c.low, d.low};
    }
  }

  __device__ __forceinline__ static void split_left(Fragment<32>& high, Fragment<32>& low, const char* slot) {
    const int row = sum_row<T>(0), term = fragment_column();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int offset = Problem::kLeftTransposed ? row / 32 * kSquareBytes<T> + step * 8 * kPanelRowBytes +
                                                          swizzled(term + i, row % 32 / 4) + row % 4 * 4
                                                    : (swizzled(row + i, term / 4) ^ step * 32) + term % 4 * 4;
        const float2 pair = *reinterpret_cast<const float2*>(slot + offset);
        const Pieces first(pair.x), second(pair.y);
        // wgmma's four registers are the two rows at one term, then at the other.
        const int place = 4 * step + (Problem::kLeftTransposed ? 2 * i : i), next = Problem::kLeftTransposed ? 1 : 2;
        high.at[place] = first.high;
        low.at[place] = first.low;
        high.at[place + next] = second.high;
        low.at[place + next] = second.low;
      }
    }
    pin(high);
    pin(low);
  }
};

template <class Problem>
using EngineFor = std::conditional_t<sizeof(typename Problem::Element) == 4, F32Engine<Problem>, NarrowEngine<Problem>>;

/// Calls `[&]<class T, int Columns>() { ... }`. Tiles have 128 columns, and in 16 bits any multiple of 64 from
/// Narrowest to 256.
template <int Narrowest = 128, class F>
void dispatch_tile(DType dtype, int columns, const F& function) {
  dispatch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) == 2) {
      if (columns == 256) return function.template operator()<T, 256>();
      if (columns == 192) return function.template operator()<T, 192>();
      if (columns == Narrowest) return function.template operator()<T, Narrowest>();
    }
    function.template operator()<T, 128>();
  });
}

}  // namespace retape::detail::gpu::sm90
