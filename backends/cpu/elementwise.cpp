#include <functional>
#include <retape/backends/cpu/backend.hpp>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/backends/cpu/spans.hpp>
#include <retape/core/formulas/distributions.hpp>
#include <tuple>
#include <utility>

namespace retape::detail::cpu {
namespace {

/// An operand, and the dtype in which a kernel wants it.
struct Argument {
  const Operand& operand;
  DType dtype;
};

/// Calls kernel(result, spans, count) block by block, converting and gathering only what is not already a span.
template <std::size_t N, class Kernel>
void map(const View& out, DType result_dtype, const std::array<Argument, N>& arguments, const Kernel& kernel) {
  const auto layout = std::apply([&](const auto&... each) { return coalesce(out, each.operand.view...); }, arguments);
  parallel_for(out.shape.numel(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    std::array<Block, N> blocks;
    std::array<const void*, N> spans{};
    Block result;
    std::array<std::tuple<void*, std::int64_t, std::int64_t>, N> held{};  // what each block holds: start, columns, rows
    for (std::size_t i = 0; i < N; ++i) {
      if (arguments[i].operand.view) continue;
      fill_run(blocks[i].data(), arguments[i].dtype, 1, arguments[i].operand.number,
               std::min(Block::kSize, end - begin));
      spans[i] = blocks[i].data();
    }
    for_each_tile(layout, begin, end, Block::kSize, [&](const auto& offsets, std::int64_t columns, std::int64_t rows) {
      const auto is_span = [&](const TileView& tile, DType dtype) {
        return tile.dtype == dtype && tile.column_stride == 1 && tile.is_one_run(columns, rows);
      };
      for (std::size_t i = 0; i < N; ++i) {
        if (!arguments[i].operand.view) continue;
        const TileView in = tile_at(arguments[i].operand.view, layout, offsets, i + 1);
        spans[i] = is_span(in, arguments[i].dtype) ? in.data : blocks[i].data();
        // A broadcast operand often gives the same tile again.
        const std::tuple tile{in.data, columns, rows};
        if (spans[i] != in.data && std::exchange(held[i], tile) != tile)
          convert_tile({blocks[i].data(), arguments[i].dtype, 1, columns}, in, columns, rows);
      }
      const TileView destination = tile_at(out, layout, offsets, 0);
      const bool direct = is_span(destination, result_dtype);
      kernel(direct ? destination.data : result.data(), spans, columns * rows);
      if (!direct) convert_tile(destination, {result.data(), result_dtype, 1, columns}, columns, rows);
    });
  });
}

void map(SpanKernel kernel, const View& out, const Operand& a, const Operand& b) {
  const DType dtype = compute_dtype(out.dtype);
  map<2>(out, dtype, {{{a, dtype}, {b, dtype}}},
         [&](void* result, const auto& spans, std::int64_t count) { kernel(result, spans[0], spans[1], count); });
}

/// Broadcasts f32 operands without copying them into blocks. False, with nothing done, unless the rows are dense and
/// long.
bool combine_rows(TileKernel kernel, const View& out, const View& a, const View& b) {
  if (kernel == nullptr || !a || !b || out.dtype != f32 || a.dtype != f32 || b.dtype != f32) return false;
  const auto layout = coalesce(out, a, b);
  const auto [along_out, along_a, along_b] = layout.strides[0];
  const std::int64_t width = layout.sizes[0], rows = out.shape.numel() / std::max<std::int64_t>(width, 1);
  if (rows < 2 * thread_count() || width < kWidestVector || along_out != 1 || std::max(along_a, along_b) != 1)
    return false;
  parallel_for(rows, grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    for_each_tile(layout, begin * width, end * width, end * width,
                  [&](const auto& offsets, std::int64_t columns, std::int64_t height) {
                    kernel(tile_at(out, layout, offsets, 0), tile_at(a, layout, offsets, 1),
                           tile_at(b, layout, offsets, 2), columns, height);
                  });
  });
  return true;
}

/// Masks stay bytes, where other integers are widened to 64 bits.
template <class Formula>
void map_masks(const View& out, const Operand& a, const Operand& b, Formula formula) {
  map<2>(out, boolean, {{{a, boolean}, {b, boolean}}}, [=](void* result, const auto& spans, std::int64_t count) {
    const auto *x = static_cast<const std::uint8_t*>(spans[0]), *y = static_cast<const std::uint8_t*>(spans[1]);
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) static_cast<std::uint8_t*>(result)[i] = formula(x[i], y[i]);
  });
}

bool is_mask(const Operand& x) {
  return x.view ? x.view.dtype == boolean : x.number.as<double>() == 0 || x.number.as<double>() == 1;
}

/// Fills a contiguous view from make(values, first, count), which writes a block of T.
template <class T, class Make>
void generate(const View& out, const Make& make) {
  const std::int64_t total = out.shape.numel();
  parallel_for(ceil_div(total, Block::kSize), grain_for(4 * Block::kSize), [&](std::int64_t begin, std::int64_t end) {
    Block block;
    for (std::int64_t first = begin * Block::kSize; first < end * Block::kSize; first += Block::kSize) {
      const std::int64_t count = std::min(Block::kSize, total - first);
      make(block.data<T>(), first, count);
      convert_run(element(out, first), out.dtype, 1, block.data(), dtype_of<T>(), 1, count);
    }
  });
}

}  // namespace

