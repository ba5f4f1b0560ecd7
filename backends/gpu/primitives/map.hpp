#pragma once

// Elementwise kernels: out = op(inputs), over any strides. An Op is a struct with
//   Value operator()(const std::array<Value, kInputs>&) const
// and, if its first input is bool, a member type Condition.

#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>

namespace retape::detail::gpu {

inline constexpr int kMapThreads = 256;
/// The packs, or elements, that a thread has in flight.
inline constexpr int kMapUnroll = 2;

template <class Op>
inline constexpr bool kIsConditional = requires { typename Op::Condition; };

/// An array, or a scalar `number` if the array is absent.
template <class Value>
struct MapInput {
  Elements array;
  Value number;
  bool repeats;  // broadcast along the innermost axis
};

template <class Value, std::size_t kInputs>
struct MapArgs {
  Elements out;
  std::array<MapInput<Value>, kInputs> inputs;
  Indexer<kInputs + 1> indexer;
};

/// The elements that a thread of map_elements has in flight. The formulas in f64 are too long to unroll.
template <class Value>
inline constexpr int kElementsEach = std::is_same_v<Value, double> ? 1 : 4;

template <class Value, std::size_t kInputs, class Op>
__global__ void __launch_bounds__(kMapThreads)
    map_elements(const RETAPE_GRID_CONSTANT MapArgs<Value, kInputs> args, Op op) {
  constexpr int kEach = kElementsEach<Value>;
  await_previous_kernel();
  for (std::int64_t first = grid_thread(); first < args.indexer.count(); first += kEach * grid_threads()) {
    std::int64_t out_offsets[kEach];
    std::uint64_t bits[kEach][kInputs];
#pragma unroll
    for (int u = 0; u < kEach; ++u) {
      if (first + u * grid_threads() >= args.indexer.count()) break;
      const auto offsets = args.indexer.offsets(first + u * grid_threads());
      out_offsets[u] = offsets[0];
#pragma unroll
      for (std::size_t k = 0; k < kInputs; ++k)
        if (args.inputs[k].array.data != nullptr) bits[u][k] = args.inputs[k].array.load_bits(offsets[k + 1]);
    }
#pragma unroll
    for (int u = 0; u < kEach; ++u) {
      if (first + u * grid_threads() >= args.indexer.count()) break;
      std::array<Value, kInputs> values;
#pragma unroll
      for (std::size_t k = 0; k < kInputs; ++k) {
        const MapInput<Value>& input = args.inputs[k];
        values[k] = input.array.data != nullptr ? input.array.template value_of<Value>(bits[u][k]) : input.number;
      }
      args.out.store(out_offsets[u], op(values));
    }
  }
}

/// A pack of bools.
template <int kWidth>
using Flags = std::conditional_t<kWidth == 8, std::uint64_t, std::uint32_t>;

template <std::size_t kWidth>
__device__ __forceinline__ void store_floats(bool* destination, const std::array<float, kWidth>& values) {
  Flags<kWidth> flags = 0;
#pragma unroll
  for (std::size_t e = 0; e < kWidth; ++e) flags |= Flags<kWidth>{values[e] != 0} << (8 * e);
  *reinterpret_cast<Flags<kWidth>*>(destination) = flags;
}

/// One thread's share of the inputs, as stored. Loading converts nothing, so all loads are in flight at once.
template <class In, int kWidth, std::size_t kInputs, bool kConditional>
struct MapPacks {
  std::array<Pack<In, kWidth>, kInputs> packs;
  std::array<In, kInputs> singles;
  Flags<kWidth> flags;
  std::int64_t out_offset;

