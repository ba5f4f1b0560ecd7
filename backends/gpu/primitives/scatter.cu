#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/indexer.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>

namespace retape::detail::gpu {
namespace {

template <class Bits>
struct Assign {
  using Element = Bits;
  __device__ __forceinline__ static void write(Bits* place, Bits value) { *place = value; }
};

/// An atomic maximum or minimum, by compare and swap. Values that lose, as most do, need no atomic operation.
template <class T, BinaryOp kOp>
struct KeepExtreme {
  using Element = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  __device__ __forceinline__ static void write(Element* place, Element bits) {
    for (Element seen = *place;;) {
      const auto old = std::bit_cast<T>(seen), value = std::bit_cast<T>(bits);
      // Of two zeros, +0 counts as the larger, so that the order of arrival does not matter.
      const Element kept = old == value ? (kOp == BinaryOp::max ? seen & bits : seen | bits)
                                        : std::bit_cast<Element>(binary<kOp>(old, value));
      if (kept == seen) return;
      const Element found = atomicCAS(place, seen, kept);
      if (found == seen) return;
      seen = found;
    }
  }
};

struct Pair {
  void* out;
  const void* source;
  std::uint64_t number;  // the bits of every value, if the source is null
  Indexer<4> indexer;    // offsets in source, out and index, and the position along the axis
  IndexedAxis axis;
};

/// The count and stride of the indices along the scatter axis. A thread skips its write if a later index has the same
/// target, so that the last value wins. A count of 0 turns that search off, and then any value may win.
struct Rivals {
  int count;
  std::int64_t stride;
};

/// blockIdx.y picks the pair.
template <class Writer>
__global__ void scatter_bits(const RETAPE_GRID_CONSTANT Pair first, const RETAPE_GRID_CONSTANT Pair second,
                             const std::int64_t* index, Rivals rivals) {
  using Bits = typename Writer::Element;
  const auto& [out, source, number, indexer, axis] = blockIdx.y == 0 ? first : second;
  await_previous_kernel();
  for (std::int64_t i = grid_thread(); i < indexer.count(); i += grid_threads()) {
    const auto offsets = indexer.offsets(i);
    const std::int64_t chosen = index[offsets[2]];
    const Bits bits = source != nullptr ? static_cast<const Bits*>(source)[offsets[0]] : static_cast<Bits>(number);
    bool wins = true;
    for (int later = 1; later < rivals.count - offsets[3]; ++later)
      wins &= index[offsets[2] + later * rivals.stride] != chosen;
    if (axis.admits(chosen) && wins) Writer::write(static_cast<Bits*>(out) + offsets[1] + chosen * axis.stride, bits);
  }
}

using Kernel = decltype(&scatter_bits<Assign<std::uint8_t>>);

template <BinaryOp kOp>
Kernel extreme_kernel(DType dtype) {
  if (dtype == f32) return scatter_bits<KeepExtreme<float, kOp>>;
  if (dtype == f64) return scatter_bits<KeepExtreme<double, kOp>>;
  return dtype == i32 ? scatter_bits<KeepExtreme<std::int32_t, kOp>> : scatter_bits<KeepExtreme<std::int64_t, kOp>>;
}

void run(Kernel kernel, std::initializer_list<Scattered> pairs, const View& index, int axis, Rivals rivals = {}) {
  View positions = index;
  for (int other = 0; other < index.shape.rank(); ++other)
    positions.strides[other] = other == axis && rivals.count > 1 ? 1 : 0;
  const auto describe = [&](const Scattered& pair) {
    View first_of_line = pair.out;
    first_of_line.strides[axis] = 0;
    return Pair{pair.out.data,
                pair.source.data,
                pair.source ? 0 : bits_of(pair.out.dtype, pair.number),
                Indexer(coalesce(pair.source ? pair.source : index, first_of_line, index, positions)),
                {pair.out.shape[axis], pair.out.strides[axis], bad_index_flag("index")}};
  };
  LaunchConfig config = one_thread_each(index.shape.numel());
  config.grid.y = static_cast<unsigned>(pairs.size());
  launch(kernel, config, describe(*pairs.begin()), describe(*std::rbegin(pairs)), index.as<std::int64_t>(), rivals);
}

}  // namespace

void GpuPrimitives::scatter(std::initializer_list<Scattered> pairs, const View& index, int axis) {
  const Rivals rivals{index.shape[axis] <= kOrderedScatter ? static_cast<int>(index.shape[axis]) : 0,
                      index.strides[axis]};
  dispatch_bits(pairs.begin()->out.dtype,
                [&]<class Bits>(Bits) { run(scatter_bits<Assign<Bits>>, pairs, index, axis, rivals); });
}

void GpuPrimitives::scatter_with(BinaryOp op, const View& out, const View& source, const View& index, int axis) {
  run(op == BinaryOp::max ? extreme_kernel<BinaryOp::max>(out.dtype) : extreme_kernel<BinaryOp::min>(out.dtype),
      {{out, source}}, index, axis);
}

}  // namespace retape::detail::gpu
