#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <retape/ops/activations.hpp>
#include <retape/ops/attention_problem.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/support.hpp>
#include <string_view>
#include <utility>
#include <vector>

namespace retape {
namespace {

using detail::empty_in_order_of;

/// The tensors of one call, in the order in which they are saved. The first four are the inputs.
enum Slot : std::uint8_t {
  kQ,
  kK,
  kV,
  kBias,
  kMask,
  kKeyLengths,
  kQueryStart,
  kQueryOffsets,
  kKeyOffsets,
  kWords,
  kOut,
  kLse,
  kShift,
  kSlots
};

Tensor with_dense_rows(const Tensor& x) {
  return x.size(3) == 1 || x.strides()[3] == 1 ? x : detail::raw_clone(x, x.options());
}

detail::View rows_view(const Tensor& x) {
  detail::View result = detail::view(x);
  result.strides[3] = 1;  // an axis of size one may have any stride
  return result;
}

/// Whether the elements fill a range of memory, each place once.
bool is_dense(const Shape& shape, const Shape& strides) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] != 1) axes.emplace_back(strides[axis], shape[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t filled = 1;
  return std::ranges::all_of(axes,
                             [&](auto axis) { return axis.first == std::exchange(filled, filled * axis.second); });
}

/// Whether q, k and v are, in this order, all the parts of one dense tensor, as a fused QKV projection gives them.
bool tile_one_buffer(const Tensor& q, const Tensor& k, const Tensor& v) {
  if (q.state().storage != k.state().storage || q.state().storage != v.state().storage) return false;
  if (q.size(2) != k.size(2) || k.size(3) != v.size(3)) return false;
  Shape shape = q.shape();
  Shape strides = q.strides();
  for (int axis = 0; axis < 4; ++axis) {
    if (k.size(axis) > 1 && (k.strides()[axis] != strides[axis] || v.strides()[axis] != strides[axis])) return false;
  }
  const std::int64_t to_k = k.state().offset - q.state().offset;
  const std::int64_t to_v = v.state().offset - k.state().offset;
  if (q.shape() == k.shape()) {
    shape.push_back(3);
    strides.push_back(to_k);
    return to_k == to_v && is_dense(shape, strides);
  }
  shape[1] += 2 * k.size(1);
  return to_k == q.size(1) * strides[1] && to_v == k.size(1) * strides[1] && is_dense(shape, strides);
}

/// If q, k and v are parts of one buffer, so are their gradients, which saves the split's backward a concatenation.
std::array<Tensor, 3> empty_gradients(const Tensor& q, const Tensor& k, const Tensor& v) {
  if (!tile_one_buffer(q, k, v)) return {empty_in_order_of(q), empty_in_order_of(k), empty_in_order_of(v)};
  const Tensor buffer = empty({q.numel() + k.numel() + v.numel()}, q.options());
  const auto part = [&](const Tensor& x) {
    return detail::alias(buffer, x.shape(), x.strides(), x.state().offset - q.state().offset);
  };
  return {part(q), part(k), part(v)};
}

/// The result is [batch, queries, heads, dim] in memory if q is, so that merging its heads copies nothing.
Tensor empty_result(const Tensor& q, const Shape& shape) {
  if (shape == q.shape()) return empty_in_order_of(q);
  Shape strides = q.strides();
  strides[3] = 0;
  return empty_in_order_of(detail::alias(q, shape, strides, q.state().offset));
}

/// Everything about a call but its tensors, which backward gets back from the tape.
struct Call {
  detail::AttentionProblem problem;
  bool causal = false;
  bool top_left = false;
  std::int64_t window = 0;
  double softcap = 0;
  double dropout_share = 0;

  bool has_scores() const { return problem.batch > 0 && problem.heads > 0 && problem.queries > 0 && problem.keys > 0; }
  detail::View scores_view(const Tensor& x) const { return detail::view(x, problem.scores()); }

  detail::AttentionArgs args(const std::vector<Tensor>& tensors) const {
    const auto indices = [&](Slot slot) { return detail::view(tensors[slot]).as<const std::int64_t>(); };
    detail::AttentionDropout dropout = problem.dropout;
    if (tensors[kWords].defined()) {
      dropout.query_words = detail::view(tensors[kWords]).as<const std::uint32_t>();
      dropout.key_words = dropout.query_words + problem.rows().numel();
    }
    return {.q = rows_view(tensors[kQ]),
            .k = rows_view(tensors[kK]),
            .v = rows_view(tensors[kV]),
            .out = rows_view(tensors[kOut]),
            .bias = scores_view(tensors[kBias]),
            .mask = scores_view(tensors[kMask]),
            .lse = detail::view(tensors[kLse]),
            .shift = detail::view(tensors[kShift]),
            .scale = problem.scale,
            .visibility = {.batch = problem.batch,
                           .queries = problem.queries,
                           .keys = problem.keys,
                           .causal = causal,
                           .top_left = top_left,
                           .window = window,
                           .key_lengths = indices(kKeyLengths),
                           .query_start = indices(kQueryStart),
                           .packed = tensors[kQueryOffsets].defined() ? tensors[kQueryOffsets].numel() - 1 : 0,
                           .query_offsets = indices(kQueryOffsets),
                           .key_offsets = indices(kKeyOffsets)},
            .dropout = dropout,
            .softcap = softcap};
  }

  /// Fills the slots of the results.
  void forward(std::vector<Tensor>& tensors, bool with_lse) const {
    const Tensor& q = tensors[kQ];
    const TensorOptions wide = detail::accumulator_options(q);
    if (!has_scores()) {
      tensors[kOut] = detail::raw_full(problem.result(), 0, q.options());
      if (with_lse) tensors[kLse] = detail::raw_full(problem.rows(), -std::numeric_limits<double>::infinity(), wide);
      return;
    }
    tensors[kOut] = empty_result(q, problem.result());
    if (with_lse) tensors[kLse] = empty(problem.rows(), wide);
    if (with_lse && tensors[kBias].defined()) tensors[kShift] = empty(problem.rows(), wide);
    detail::backend(q).attention().forward(args(tensors));
  }

  /// Recomputes the results from the saved tensors with the naive op, which create_graph can differentiate.
  std::vector<Tensor> twin(const std::vector<Tensor>& tensors, bool give_lse) const {
    const AttentionOptions options{.causal = causal,
                                   .top_left = top_left,
                                   .window = window,
                                   .scale = problem.scale,
                                   .dropout = dropout_share,
                                   .bias = tensors[kBias],
                                   .mask = tensors[kMask],
                                   .key_lengths = tensors[kKeyLengths],
                                   .query_start = tensors[kQueryStart],
                                   .query_offsets = tensors[kQueryOffsets],
                                   .key_offsets = tensors[kKeyOffsets],
                                   .softcap = softcap};
    const auto [out, lse] =
        detail::composed_attention(tensors[kQ], tensors[kK], tensors[kV], options, give_lse, tensors[kWords]);
    return give_lse ? std::vector{out, lse} : std::vector{out};
  }

  /// In backward, a GPU's block serves one tile of keys for all the query heads that share it. If such tiles are too
  /// few to fill the device, each query head gets its own copy of the keys and values.
  std::int64_t copies_of_keys(const Tensor& k) const {
    constexpr double kProcessors = 132, kTileKeys = 128;
    const std::int64_t group = problem.heads / k.size(1);
    if (!k.device().is_gpu() || group == 1) return 1;
    // Estimates in microseconds, from an H100.
    const double tiles =
        static_cast<double>(k.size(0) * problem.heads) * std::ceil(static_cast<double>(k.size(2)) / kTileKeys);
    const double row_bytes =
        std::ceil(static_cast<double>(k.size(3)) / 64) * 64 * static_cast<double>(size_of(k.dtype()));
    const double for_a_query = k.dtype() == f32 ? row_bytes / 3200 : (k.size(3) > 128 ? 0.01 : row_bytes / 6400);
    const double turns = causal ? std::max(tiles / 2 / kProcessors, 1.0) : std::ceil(tiles / kProcessors);
    const double turns_saved = static_cast<double>(group) - turns;
    return turns_saved * static_cast<double>(problem.queries) * for_a_query > 3 + tiles * row_bytes / 3200 ? group : 1;
  }

  void backward(Backward& step, bool gave_lse) const {
    std::vector<Tensor> tensors;
    tensors.reserve(kSlots);
    for (std::size_t slot = 0; slot < kSlots; ++slot) tensors.push_back(step.saved(slot));
    if (step.creates_graph())
      return step.differentiate(tensors, [&](const std::vector<Tensor>& in) { return twin(in, gave_lse); });
    if (!has_scores()) {
      for (const Slot input : {kQ, kK, kV, kBias}) {
        if (step.needs(input)) step.give(input, detail::raw_full(tensors[input].shape(), 0, tensors[input].options()));
      }
      return;
    }
    const Tensor& bias = tensors[kBias];
    const Tensor dout = with_dense_rows(step.grad(0));
    const Tensor dlse = gave_lse && step.has_grad(1) ? detail::raw_contiguous(step.grad(1)) : Tensor{};
    Tensor dbias = step.needs(kBias) ? detail::raw_full(bias.shape(), 0, tensors[kLse].options()) : Tensor{};
    const std::int64_t copies = copies_of_keys(tensors[kK]);
    for (const Slot slot : {kK, kV})
      if (copies > 1) tensors[slot] = repeat_interleave(tensors[slot], copies, 1);
    auto [dq, dk, dv] = empty_gradients(tensors[kQ], tensors[kK], tensors[kV]);
    const detail::AttentionGradients gradients{.dout = rows_view(dout),
                                               .dq = rows_view(dq),
                                               .dk = rows_view(dk),
                                               .dv = rows_view(dv),
                                               .dlse = detail::view(dlse),
                                               .dbias = scores_view(dbias),
                                               .deterministic = detail::modes().deterministic};
    detail::backend(dout).attention().backward(args(tensors), gradients);
    for (Tensor* gradient : {&dk, &dv})
      if (copies > 1) *gradient = sum(gradient->unflatten(1, {-1, copies}), 2);
    step.give(kQ, std::move(dq));
    step.give(kK, std::move(dk));
    step.give(kV, std::move(dv));
    if (dbias.defined()) dbias = dbias.to(bias.dtype());
    step.give(kBias, std::move(dbias));
  }
};

void check_has_kernel(std::string_view name, const Tensor& x) {
  if (x.size(3) > detail::kMaxHeadSize) {
    detail::fail<ShapeError>("{} {} has head size {}, over the limit of {}; naive::attention takes any", name,
                             x.shape(), x.size(3), detail::kMaxHeadSize);
  }
  if (x.dtype() == f64 && x.device().is_gpu()) {
    detail::fail<DTypeError>("f64 has no kernel on {}; use naive::attention or the CPU", x.device());
  }
}

AttentionResult fused(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                      bool give_lse) {
  const detail::OpScope scope("attention");
  const Call call{.problem = {q, k, v, options},
                  .causal = options.causal,
                  .top_left = options.top_left,
                  .window = options.window,
                  .softcap = options.softcap,
                  .dropout_share = options.dropout};
  check_has_kernel("q", q);
  check_has_kernel("v", v);

  std::vector<Tensor> tensors(kSlots);
  tensors[kQ] = with_dense_rows(q);
  tensors[kK] = with_dense_rows(k);
  tensors[kV] = with_dense_rows(v);
  tensors[kBias] = options.bias;
  tensors[kMask] = options.mask;
  tensors[kKeyLengths] = detail::raw_contiguous(options.key_lengths);
  tensors[kQueryStart] = detail::raw_contiguous(options.query_start);
  tensors[kQueryOffsets] = detail::raw_contiguous(options.query_offsets);
  tensors[kKeyOffsets] = detail::raw_contiguous(options.key_offsets);
  if (options.dropout > 0) tensors[kWords] = call.problem.draw_dropout_words(q.device());
  const std::vector<Tensor> inputs{q, k, v, options.bias};
  call.forward(tensors, give_lse || std::ranges::any_of(inputs, needs_grad));

  AttentionResult result{.out = tensors[kOut], .lse = give_lse ? tensors[kLse] : Tensor{}};
  if (give_lse && tensors[kShift].defined()) {
    result.lse = empty(result.lse.shape(), result.lse.options());
    detail::raw_add(result.lse, tensors[kLse], tensors[kShift]);
  }
  record(
      "attention", inputs, give_lse ? std::vector{result.out, result.lse} : std::vector{result.out}, tensors,
      [call, give_lse](Backward& step) { call.backward(step, give_lse); }, detail::kAnyOrder);
  return result;
}

/// A sink only adds to the denominator of the softmax, so it scales the result of attention without it.
AttentionResult fused_with_sinks(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                                 bool give_lse) {
  if (detail::autocasting())
    return detail::autocast(detail::Cast::narrow, fused_with_sinks, q, k, v, options, give_lse);
  if (!options.sinks.defined()) return fused(q, k, v, options, give_lse);
  const auto [out, lse] = fused(q, k, v, options, true);
  const detail::OpScope scope("attention");
  // A finite stand-in for a sink of -inf, since a query that sees no key has an lse of -inf too.
  const double lowest = detail::traits(lse.dtype()).lowest;
  const Tensor given = options.sinks.to(lse.dtype()).unsqueeze(1), sinks = where(given < lowest, lowest, given);
  AttentionResult result{(out.to(lse.dtype()) * sigmoid(lse - sinks).unsqueeze(3)).to(out.dtype()), {}};
  if (give_lse) {
    const Tensor largest = maximum(lse, sinks).detach();
    result.lse = largest + log(exp(lse - largest) + exp(sinks - largest));
    result.lse = where((lse < lowest) & (given < lowest), -std::numeric_limits<double>::infinity(), result.lse);
  }
  return result;
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return detail::modes().naive ? naive::attention(q, k, v, options) : fused_with_sinks(q, k, v, options, false).out;
}

AttentionResult attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return detail::modes().naive ? naive::attention_with_lse(q, k, v, options) : fused_with_sinks(q, k, v, options, true);
}

}  // namespace retape