  __device__ __forceinline__ void load(const MapArgs<float, kInputs>& args, std::int64_t index) {
    const auto offsets = args.indexer.offsets(index);
    out_offset = offsets[0];
    if constexpr (kConditional) {
      const std::uint8_t* first = args.inputs[0].array.template as<std::uint8_t>() + offsets[1];
      flags = args.inputs[0].repeats ? Flags<kWidth>{0} - *first : *reinterpret_cast<const Flags<kWidth>*>(first);
    }
#pragma unroll
    for (std::size_t k = kConditional ? 1 : 0; k < kInputs; ++k) {
      const In* data = args.inputs[k].array.template as<In>();
      if (!args.inputs[k].repeats) packs[k] = load_pack<kWidth>(data + offsets[k + 1]);
      else if (data != nullptr) singles[k] = data[offsets[k + 1]];
    }
  }

  __device__ __forceinline__ Floats<kWidth> floats(const MapInput<float>& input, std::size_t k) const {
    Floats<kWidth> values;
    if (kConditional && k == 0) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[e] = ((flags >> (8 * e)) & 1) != 0 ? 1.0F : 0.0F;
    } else if (input.repeats) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[e] = input.array.data != nullptr ? to_float(singles[k]) : input.number;
    } else {
      values = packs[k].floats();
    }
    return values;
  }
};

template <class Out, class In>
inline constexpr int kMapWidth = std::min(kPackSize<Out>, kPackSize<In>);

/// Element i of vectors.
template <class Out, class In, std::size_t kInputs, class Op>
__device__ __forceinline__ void map_one(const MapArgs<float, kInputs>& args, const Op& op, std::int64_t i) {
  Floats<kInputs> values;
#pragma unroll
  for (std::size_t k = 0; k < kInputs; ++k) {
    const MapInput<float>& input = args.inputs[k];
    const std::int64_t offset = input.repeats ? 0 : i;
    if (kIsConditional<Op> && k == 0) values[k] = input.array.template as<std::uint8_t>()[offset];
    else values[k] = input.array.data != nullptr ? to_float(input.array.template as<In>()[offset]) : input.number;
  }
  if constexpr (std::is_same_v<Out, bool>) args.out.template as<bool>()[i] = op(values) != 0;
  else args.out.template as<Out>()[i] = from_float<Out>(op(values));
}

/// The indexer counts packs. Vectors may have a `tail` of elements after their last pack, which an extra block takes.
template <class Out, class In, std::size_t kInputs, class Op>
__global__ void __launch_bounds__(kMapThreads)
    map_packs(const RETAPE_GRID_CONSTANT MapArgs<float, kInputs> args, Op op, unsigned tail) {
  constexpr int kWidth = kMapWidth<Out, In>;
  await_previous_kernel();
  if (tail > 0 && blockIdx.x == gridDim.x - 1) {
    if (threadIdx.x < tail) map_one<Out, In>(args, op, args.indexer.count() * kWidth + threadIdx.x);
    return;
  }
  const std::int64_t first = std::int64_t{blockIdx.x} * (kMapThreads * kMapUnroll) + threadIdx.x;
  MapPacks<In, kWidth, kInputs, kIsConditional<Op>> loaded[kMapUnroll];
#pragma unroll
  for (int u = 0; u < kMapUnroll; ++u) {
    if (first + u * kMapThreads < args.indexer.count()) loaded[u].load(args, first + u * kMapThreads);
  }
#pragma unroll
  for (int u = 0; u < kMapUnroll; ++u) {
    if (first + u * kMapThreads >= args.indexer.count()) return;
    std::array<Floats<kWidth>, kInputs> inputs;
#pragma unroll
    for (std::size_t k = 0; k < kInputs; ++k) inputs[k] = loaded[u].floats(args.inputs[k], k);
    Floats<kWidth> results;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      Floats<kInputs> values;
#pragma unroll
      for (std::size_t k = 0; k < kInputs; ++k) values[k] = inputs[k][e];
      results[e] = op(values);
    }
    store_floats(args.out.template as<Out>() + loaded[u].out_offset, results);
  }
}

