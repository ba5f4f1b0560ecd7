// Adaptive average pooling, linear interpolation and their gradients. All are separable weighted sums: a row of the
// result first combines whole rows of the other image, and then the columns of that combination.

#include <algorithm>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/images/kernels.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <utility>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "retape/backends/cpu/images/resizing.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace retape::detail::cpu::HWY_NAMESPACE {
namespace {

/// Resizing::readers() for every input, in one pass, since the outputs' windows only move forwards.
std::vector<Covered> readers_of(const std::vector<Covered>& windows, int inputs) {
  std::vector<Covered> readers(inputs);
  Covered outputs{0, 0};
  for (int input = 0; input < inputs; ++input) {
    while (outputs.end < std::ssize(windows) && windows[outputs.end].begin <= input) ++outputs.end;
    while (outputs.begin < outputs.end && windows[outputs.begin].end <= input) ++outputs.begin;
    readers[input] = outputs;
  }
  return readers;
}

/// For each result along one axis, the sources that it sums and their weights.
template <class A>
struct Terms {
  std::vector<Covered> covered;
  std::vector<std::size_t> starts;  // of each result's weights
  std::vector<A> weights;

  Terms(const Resizing& axis, bool backward) : covered(all_covered(axis)) {
    const std::vector<Covered> forward =
        backward ? std::exchange(covered, readers_of(covered, axis.inputs)) : std::vector<Covered>{};
    starts.resize(covered.size());
    weights.reserve(axis.inputs + 2 * static_cast<std::size_t>(axis.outputs));
    for (int result = 0; result < std::ssize(covered); ++result) {
      starts[result] = weights.size();
      for (int source = covered[result].begin; source < covered[result].end; ++source)
        weights.push_back(backward ? axis.weight<A>(source, result, forward[source])
                                   : axis.weight<A>(result, source, covered[result]));
    }
  }

  /// out[i] = the result's weighted sum of in[source * size + i], for each i below `size`.
  template <class T>
  HWY_INLINE void combine(A* out, int result, const T* in, std::int64_t size) const {
    const A* weight = weights.data() + starts[result];
    const int count = covered[result].end - covered[result].begin;
    in += covered[result].begin * size;
    if (count == 0) std::fill_n(out, size, A{0});
    // Two sources in each pass over the result, and an odd one first.
    int k = count % 2;
    if (k == 1) {
      const A only = weight[0];
#pragma omp simd
      for (std::int64_t i = 0; i < size; ++i) out[i] = only * static_cast<A>(in[i]);
    }
    for (; k < count; k += 2) {
      const T *a = in + k * size, *b = a + size;
      const A a_weight = weight[k], b_weight = weight[k + 1];
      if (k == 0) {
#pragma omp simd
        for (std::int64_t i = 0; i < size; ++i)
          out[i] = a_weight * static_cast<A>(a[i]) + b_weight * static_cast<A>(b[i]);
      } else {
#pragma omp simd
        for (std::int64_t i = 0; i < size; ++i)
          out[i] += a_weight * static_cast<A>(a[i]) + b_weight * static_cast<A>(b[i]);
      }
    }
  }

  /// The same sums for several lines of pixels with few channels, or with `transposed` their gradient. With the lines
  /// in the inner loop, its length does not depend on the pixel, and the weight stays in a register.
  HWY_INLINE void combine_lines(A* out, std::int64_t out_width, const A* in, std::int64_t in_width,
                                std::int64_t channels, std::int64_t lines, bool transposed) const {
    std::fill_n(out, lines * out_width, A{0});
    const A* weight = weights.data();
    for (int result = 0; result < std::ssize(covered); ++result) {
      for (int source = covered[result].begin; source < covered[result].end; ++source) {
        const A factor = *weight++;
        const A* from = in + (transposed ? result : source) * channels;
        A* to = out + (transposed ? source : result) * channels;
        for (std::int64_t c = 0; c < channels; ++c) {
#pragma GCC unroll 4
          for (std::int64_t line = 0; line < lines; ++line)
            to[line * out_width + c] += factor * from[line * in_width + c];
        }
      }
    }
  }
};

template <class T>
void blend(const PoolArgs& args, bool backward) {
  using A = Accumulator<T>;
  const View &from = backward ? args.y : args.x, &to = backward ? args.x : args.y;
  const std::int64_t channels = to.shape[2];
  const bool by_lines = channels < 8;
  const Terms<A> rows(args.rows, backward), columns(args.columns, backward && !by_lines);
  const std::int64_t height = std::ssize(rows.covered);
  const std::int64_t from_width = (backward ? args.columns.outputs : args.columns.inputs) * channels;
  const std::int64_t width = to.strides[0] / height;
  const std::int64_t cost = (from.strides[0] + to.strides[0]) / height;
  const std::int64_t run = by_lines ? std::clamp<std::int64_t>(4096 / (from_width + width), 4, 32) : 1;
  const bool is_signal = args.rows.inputs == 1 && args.rows.outputs == 1;
  parallel_for(to.shape[0] * height, grain_for(cost), [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    const std::int64_t most = std::min(run, end - begin);
    std::vector<A> mixed(most * from_width), unrounded(std::is_same_v<T, A> ? 0 : most * width);
    for (std::int64_t first = begin; first < end; first += run) {
      const std::int64_t lines = std::min(run, end - first);
      if (is_signal) rows.combine(mixed.data(), 0, from.as<T>() + first * from_width, lines * from_width);
      for (std::int64_t i = 0; i < lines && !is_signal; ++i) {
        rows.combine(mixed.data() + i * from_width, static_cast<int>((first + i) % height),
                     from.as<T>() + (first + i) / height * from.strides[0], from_width);
      }
      A* out = std::is_same_v<T, A> ? to.as<A>() + first * width : unrounded.data();
      if (by_lines) columns.combine_lines(out, width, mixed.data(), from_width, channels, lines, backward);
      for (int column = 0; column < std::ssize(columns.covered) && !by_lines; ++column)
        columns.combine(out + column * channels, column, mixed.data(), channels);
      if (!std::is_same_v<T, A>)
        convert_run(to.as<T>() + first * width, to.dtype, 1, out, dtype_of<A>(), 1, lines * width);
    }
  });
}

void blend_planes(const PoolArgs& args, bool backward) {
  with_floating_type(args.x.dtype, [&]<class T>(T) { blend<T>(args, backward); });
}

}  // namespace
}  // namespace retape::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace retape::detail::cpu {

HWY_EXPORT(blend_planes);

void blend_images(const PoolArgs& args, bool backward) { HWY_DYNAMIC_DISPATCH(blend_planes)(args, backward); }

}  // namespace retape::detail::cpu
#endif
