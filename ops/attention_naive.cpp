#include <algorithm>
#include <limits>
#include <retape/core/require.hpp>
#include <retape/ops/attention_problem.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/elementwise.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/matmul.hpp>
#include <retape/ops/reductions.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/softmax.hpp>

namespace retape {
namespace {

using detail::AttentionProblem;

constexpr double kHidden = -std::numeric_limits<double>::infinity();
constexpr std::int64_t kFar = std::int64_t{1} << 61;  // sums of a few such distances do not overflow

/// `keys` is a number, or a tensor with each sequence's number of keys.
Tensor checked_lengths(const Tensor& lengths, const auto& keys) {
  detail::require<IndexError>((lengths >= 0) & (lengths <= keys),
                              "a key length is negative or exceeds the number of keys");
  return lengths;
}

Tensor packed_lengths(const Tensor& offsets, std::int64_t total) {
  const Tensor starts = offsets.slice(0, 0, offsets.numel() - 1), ends = offsets.slice(0, 1, offsets.numel());
  detail::require<IndexError>(offsets.slice(0, 0, 1) == 0, "the first sequence offset is not 0");
  detail::require<IndexError>((starts <= ends) & (ends <= total),
                              "a sequence offset decreases or exceeds the number of tokens");
  return ends - starts;
}

/// Each query's first and last visible key and its diagonal, as indices into k that broadcast to [batch, 1, queries,
/// 1]. An undefined `first` or `last` hides nothing.
struct KeyRanges {
  Tensor first, last, diagonal;
};

KeyRanges batch_ranges(const AttentionProblem& problem, const AttentionOptions& options, Device device) {
  const auto per_item = [](const Tensor& x) { return x.reshape({x.numel(), 1, 1, 1}); };
  const std::int64_t start = options.top_left || options.query_start.defined() ? 0 : problem.keys - problem.queries;
  KeyRanges ranges;
  ranges.diagonal = arange(start, start + problem.queries, 1, {.device = device}).reshape({1, 1, problem.queries, 1});
  if (options.query_start.defined())
    ranges.diagonal = ranges.diagonal + per_item(clamp(options.query_start, -kFar, kFar));
  if (options.key_lengths.defined()) ranges.last = per_item(checked_lengths(options.key_lengths, problem.keys) - 1);
  return ranges;
}

KeyRanges packed_ranges(const AttentionProblem& problem, const AttentionOptions& options, Device device) {
  const std::int64_t count = options.query_offsets.numel() - 1;
  const Tensor positions = arange(problem.queries, {.device = device}).reshape({1, 1, problem.queries, 1});
  const Tensor sequence = sum(positions >= options.query_offsets.slice(0, 1, count + 1), -1).flatten();
  // Queries beyond the last offset belong to one more sequence, of length 0.
  const auto per_query = [&](const Tensor& x) {
    return index_select(pad(x, {0, 1}), 0, sequence).reshape(positions.shape());
  };
  const Tensor queries = packed_lengths(options.query_offsets, problem.queries);
  const Tensor keys = packed_lengths(options.key_offsets, problem.keys);
  const Tensor lengths = options.key_lengths.defined() ? checked_lengths(options.key_lengths, keys) : keys;
  Tensor start = options.top_left ? zeros_like(keys) : keys - queries;
  if (options.query_start.defined()) start = clamp(options.query_start, -kFar, kFar);
  const Tensor first = per_query(options.key_offsets);
  return {.first = first,
          .last = first + per_query(lengths) - 1,
          .diagonal = first + per_query(start) + positions - per_query(options.query_offsets)};
}

Tensor either(const Tensor& a, const Tensor& b) { return a.defined() ? a | b : b; }

/// True where position alone hides a key from a query; undefined if it hides none.
Tensor hidden_by_position(const AttentionProblem& problem, const AttentionOptions& options, Device device) {
  const bool packed = options.query_offsets.defined();
  if (!packed && !options.causal && options.window == 0 && !options.key_lengths.defined()) return {};
  const KeyRanges ranges = packed ? packed_ranges(problem, options, device) : batch_ranges(problem, options, device);
  const Tensor key = arange(problem.keys, {.device = device});
  const std::int64_t window = std::min(options.window, kFar);
  Tensor hidden;
  if (options.causal) hidden = key > ranges.diagonal;
  else if (window > 0) hidden = key >= ranges.diagonal + window;
  if (window > 0) hidden = hidden | (key <= ranges.diagonal - window);
  if (ranges.first.defined()) hidden = either(hidden, key < ranges.first);
  if (ranges.last.defined()) hidden = either(hidden, key > ranges.last);
  return hidden;
}

Tensor dropped_by_words(const AttentionProblem& problem, const Tensor& words) {
  const std::int64_t rows = problem.rows().numel();
  const Tensor query_words = words.slice(0, 0, rows).reshape({problem.batch, problem.heads, problem.queries, 1});
  const Tensor key_words = words.slice(0, rows, words.numel()).reshape({problem.batch, problem.heads, 1, problem.keys});
  return query_words * key_words <= problem.dropout.threshold;
}

/// x [batch, heads, queries, n] times y [batch, KV heads, n, m], without repeating y for each head of a group.
Tensor grouped_matmul(const Tensor& x, const Tensor& y) {
  if (x.size(1) == y.size(1)) return matmul(x, y);
  const Tensor stacked = x.reshape({x.size(0), y.size(1), x.size(1) / y.size(1) * x.size(2), x.size(3)});
  return matmul(stacked, y).reshape({x.size(0), x.size(1), x.size(2), y.size(3)});
}

}  // namespace

AttentionResult detail::composed_attention(Tensor q, Tensor k, Tensor v, const AttentionOptions& options, bool give_lse,
                                           const Tensor& words) {
  if (autocasting()) return autocast(Cast::narrow, composed_attention, q, k, v, options, give_lse, words);
  const detail::OpScope scope("naive::attention");
  const AttentionProblem problem(q, k, v, options);
  const DType wide = detail::accumulator_dtype(q.dtype());
  const bool has_indices =
      options.key_lengths.defined() || options.query_start.defined() || options.query_offsets.defined();

  Tensor hidden = hidden_by_position(problem, options, q.device());
  if (has_indices || options.top_left) {  // padding may hold NaN, which a zero probability would not stop
    const Tensor unused_keys = all(hidden, 2).unsqueeze(-1);
    k = masked_fill(k, unused_keys, 0);
    v = masked_fill(v, unused_keys, 0);
  }
  if (options.query_offsets.defined()) q = masked_fill(q, all(hidden, 3, {.keepdim = true}), 0);
  if (options.mask.defined()) hidden = either(hidden, ~options.mask);

  // Scaling q rather than the scores is cheaper, and keeps f16 in range.
  Tensor x = grouped_matmul(q * problem.scale, k.transpose(2, 3));
  if (options.softcap > 0) x = (tanh(x.to(wide) / options.softcap) * options.softcap).to(q.dtype());
  if (options.bias.defined()) {
    const DType sum_dtype = options.bias.dtype() == x.dtype() ? x.dtype() : wide;
    x = x.to(sum_dtype);
    x = x + options.bias.to(sum_dtype);
  }
  if (hidden.defined()) x = masked_fill(x, hidden, kHidden);
  if (options.sinks.defined()) {
    const Tensor sinks = options.sinks.to(wide).reshape({problem.heads, 1, 1});
    x = cat({x.to(wide), sinks.expand({problem.batch, problem.heads, problem.queries, 1})}, 3);
  }
  const bool has_scores = x.size(3) > 0;

  // A query that sees no key gets harmless scores here, and its results are replaced below.
  Tensor blind;
  if (!has_scores) {
    blind = ones({}, {.dtype = boolean, .device = q.device()});
  } else if (has_indices || options.mask.defined() || options.bias.defined() || problem.keys == 0 ||
             (hidden.defined() && problem.queries > problem.keys)) {
    blind = max(x.detach(), -1, {.keepdim = true}) == kHidden;
    x = masked_fill(x, blind, 0);
  }

  AttentionResult result;
  if (give_lse) {
    // The largest score is subtracted as a constant. Otherwise a huge score would cost the gradient its precision.
    const Tensor scores = has_scores ? x.to(wide) : pad(x.to(wide), {0, 1});
    const Tensor largest = max(scores.detach(), -1, {.keepdim = true});
    result.lse = logsumexp(scores - largest, -1, {.keepdim = true}) + largest;
    if (blind.defined()) result.lse = masked_fill(result.lse, blind, kHidden);
    result.lse = result.lse.squeeze(-1);
  }
  if (has_scores) x = naive::softmax(x);
  if (options.sinks.defined()) x = x.slice(3, 0, problem.keys);
  x = x.to(q.dtype());
  if (options.dropout > 0)
    x = masked_fill(x, dropped_by_words(problem, words.defined() ? words : problem.draw_dropout_words(q.device())), 0);
  x = grouped_matmul(x, v);
  if (options.dropout > 0) x = x * problem.dropout.scale;
  result.out = blind.defined() ? masked_fill(x, blind, 0) : x;
  return result;
}

Tensor naive::attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return detail::composed_attention(q, k, v, options, false).out;
}

AttentionResult naive::attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                          const AttentionOptions& options) {
  return detail::composed_attention(q, k, v, options, true);
}

}  // namespace retape
