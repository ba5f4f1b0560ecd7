#pragma once

// The types and helpers that the source from source.cpp uses.

#include <retape/backends/gpu/bad_index_flag.hpp>
#include <retape/backends/gpu/fast_math.hpp>
#include <retape/core/formulas/philox.hpp>

namespace retape::detail::gpu {

template <class T>
inline constexpr bool kIsNarrow = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

/// The type in which elements of type T are computed.
template <class T>
using ValueOf =
    std::conditional_t<kIsNarrow<T>, float,
                       std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, std::int64_t, T>>;

template <class T>
__device__ __forceinline__ ValueOf<T> widened(T element) {
  if constexpr (kIsNarrow<T>) return to_float(element);
  else return element;
}

template <class T, class Value>
__device__ __forceinline__ T narrowed(Value value) {
  if constexpr (kIsNarrow<T>) return from_float<T>(static_cast<float>(value));
  else return convert<T>(value);
}

/// The value that an eager kernel would have stored as T, and the next one loaded.
template <class T, class Value>
__device__ __forceinline__ ValueOf<T> rounded(Value value) {
  // A bf16 in the high half of a word is already its float.
  if constexpr (std::is_same_v<T, BFloat16>) return __uint_as_float(narrow_pair<T>(0.0F, static_cast<float>(value)));
  else return widened(narrowed<T>(value));
}

/// N elements, moved one by one.
template <class T, int N>
struct Strided {
  T elements[N];

  __device__ __forceinline__ ValueOf<T> operator[](int e) const { return widened(elements[N == 1 ? 0 : e]); }
  template <class Index>
  __device__ __forceinline__ void load(const T* from, Index stride) {
#pragma unroll
    for (int e = 0; e < N; ++e) elements[e] = from[e * stride];
  }
  template <class Index>
  __device__ __forceinline__ static void store(T* to, Index stride, const std::array<ValueOf<T>, N>& values) {
#pragma unroll
    for (int e = 0; e < N; ++e) to[e * stride] = narrowed<T>(values[e]);
  }
};

/// N neighbours, moved at once.
template <class T, int N>
struct Packed {
  struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Plain : Strided<T, N> {};
  using Words = std::conditional_t<kIsNarrow<T>, Pack<T, N>, Plain>;
  Words words;

  __device__ __forceinline__ ValueOf<T> operator[](int e) const { return words[e]; }
  __device__ __forceinline__ void load(const T* from, int /*stride*/) { words = *reinterpret_cast<const Words*>(from); }
  __device__ __forceinline__ static void store(T* to, int /*stride*/, const std::array<ValueOf<T>, N>& values) {
    Words ready;
    if constexpr (kIsNarrow<T>) ready = Words::from(values);
    else Plain::store(ready.elements, 1, values);
    *reinterpret_cast<Words*>(to) = ready;
  }
};

/// A block's rows of one result, in shared memory.
template <class T, int N>
struct alignas(16) StagedRows {
  T elements[N];

  /// `to` is aligned.
  __device__ __forceinline__ void flush(T* to, int count) const {
    constexpr int kSize = 16 / sizeof(T);
    struct alignas(16) Words {
      std::uint32_t at[4];
    };
    const int thread = static_cast<int>(threadIdx.x), packs = count / kSize;
    for (int pack = thread; pack < packs; pack += static_cast<int>(blockDim.x))
      reinterpret_cast<Words*>(to)[pack] = reinterpret_cast<const Words*>(elements)[pack];
    if (thread < count % kSize) to[packs * kSize + thread] = elements[packs * kSize + thread];
  }
};

struct GatheredAxis {
  std::int64_t size, stride;
  BadIndexFlag flag;

  /// A bad index is reported, and reads the first entry.
  __device__ __forceinline__ std::int64_t offset(std::int64_t index) const {
    if (index >= 0 && index < size) return index * stride;
    flag.report(index, size);
    return 0;
  }
};

struct Dropout {
  using Words = std::array<std::uint32_t, 4>;

  RandomKey key;
  DropoutRule rule;

  __device__ __forceinline__ Words words(std::int64_t position) const {
    return key.block(static_cast<std::uint64_t>(position) / DropoutRule::kPerBlock);
  }
  /// For element e of a pack of N at this position.
  template <int N, class Value>
  __device__ __forceinline__ Value apply(Value x, const Words& block, std::int64_t position, int e) const {
    const int element = (static_cast<int>(position) & (DropoutRule::kPerBlock - N)) + e;
    // Conditionals keep Philox's four words in registers, where a run-time index would send them to local memory.
    const std::uint32_t word = element < 4 ? (element < 2 ? block[0] : block[1]) : (element < 6 ? block[2] : block[3]);
    return rule.keeps({word}, element % 2) ? x * static_cast<Value>(rule.scale) : Value{0};
  }
};

template <BinaryOp kOp>
struct Combine {
  template <class Value>
  __device__ __forceinline__ static Value identity() {
    if constexpr (kOp == BinaryOp::add) return 0;
    else if constexpr (std::is_integral_v<Value>) return kOp == BinaryOp::max ? INT64_MIN : INT64_MAX;
    else return __uint_as_float(kOp == BinaryOp::max ? 0xFF800000U : 0x7F800000U);
  }
  template <class Value>
  __device__ __forceinline__ Value operator()(Value a, Value b) const {
    return binary<kOp>(a, b);
  }
};

/// A team of several warps reduces a row with offer(), a barrier, and team_total(). All the reductions of a phase share
/// that barrier.
template <class Op, class Value>
__device__ __forceinline__ void offer(Value* warp_totals, Value own) {
  own = warp_reduce(own, Op{});
  if (lane_id() == 0) warp_totals[warp_id()] = own;
}
template <class Op, int kTeam, class Value>
__device__ __forceinline__ Value team_total(const Value* warp_totals) {
  constexpr int kWarps = kTeam / kWarpSize;
  const Value* own = warp_totals + threadIdx.x / kTeam * kWarps;
  if constexpr (kWarps > 8) {
    return warp_reduce(lane_id() < kWarps ? own[lane_id()] : Op::template identity<Value>(), Op{});
  } else {
    Value total = own[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) total = Op{}(total, own[warp]);
    return total;
  }
}

/// Adds up what the block's teams have summed for one pack of columns each, and writes the first `columns` of those.
template <int kTeam, int kTeams, class Value, int kPack, class Index>
__device__ __forceinline__ void store_column_sums(Value* partial_sums, Index columns, const Value (&own)[kPack]) {
  using Sums = Packed<Value, kPack>;
  __shared__ Sums all[kTeams * kTeam];
  __syncthreads();
#pragma unroll
  for (int e = 0; e < kPack; ++e) all[threadIdx.x].words.elements[e] = own[e];
  __syncthreads();
  for (int column = static_cast<int>(threadIdx.x); column < kTeam * kPack && column < columns;
       column += kTeams * kTeam) {
    Value total = 0;
    for (int team = 0; team < kTeams; ++team) total += all[team * kTeam + column / kPack][column % kPack];
    partial_sums[column] = total;
  }
}

}  // namespace retape::detail::gpu