void fill_run(void* out, DType dtype, std::int64_t stride, Scalar value, std::int64_t count) {
  if (value.is_integer()) {
    const auto integer = value.as<std::int64_t>();
    convert_run(out, dtype, stride, &integer, i64, 0, count);
  } else {
    const auto real = value.as<double>();
    convert_run(out, dtype, stride, &real, f64, 0, count);
  }
}

Primitives& primitives() {
  static CpuPrimitives instance;
  return instance;
}

void CpuPrimitives::fill(const View& out, Scalar value) {
  const auto layout = coalesce(out);
  parallel_for(out.shape.numel(), 2 * kGrain, [&](std::int64_t begin, std::int64_t end) {
    for_each_run(layout, begin, end, end, [&](const auto& offsets, std::int64_t count) {
      fill_run(element(out, offsets[0]), out.dtype, layout.strides[0][0], value, count);
    });
  });
}

void CpuPrimitives::unary(UnaryOp op, const View& out, const View& x) {
  map(unary_kernel(op, compute_dtype(out.dtype)), out, {x}, {});
}

void CpuPrimitives::unary_backward(UnaryOp op, const View& dx, const View& dy, const View& saved) {
  map(unary_backward_kernel(op, compute_dtype(dx.dtype)), dx, {dy}, {saved});
}

void CpuPrimitives::binary(BinaryOp op, const View& out, const Operand& a, const Operand& b) {
  if (out.dtype == boolean && is_mask(a) && is_mask(b)) {
    if (op == BinaryOp::min) return map_masks(out, a, b, std::bit_and<std::uint8_t>());
    if (op == BinaryOp::max) return map_masks(out, a, b, std::bit_or<std::uint8_t>());
  }
  if (combine_rows(binary_tile_kernel(op), out, a.view, b.view)) return;
  map(binary_kernel(op, compute_dtype(out.dtype)), out, a, b);
}

void CpuPrimitives::compare(CompareOp op, const View& out, const View& a, const Operand& b) {
  if (op == CompareOp::eq && a.dtype == boolean && is_mask(b)) return map_masks(out, {a}, b, std::equal_to<>());
  const DType dtype = compute_dtype(a.dtype);
  map<2>(out, boolean, {{{{a}, dtype}, {b, dtype}}}, [&](void* result, const auto& spans, std::int64_t count) {
    compare_run(op, static_cast<bool*>(result), spans[0], spans[1], dtype, count);
  });
}

void CpuPrimitives::where(const View& out, const View& condition, const Operand& a, const Operand& b) {
  const DType dtype = compute_dtype(out.dtype);
  map<3>(out, dtype, {{{{condition}, boolean}, {a, dtype}, {b, dtype}}},
         [&](void* result, const auto& spans, std::int64_t count) {
           choose_run(result, spans[0], spans[1], spans[2], dtype, count);
         });
}

void CpuPrimitives::arange(const View& out, Scalar start, Scalar step) {
  const auto in_type = [&]<class T>(T) {
    generate<T>(out, [&](T* values, std::int64_t first, std::int64_t count) {
      const T origin = start.as<T>(), spacing = step.as<T>(), before = static_cast<T>(first);
      const auto size = static_cast<int>(count);
#pragma omp simd
      for (int i = 0; i < size; ++i)
        values[i] =
            detail::binary<BinaryOp::add>(origin, detail::binary<BinaryOp::mul>(before + static_cast<T>(i), spacing));
    });
  };
  if (is_floating(out.dtype)) in_type(double{});
  else in_type(std::int64_t{});
}

void CpuPrimitives::random(RandomKind kind, const View& out, RandomKey key, Scalar a, Scalar b) {
  key = key.resolved();
  if (kind == RandomKind::uniform || kind == RandomKind::normal) {
    generate<float>(out, [&](float* values, std::int64_t first, std::int64_t count) {
      for (std::int64_t i = 0; i < count; i += 4)
        std::ranges::copy(random_reals(kind, key, (first + i) / 4, out.dtype, a.as<float>(), b.as<float>()),
                          values + i);
    });
  } else {
    generate<std::int64_t>(out, [&](std::int64_t* values, std::int64_t first, std::int64_t count) {
      for (std::int64_t i = 0; i < count; i += 4)
        std::ranges::copy(random_integers(kind, key, (first + i) / 4, a.as<std::int64_t>(), b.as<std::int64_t>()),
                          values + i);
    });
  }
}

void CpuPrimitives::dropout(const View& out, const View& x, RandomKey key, double p) {
  const DropoutRule rule(p);
  key = key.resolved();
  const auto in_type = [&]<class T>(T) {
    generate<T>(out, [&](T* values, std::int64_t first, std::int64_t count) {
      std::array<std::int32_t, Block::kSize> kept;
      for (std::int64_t i = 0; i < count; i += DropoutRule::kPerBlock) {
        const auto words = key.block((first + i) / DropoutRule::kPerBlock);
#pragma GCC unroll 8
        for (int j = 0; j < DropoutRule::kPerBlock; ++j) kept[i + j] = rule.keeps(words, j) ? 1 : 0;
      }
      convert_run(values, dtype_of<T>(), 1, element(x, first), x.dtype, 1, count);
      const auto scale = static_cast<T>(rule.scale);
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) values[i] *= scale;
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) {
        const T value = values[i];
        values[i] = kept[i] != 0 ? value : 0;
      }
    });
  };
  if (out.dtype == f64) in_type(double{});
  else in_type(float{});
}

}  // namespace retape::detail::cpu
