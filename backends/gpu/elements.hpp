#pragma once

// Arrays whose dtype is known only at run time. A single kernel that switches on the dtype serves all the rare dtypes
// and layouts; only the common ones get kernels compiled for 16-byte packs.

#include <bit>
#include <retape/backends/gpu/kernel.hpp>
#include <retape/core/formulas/elementwise.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {

struct Elements {
  void* data = nullptr;
  DType dtype = f32;

  template <class T>
  constexpr T* as() const {
    return static_cast<T*>(data);
  }

  template <class Value>
  __device__ __forceinline__ Value load(std::int64_t i) const {
    switch (dtype) {
      case f32: return real<Value>(as<float>() + i);
      case bf16: return real<Value>(as<BFloat16>() + i);
      case f16: return real<Value>(as<Half>() + i);
      case f64: return std::is_same_v<Value, double> ? static_cast<Value>(as<double>()[i]) : Value{};
      case i64: return std::is_integral_v<Value> ? static_cast<Value>(as<std::int64_t>()[i]) : Value{};
      case i32: return std::is_integral_v<Value> ? static_cast<Value>(as<std::int32_t>()[i]) : Value{};
      case u8:
      case boolean: return static_cast<Value>(as<std::uint8_t>()[i]);
    }
    return {};
  }

  /// load() in two steps. Nothing in the first waits for the memory, so several loads can be in flight.
  __device__ __forceinline__ std::uint64_t load_bits(std::int64_t i) const {
    if (dtype == f32 || dtype == i32) return as<std::uint32_t>()[i];
    if (dtype == bf16 || dtype == f16) return as<std::uint16_t>()[i];
    return dtype == f64 || dtype == i64 ? as<std::uint64_t>()[i] : as<std::uint8_t>()[i];
  }
  template <class Value>
  __device__ __forceinline__ Value value_of(std::uint64_t bits) const {
    const auto word = static_cast<std::uint32_t>(bits);
    if constexpr (std::is_integral_v<Value>) {
      return dtype == i32 ? static_cast<std::int32_t>(word) : static_cast<Value>(bits);
    } else {
      if (dtype == f32 || dtype == bf16) return __uint_as_float(dtype == f32 ? word : word << 16);
      if (dtype == f16) return to_float(std::bit_cast<Half>(static_cast<std::uint16_t>(word)));
      if constexpr (std::is_same_v<Value, double>)
        if (dtype == f64) return std::bit_cast<double>(bits);
      return static_cast<Value>(word);
    }
  }

  /// For a floating dtype, which is f64 only if the value is a double.
  template <class Value>
  __device__ __forceinline__ void store_real(std::int64_t i, Value value) const {
    if (dtype == f32) as<float>()[i] = static_cast<float>(value);
    else if (dtype == bf16) as<BFloat16>()[i] = from_float<BFloat16>(static_cast<float>(value));
    else if (dtype == f16) as<Half>()[i] = from_float<Half>(static_cast<float>(value));
    else if (dtype == f64) as<double>()[i] = static_cast<double>(value);
  }

  template <class Value>
  __device__ __forceinline__ void store(std::int64_t i, Value value) const {
    switch (dtype) {
      case f32:
      case bf16:
      case f16:
      case f64: store_real(i, value); break;
      case i64: as<std::int64_t>()[i] = convert<std::int64_t>(value); break;
      case i32: as<std::int32_t>()[i] = static_cast<std::int32_t>(convert<std::int64_t>(value)); break;
      case u8: as<std::uint8_t>()[i] = static_cast<std::uint8_t>(convert<std::int64_t>(value)); break;
      case boolean: as<std::uint8_t>()[i] = value != 0; break;
    }
  }

 private:
  /// Floating dtypes are only ever loaded as a floating Value, so an integer Value needs no conversion code.
  template <class Value, class T>
  __device__ __forceinline__ static Value real(const T* element) {
    if constexpr (std::is_floating_point_v<Value>) return to_float(*element);
    else return {};
  }
};

constexpr Elements elements(const View& view) { return {view.data, view.dtype}; }

/// For a grid-stride kernel that opens with await_previous_kernel().
constexpr LaunchConfig one_thread_each(std::int64_t items) {
  return {.grid = capped_blocks(items, LaunchConfig{}.block), .early = true};
}

/// f32, f16 or bf16.
constexpr bool is_packable(DType dtype) { return is_floating(dtype) && dtype != f64; }
constexpr int pack_size(DType dtype) { return static_cast<int>(16 / size_of(dtype)); }

/// As dispatch_float, with the type in which the dtype is computed: float, double or std::int64_t.
template <class F>
void dispatch_value(DType dtype, const F& function) {
  switch (dtype) {
    case f32:
    case f16:
    case bf16: function(float{}); break;
    case f64: function(double{}); break;
    case i64:
    case i32:
    case u8:
    case boolean: function(std::int64_t{}); break;
  }
}

/// A number as an element of this dtype stores it.
inline std::uint64_t bits_of(DType dtype, Scalar number) {
  const auto real = number.as<double>();
  if (dtype == f64) return std::bit_cast<std::uint64_t>(real);
  if (dtype == f32) return std::bit_cast<std::uint32_t>(number.as<float>());
  if (is_floating(dtype)) return dtype == f16 ? Half(number.as<float>()).bits : BFloat16(number.as<float>()).bits;
  if (dtype == boolean) return real != 0 ? 1 : 0;
  const auto integer =
      static_cast<std::uint64_t>(number.is_integer() ? number.as<std::int64_t>() : convert<std::int64_t>(real));
  return dtype == i64 ? integer : integer & ((std::uint64_t{1} << 8 * size_of(dtype)) - 1);
}

/// As dispatch_float, with the unsigned integer of the dtype's size.
template <class F>
void dispatch_bits(DType dtype, const F& function) {
  if (size_of(dtype) == 8) function(std::uint64_t{});
  else if (size_of(dtype) == 4) function(std::uint32_t{});
  else if (size_of(dtype) == 2) function(std::uint16_t{});
  else function(std::uint8_t{});
}

// Access policies: a kernel templated on ByPack moves a pack at a time, by default of 16 bytes, and on ByElement one
// element of any dtype. Offsets count elements.
template <class T, int Width = kPackSize<T>>
struct ByPack {
  using Value = float;
  static constexpr int kWidth = Width;
  using Loaded = Pack<T, kWidth>;

  __device__ __forceinline__ static Loaded load(Elements from, std::int64_t i) {
    return load_pack<kWidth>(from.as<T>() + i);
  }
  __device__ __forceinline__ static void store(Elements to, std::int64_t i, const Floats<kWidth>& values) {
    store_floats(to.as<T>() + i, values);
  }
};

template <class V>
struct ByElement {
  using Value = V;
  static constexpr int kWidth = 1;
  using Loaded = std::array<V, 1>;

  __device__ __forceinline__ static Loaded load(Elements from, std::int64_t i) { return {from.load<V>(i)}; }
  __device__ __forceinline__ static void store(Elements to, std::int64_t i, const Loaded& values) {
    to.store(i, values[0]);
  }
};

/// Calls the function with a ByPack if `aligned` and the dtype is packable, else with a ByElement.
template <class F>
void dispatch_access(DType dtype, bool aligned, const F& function) {
  if (aligned && is_packable(dtype)) dispatch_float(dtype, [&](auto zero) { function(ByPack<decltype(zero)>{}); });
  else dispatch_value(dtype, [&](auto zero) { function(ByElement<decltype(zero)>{}); });
}

}  // namespace retape::detail::gpu
