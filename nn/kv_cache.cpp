#include <algorithm>
#include <retape/autograd/record.hpp>
#include <retape/core/check.hpp>
#include <retape/core/raw.hpp>
#include <retape/nn/kv_cache.hpp>
#include <retape/ops/ops.hpp>
#include <utility>

namespace retape::nn {

using detail::fail;
using detail::view;

KVCache::KVCache(const KVCacheOptions& options) {
  const detail::OpScope scope("KVCache");
  const Shape shape{options.batch_size, options.heads, options.capacity, options.head_size};
  if (options.layers < 1 || std::ranges::min(shape) < 1)
    fail<ValueError>("{} layers of {} were asked for, but every size must be positive", options.layers, shape);
  for (std::int64_t layer = 0; layer < options.layers; ++layer)
    entries_.push_back({zeros(shape, {options.dtype, options.device}), zeros(shape, {options.dtype, options.device})});
  awaited_.resize(entries_.size());
  length_ = zeros({1}, {i64, options.device});
}

Tensor KVCache::advance(std::int64_t count) {
  const detail::OpScope scope("KVCache::advance");
  const std::int64_t capacity = entries_.front().keys.size(2);
  if (count < 1) fail<ValueError>("count is {}, but must be positive", count);
  if (count > capacity) fail<IndexError>("{} positions exceed the capacity of {}", count, capacity);
  if (std::exchange(refused_, false)) length_.copy_(positions_.slice(0, 0, 1));
  positions_ = count == 1 ? length_.clone() : arange(count, {.device = length_.device()}) + length_;
  // A replayed step runs no host code, so the length is kept and tested on the device. If the tokens do not fit, the
  // length stays as it is, and the scatter in append() reports the bad positions: on a GPU, at the next
  // synchronisation.
  length_.copy_(where(length_ <= capacity - count, length_ + count, length_));
  awaited_.assign(entries_.size(), true);
  return positions_;
}

KVCache::Entry KVCache::append(std::int64_t layer, const Tensor& k, const Tensor& v) {
  const detail::OpScope scope("KVCache::append");
  refused_ = std::ranges::count(awaited_, true) > 0;
  if (layer < 0 || layer >= std::ssize(entries_)) fail<IndexError>("no layer {} among {}", layer, entries_.size());
  if (!awaited_[layer]) fail<ValueError>("layer {} must append once after each advance()", layer);
  if (needs_grad(k) || needs_grad(v)) fail<AutogradError>("the cache keeps no gradients; use it under NoGrad");
  const Entry& entry = entries_[layer];
  Shape shape = entry.keys.shape();
  shape[2] = positions_.numel();
  if (k.shape() != shape) fail<ShapeError>("k is {}, but the cache expects {}", k.shape(), shape);
  detail::check_same_shape("k", k, "v", v);
  detail::check_alike("k", k, "v", v);
  detail::check_alike("k", k, "the cache", entry.keys);

  detail::mark_written(entry.keys);
  detail::mark_written(entry.values);
  detail::primitives(k).scatter({{view(entry.keys), view(k)}, {view(entry.values), view(v)}},
                                view(positions_.unsqueeze(1), shape), 2);
  awaited_[layer] = refused_ = false;
  return entry;
}

Tensor KVCache::query_start() const {
  if (!positions_.defined()) fail<ValueError>("KVCache::query_start: call advance() first");
  return positions_.slice(0, 0, 1).expand({entries_.front().keys.size(0)});
}

void KVCache::truncate(std::int64_t length) {
  if (length < 0) fail<ValueError>("KVCache::truncate: length is {}, but must not be negative", length);
  if (std::exchange(refused_, false)) length_.copy_(positions_.slice(0, 0, 1));
  length_.copy_(where(length_ <= length, length_, length));
  awaited_.assign(entries_.size(), false);
}

void KVCache::reset() {
  refused_ = false;
  for (const auto& [keys, values] : entries_) {
    keys.fill_(0);
    values.fill_(0);
  }
  length_.fill_(0);
  awaited_.assign(entries_.size(), false);
}

}  // namespace retape::nn
