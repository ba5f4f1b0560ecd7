#include "llm/model.hpp"

#include <cmath>

namespace llm {

Tensor Projection::operator()(const Tensor& x) const {
  const Tensor y = Linear::operator()(x);
  return down_.defined() ? y + rt::linear(rt::linear(x, down_), up_) : y;
}

void Projection::add_adapter(std::int64_t rank) {
  const auto make = [&](const char* name, const rt::Shape& shape, const nn::Initializer& initializer) {
    Tensor adapter = parameter(name, shape, initializer);
    const rt::NoGrad no_grad;
    initializer(adapter);  // a model that was built to be loaded skips its initialisers
    return adapter;
  };
  const double bound = 1 / std::sqrt(static_cast<double>(weight.size(1)));
  down_ = make("lora_down", {rank, weight.size(1)}, nn::init::uniform(-bound, bound));
  up_ = make("lora_up", {weight.size(0), rank}, nn::init::constant(0));  // so training starts from the plain layer
}

Tensor Projection::merged_weight() const {
  return down_.defined() ? weight.to(rt::f32) + rt::matmul(up_.to(rt::f32), down_.to(rt::f32)) : weight;
}

Tensor LanguageModel::make_head(const Tensor& token_table, bool tied) {
  const char* name = "lm_head.weight";
  return tied ? tie(name, token_table) : parameter(name, token_table.shape(), nn::init::normal());
}

Tensor split_heads(const Tensor& x, std::int64_t head_size) { return x.unflatten(-1, {-1, head_size}).transpose(1, 2); }

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Pass& pass, rt::AttentionOptions options) {
  options.causal = true;
  nn::KVCache::Entry seen{k, v};
  if (pass.cache != nullptr) {
    seen = pass.cache->append(pass.layer, k, v);
    options.query_start = pass.cache->query_start();
  }
  return rt::attention(q, seen.keys, seen.values, options).transpose(1, 2).flatten(2);
}

}  // namespace llm
