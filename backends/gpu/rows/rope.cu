// A thread computes the angles of a few pairs at one position, and rotates those pairs in kHeadsEach heads.

#include <cmath>
#include <numbers>
#include <retape/backends/gpu/kernel.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 128;
constexpr int kHeadsEach = 4;
constexpr std::int64_t kFewPairs = 1 << 14;
constexpr double kTurn = 2 * std::numbers::pi;

template <class T>
struct Heads {
  T* data;
  std::int64_t batch_stride, head_stride, token_stride;

  explicit Heads(const View& x)
      : data(x.as<T>()), batch_stride(x.strides[0]), head_stride(x.strides[1]), token_stride(x.strides[2]) {}
  __device__ __forceinline__ T* at(std::int64_t batch, std::int64_t head, std::int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

template <class T>
struct Side {
  Heads<T> in, out;
  std::int64_t heads, groups;

  Side(const View& x, const View& y) : in(x), out(y), heads(x.shape[1]), groups(ceil_div(heads, kHeadsEach)) {}
};

struct Angles {
  const std::int64_t* offsets;
  std::int64_t offsets_stride;
  double offset, direction;
  const void* frequencies;
  bool wide_frequencies;
  double log2_ratio, ratio;  // from one pair's frequency to the next

  /// Angles are reduced modulo 2 pi in f64: at position 100,000 an f32 angle is already off by 0.004.
  template <int N>
  __device__ __forceinline__ void compute(std::int64_t batch, std::int64_t token, std::int64_t pair, Floats<N>& cosines,
                                          Floats<N>& sines) const {
    const double start = offsets != nullptr ? offset + static_cast<double>(offsets[batch * offsets_stride]) : offset;
    const double position = (start + static_cast<double>(token)) * direction / kTurn;
    double frequency = exp2(log2_ratio * static_cast<double>(pair));
#pragma unroll
    for (int i = 0; i < N; ++i, frequency *= ratio) {
      if (frequencies != nullptr) {
        frequency = wide_frequencies ? static_cast<const double*>(frequencies)[pair + i]
                                     : static_cast<const float*>(frequencies)[pair + i];
      }
      const double turns = position * frequency;
      sincosf(static_cast<float>((turns - rint(turns)) * kTurn), &sines[i], &cosines[i]);
    }
  }
};

template <class T>
struct Rope {
  Side<T> q, k;
  Angles angles;
  std::int64_t items, length, pairs;
  bool interleaved;
};

/// A thread's N pairs lie in two packs. Half-split, pair i is element i of both packs; interleaved, the pairs are
/// adjacent elements of two adjacent packs.
template <class T, int N>
__global__ void RETAPE_LAUNCH_BOUNDS(kBlock, 4) rope_kernel(const RETAPE_GRID_CONSTANT Rope<T> rope) {
  const std::int64_t runs = rope.pairs / N, groups = rope.q.groups + rope.k.groups;
  for (std::int64_t item = grid_thread(); item < rope.items; item += grid_threads()) {
    const std::int64_t pair = item % runs * N, group = item / runs % groups;
    const std::int64_t place = item / runs / groups, token = place % rope.length, batch = place / rope.length;
    const Side<T>& side = group < rope.q.groups ? rope.q : rope.k;
    const std::int64_t head = (group < rope.q.groups ? group : group - rope.q.groups) * kHeadsEach;
    const std::int64_t first = rope.interleaved ? 2 * pair : pair, gap = rope.interleaved ? N : rope.pairs;
    await_previous_kernel();

    Pack<T, N> packs[kHeadsEach][2];
#pragma unroll
    for (int h = 0; h < kHeadsEach; ++h) {
      if (head + h >= side.heads) break;
      const T* x = side.in.at(batch, head + h, token) + first;
      packs[h][0] = load_pack<N>(x);
      packs[h][1] = load_pack<N>(x + gap);
    }
    Floats<N> cosines, sines;
    rope.angles.template compute<N>(batch, token, pair, cosines, sines);
#pragma unroll
    for (int h = 0; h < kHeadsEach; ++h) {
      if (head + h >= side.heads) break;
      Floats<N> turned[2];
      const auto turn = [&](int i, int a, int b) {
        const float x = packs[h][a / N][a % N], y = packs[h][b / N][b % N];
        turned[a / N][a % N] = x * cosines[i] - y * sines[i];
        turned[b / N][b % N] = y * cosines[i] + x * sines[i];
      };
      if (rope.interleaved) {
#pragma unroll
        for (int i = 0; i < N; ++i) turn(i, 2 * i, 2 * i + 1);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) turn(i, i, N + i);
      }
      T* y = side.out.at(batch, head + h, token) + first;
      store_floats(y, turned[0]);
      store_floats(y + gap, turned[1]);
    }
  }
}

bool holds_packs(const View& x, int size) {
  return is_aligned(x.data) && x.strides[0] % size == 0 && x.strides[1] % size == 0 && x.strides[2] % size == 0;
}

}  // namespace

void GpuRowKernels::rope(const RopeArgs& args) {
  context().kernel = "rope";
  const View& any = args.q ? args.q : args.k;
  const std::int64_t pairs = any.shape[3] / 2;
  const double log2_ratio = -std::log2(args.base) / static_cast<double>(pairs);
  const Angles angles{args.offsets.as<std::int64_t>(),
                      args.offsets.strides[0],
                      static_cast<double>(args.offset),
                      args.inverse ? -1.0 : 1.0,
                      args.frequencies.data,
                      args.frequencies.dtype == f64,
                      log2_ratio,
                      std::exp2(log2_ratio)};
  dispatch_float(any.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSize = kPackSize<T>;
    // A decoding step has so few pairs that the latency of computing a pack's angles one after another would count.
    const bool is_tiny = any.shape[0] * any.shape[2] * (args.q.shape[1] + args.k.shape[1]) * pairs <= kFewPairs;
    const bool packed = !is_tiny && pairs % kSize == 0 && holds_packs(args.q, kSize) && holds_packs(args.k, kSize) &&
                        holds_packs(args.q_out, kSize) && holds_packs(args.k_out, kSize);
    Rope<T> rope{{args.q, args.q_out}, {args.k, args.k_out}, angles, 0, any.shape[2], pairs, args.interleaved};
    rope.items = any.shape[0] * rope.length * (rope.q.groups + rope.k.groups) * (packed ? pairs / kSize : pairs);
    launch(packed ? rope_kernel<T, kSize> : rope_kernel<T, 1>,
           {.grid = capped_blocks(rope.items, kBlock), .block = kBlock, .early = true}, rope);
  });
}

}  // namespace retape::detail::gpu