/// The part of an elementwise op that has not been launched yet. Array 0 is the output.
template <std::size_t kInputs>
struct Map {
  std::array<Elements, kInputs + 1> arrays;
  std::array<Scalar, kInputs> numbers;
  Layout<kInputs + 1> layout;

  template <class Value>
  MapArgs<Value, kInputs> args(const Layout<kInputs + 1>& over) const {
    MapArgs<Value, kInputs> result{arrays[0], {}, Indexer(over)};
    for (std::size_t k = 0; k < kInputs; ++k)
      result.inputs[k] = {arrays[k + 1], numbers[k].template as<Value>(), over.strides[0][k + 1] == 0};
    return result;
  }

  /// Whether every array has aligned packs along the innermost axis, or repeats along it. Only vectors may end within a
  /// pack.
  bool has_packs(int width) const {
    if (layout.sizes[0] % width != 0 && (layout.rank > 1 || layout.sizes[0] < width)) return false;
    for (std::size_t k = 0; k <= kInputs; ++k) {
      if (k > 0 && layout.strides[0][k] == 0) continue;
      if (layout.strides[0][k] != 1 || !is_aligned(arrays[k].data, width * size_of(arrays[k].dtype))) return false;
      for (int axis = 1; axis < layout.rank; ++axis) {
        if (layout.strides[axis][k] % width != 0) return false;
      }
    }
    return true;
  }

  /// Launches the vectorised kernel if the layout allows it, which leaves the Map empty.
  template <class Out, class In = Out, class Op>
  void run_packs(const Op& op) {
    Layout<kInputs + 1> packs;
    if (!take_packs(kMapWidth<Out, In>, packs)) return;
    const MapArgs<float, kInputs> packed = args<float>(packs);
    const auto tail = static_cast<unsigned>(layout.sizes[0] % kMapWidth<Out, In>);
    const std::int64_t blocks = ceil_div(packed.indexer.count(), kMapThreads * kMapUnroll) + (tail > 0 ? 1 : 0);
    launch(map_packs<Out, In, kInputs, Op>, {.grid = blocks, .block = kMapThreads, .early = true}, packed, op, tail);
    layout.sizes[0] = 0;
  }

  /// Launches the scalar kernel on the elements that remain.
  template <class Value, class Op>
  void run_elements(const Op& op) const {
    if (layout.sizes[0] == 0) return;
    const MapArgs<Value, kInputs> rest = args<Value>(layout);
    const int each = rest.indexer.count() < 1 << 18 ? 1 : kElementsEach<Value>;  // few are better spread over threads
    launch(map_elements<Value, kInputs, Op>,
           {.grid = capped_blocks(rest.indexer.count(), each * kMapThreads), .block = kMapThreads, .early = true}, rest,
           op);
  }

  /// Removes the first elements of the innermost axis: all of them, unless it is the only axis.
  void skip(std::int64_t count) {
    layout.sizes[0] -= count;
    for (std::size_t k = 0; k <= kInputs; ++k)
      arrays[k].data = arrays[k].template as<std::byte>() + count * layout.strides[0][k] * size_of(arrays[k].dtype);
  }

 private:
  bool take_packs(int width, Layout<kInputs + 1>& packs) const {
    if (!has_packs(width)) return false;
    packs = layout;
    packs.sizes[0] /= width;
    for (std::int64_t& stride : packs.strides[0]) stride *= width;
    std::int64_t count = 1;
    for (int axis = 0; axis < packs.rank; ++axis) count *= packs.sizes[axis];
    return count <= (std::int64_t{UINT32_MAX} / kMapThreads - 1) * kMapThreads * kMapUnroll;
  }
};

template <class... Operands>
Map<sizeof...(Operands)> make_map(const View& out, const Operands&... inputs) {
  return {{elements(out), elements(inputs.view)...}, {inputs.number...}, coalesce(out, inputs.view...)};
}

}  // namespace retape::detail::gpu
