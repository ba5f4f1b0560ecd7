#include <algorithm>
#include <retape/core/check.hpp>
#include <retape/core/kernels/philox.hpp>
#include <retape/core/random.hpp>
#include <retape/nn/batches.hpp>
#include <retape/nn/process_group.hpp>
#include <retape/ops/creation.hpp>

namespace retape::nn {
namespace {

void check_at_least(std::string_view name, std::int64_t value, std::int64_t least) {
  if (value < least) detail::fail<ValueError>("{} is {}, but must be at least {}", name, value, least);
}

}  // namespace

std::vector<Tensor> batch_indices(std::int64_t count, const BatchOptions& options) {
  const detail::OpScope scope("batch_indices");
  check_at_least("count", count, 0);
  check_at_least("batch_size", options.batch_size, 1);
  // All ranks shuffle alike, so that they can split each batch.
  std::uint64_t& seed = detail::generator().seed;
  const detail::ScopedValue shared_seed(seed, seed ^ detail::seed_mask());
  const Tensor order = options.shuffle ? randperm(count) : arange(count);
  std::vector<Tensor> batches;
  for (std::int64_t begin = 0; begin < count;) {
    const std::int64_t size = std::min(options.batch_size, count - begin);
    if (size == options.batch_size || !options.drop_last) batches.push_back(order.slice(0, begin, begin + size));
    begin += size;
  }
  return batches;
}

TokenWindows::TokenWindows(const Tensor& tokens, const WindowOptions& options) : options_(options) {
  const detail::OpScope scope("TokenWindows");
  check_at_least("batch_size", options.batch_size, 1);
  check_at_least("length", options.length, 1);
  if (is_floating(tokens.dtype())) detail::fail<DTypeError>("tokens are {}, not integers", tokens.dtype());
  if (tokens.rank() != 1) detail::fail<ShapeError>("tokens {} must have one axis", tokens.shape());
  if (tokens.numel() < options.length)
    detail::fail<ValueError>("{} tokens are too few for a window of {}", tokens.numel(), options.length);
  tokens_ = tokens.to(Device::cpu()).to(tokens.dtype() == i64 ? i64 : i32).contiguous();
}

Tensor TokenWindows::batch(std::int64_t number) const {
  // Counting draws down from the top keeps them apart from those of a generator with the same seed.
  const detail::RandomKey key{.seed = options_.seed, .draw = ~static_cast<std::uint64_t>(number)};
  const auto starts = static_cast<std::uint64_t>(tokens_.numel() - options_.length + 1);
  Tensor windows = empty({options_.batch_size, options_.length}, {.dtype = i64});
  for (std::int64_t row = 0; row < options_.batch_size; ++row) {
    const auto words = key.block(row);
    const std::uint64_t start = (std::uint64_t{words[0]} << 32 | words[1]) % starts;
    std::int64_t* const window = windows.mutable_data<std::int64_t>() + row * options_.length;
    if (tokens_.dtype() == i64) std::copy_n(tokens_.data<std::int64_t>() + start, options_.length, window);
    else std::copy_n(tokens_.data<std::int32_t>() + start, options_.length, window);
  }
  return windows;
}

}  // namespace retape::nn
