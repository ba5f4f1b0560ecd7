#pragma once

// GPT-2's architecture: pre-norm blocks, learned positions, and a head tied to the token embedding.

#include <cmath>
#include <cstdint>
#include <retape/retape.hpp>

namespace gpt {

namespace rt = retape;
namespace nn = retape::nn;
using rt::Tensor;

struct Config {
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t width = 0;
  std::int64_t context = 0;
  std::int64_t vocab_size = 0;
  double dropout = 0;
};

inline constexpr double kDeviation = 0.02;

inline nn::LinearOptions normal_weights(double deviation) {
  return {.weight_init = nn::init::normal(0, deviation), .bias_init = nn::init::constant(0)};
}

/// The residual stream is x + branch. The next norm does that addition, which saves a pass over memory.
struct Stream {
  Tensor x;
  Tensor branch{};

  rt::AddNormResult through(const nn::LayerNorm& norm) const {
    return branch.defined() ? norm(branch, x) : rt::AddNormResult{norm(x), x};
  }
};

struct Block : nn::Module {
  Block(Module* parent, std::string_view name, const Config& config) : Module(parent, name), config(config) {}

  const Config config;
  /// Layers that write to the stream start smaller, so that its size does not grow with the depth.
  const double output_deviation = kDeviation / std::sqrt(2 * config.layers);

  nn::LayerNorm norm1{this, "norm1", config.width};
  nn::Linear qkv{this, "qkv", config.width, 3 * config.width, normal_weights(kDeviation)};
  nn::Linear out{this, "out", config.width, config.width, normal_weights(output_deviation)};
  nn::LayerNorm norm2{this, "norm2", config.width};
  nn::Linear up{this, "up", config.width, 4 * config.width, normal_weights(kDeviation)};
  nn::Linear down{this, "down", 4 * config.width, config.width, normal_weights(output_deviation)};
  nn::Dropout dropout{this, "dropout", config.dropout};

  Tensor attend(const Tensor& x) const {
    const auto [q, k, v] = qkv(x).unflatten(-1, {3 * config.heads, -1}).transpose(1, 2).chunk<3>(1);
    const Tensor mixed = rt::attention(q, k, v, {.causal = true, .dropout = is_training() ? config.dropout : 0});
    return dropout(out(mixed.transpose(1, 2).flatten(2)));
  }

  Tensor feed_forward(const Tensor& x) const {
    const Tensor hidden = rt::bias_gelu(rt::linear(x, up.weight), up.bias, {.tanh = true});
    return dropout(down(hidden));
  }

  Stream operator()(const Stream& stream) const {
    const auto scope = enter();
    const auto [normed1, x1] = stream.through(norm1);
    const auto [normed2, x2] = norm2(attend(normed1), x1);
    return {x2, feed_forward(normed2)};
  }
};

struct Model : nn::Module {
  Model(const Config& config, const nn::ModuleOptions& options) : Module(options), config(config) {}

  const Config config;
  nn::Embedding tokens{this, "tokens", config.vocab_size, config.width, {nn::init::normal(0, kDeviation)}};
  nn::Embedding positions{this, "positions", config.context, config.width, {nn::init::normal(0, kDeviation)}};
  nn::Dropout dropout{this, "dropout", config.dropout};
  nn::List<Block> blocks{this, "blocks", config.layers, config};
  nn::LayerNorm norm{this, "norm", config.width};

  /// [batch, length] ids to [batch, length, width].
  Tensor features(const Tensor& ids) const {
    Stream stream{dropout(tokens(ids) + positions.weight.slice(0, 0, ids.size(1)))};
    for (const Block& block : blocks) stream = block(stream);
    return stream.through(norm).normed;
  }

  /// The mean loss of predicting each token of [batch, length] windows from those before it.
  /// The fused head never holds all the logits, which would be a large part of the step's memory.
  Tensor loss(const Tensor& windows) const {
    const std::int64_t length = windows.size(1);
    return rt::linear_cross_entropy(features(windows.slice(1, 0, length - 1)), tokens.weight,
                                    windows.slice(1, 1, length));
  }

  Tensor next_token_logits(const Tensor& ids) const { return rt::linear(features(ids).select(1, -1), tokens.weight); }
};

}  // namespace gpt
