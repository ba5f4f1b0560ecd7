#pragma once

// An accumulator machine for f32 arithmetic. Its accumulator is a strip of a tile, up to eight vector registers. It
// runs all its ops on one strip before the next, so intermediate values stay in registers, and arithmetic overlaps with
// the traffic to memory.

#include <cstddef>
#include <cstdint>
#include <retape/backends/cpu/spans.hpp>
#include <span>

namespace retape::detail::cpu {

/// The most bytes that a strip has on any instruction set.
inline constexpr std::int64_t kStripBytes = 8 * 64;

struct StripOp {
  /// The accumulator is the first argument, and the operand the second. A scalar operand is one float for each row.
  enum class Code : std::uint8_t {
    load,
    load_scalar,
    load_f16,
    load_bf16,
    load_bool,
    store,
    store_f16,
    store_bf16,
    store_bool,
    round_f16,
    round_bf16,
    add,
    add_scalar,
    sub,
    sub_scalar,
    mul,
    mul_scalar,
    div,
    div_scalar,
    compare,  // gives 1 or 0
    compare_scalar,
    choose,  // the operand where the accumulator is not 0, and elsewhere what the next op, a load, gives
    choose_scalar,
    exp,
    silu,
    silu_backward,
    sigmoid,
    sigmoid_backward,
    tanh,
    tanh_backward,
    call_unary,
    call_binary,
    // These leave the accumulator as it is.
    add_to_operand,
    fold_add,  // into the operand, which is a Fold's partial results
    fold_max,
    fold_min,
  };

  Code code = Code::load;
  SpanKernel kernel = nullptr;  // of a call
  std::byte* operand = nullptr;
  std::int64_t row_bytes = 0, column_bytes = 0;  // the operand's strides
  CompareOp comparison{};
  bool is_strip = false;  // the operand is scratch of kStripBytes, which every strip uses anew
};

/// A reduction along the rows.
struct Fold {
  BinaryOp op;
  float* partials;  // kStripBytes
  float* totals;    // one for each row
  bool continues;   // the totals already hold the rows' earlier tiles
};

struct TileSize {
  std::int64_t rows, columns;
};

void run_strips(std::span<const StripOp> ops, std::span<const Fold> folds, TileSize size);

}  // namespace retape::detail::cpu
