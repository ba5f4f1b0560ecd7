#include <algorithm>
#include <cmath>
#include <numbers>

#include "llm/model.hpp"
#include "llm/settings.hpp"

namespace llm {
namespace {

/// The angle by which each pair of a head's elements turns from one position to the next.
std::vector<float> rope_frequencies(const Settings& file, const Dimensions& dimensions) {
  // Version 5 of transformers moved rope_theta and rope_scaling into rope_parameters.
  const Settings rope = file.section(file.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  rope.allow(type_key, {"default", "linear", "llama3"});
  for (const Settings* place : {&file, &rope}) place->allow("partial_rotary_factor", {1});
  const std::string type = rope.text(type_key, "default");
  const double theta = rope.number("rope_theta", file.number("rope_theta", 10000, 1, 1e30), 1, 1e30);

  // How far a frequency is slowed down for a longer context: llama3 spares those that turn often within the old one.
  const auto slowing = [&](double frequency) {
    const double factor = type == "default" ? 1 : rope.number("factor", 0, 1e-3, 1e9);
    if (type != "llama3") return 1 / factor;
    const double low = rope.number("low_freq_factor", 0, 1e-3, 1e9);
    const double high = rope.number("high_freq_factor", 0, low * (1 + 1e-9), 1e9);
    const auto trained = static_cast<double>(rope.size("original_max_position_embeddings", dimensions.context));
    const double turns = trained * frequency / (2 * std::numbers::pi);
    return std::lerp(1 / factor, 1.0, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  };
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < dimensions.head_size; i += 2) {
    const double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(dimensions.head_size));
    frequencies.push_back(static_cast<float>(frequency * slowing(frequency)));
  }
  return frequencies;
}

struct Config : Dimensions {
  explicit Config(const Settings& file) : Dimensions{} {
    vocabulary = file.size("vocab_size", 32000);
    context = file.size("max_position_embeddings", 2048);
    layers = file.size("num_hidden_layers", 32, 1024);
    width = file.size("hidden_size", 4096);
    heads = file.size("num_attention_heads", 32, width);
    kv_heads = file.size("num_key_value_heads", heads);
    if (heads % kv_heads != 0) file.fail("num_key_value_heads", "which does not divide num_attention_heads");
    head_size = file.size("head_dim", width / heads, 1024);
    inner = file.size("intermediate_size", 11008);
    eps = file.number("rms_norm_eps", 1e-6, 0, 1);
    attention_dropout = file.number("attention_dropout", 0, 0, 1);
    attention = {.bias = file.flag("attention_bias", false)};
    mlp = {.bias = file.flag("mlp_bias", false)};
    tied = file.flag("tie_word_embeddings", false);
    file.allow("hidden_act", {"silu", "swish"});
  }

  std::int64_t inner;
  double eps, attention_dropout;
  nn::LinearOptions attention, mlp;
  bool tied;
};

struct Block : nn::Module {
  Block(Module* parent, std::string_view name, const Config& config) : Module(parent, name), config(config) {}

  const Config config;
  nn::RMSNorm norm1{this, "input_layernorm", config.width, {.eps = config.eps}};
  Projection query{this, "self_attn.q_proj", config.width, config.heads* config.head_size, config.attention};
  Projection key{this, "self_attn.k_proj", config.width, config.kv_heads* config.head_size, config.attention};
  Projection value{this, "self_attn.v_proj", config.width, config.kv_heads* config.head_size, config.attention};
  Projection out{this, "self_attn.o_proj", config.heads* config.head_size, config.width, config.attention};
  nn::RMSNorm norm2{this, "post_attention_layernorm", config.width, {.eps = config.eps}};
  Projection gate{this, "mlp.gate_proj", config.width, config.inner, config.mlp};
  Projection up{this, "mlp.up_proj", config.width, config.inner, config.mlp};
  Projection down{this, "mlp.down_proj", config.inner, config.width, config.mlp};

  void operator()(Residual& x, const Pass& pass, const rt::RopeOptions& rope) const {
    const auto scope = enter();
    Tensor h = x.normed(norm1);
    const auto heads = [&](const Projection& projection) { return split_heads(projection(h), config.head_size); };
    const auto [q, k] = rt::rope(heads(query), heads(key), rope);
    x.update = out(attend(q, k, heads(value), pass, {.dropout = is_training() ? config.attention_dropout : 0}));
    h = x.normed(norm2);
    x.update = down(rt::swiglu(gate(h), up(h)));
  }
};

class Llama : public LanguageModel {
 public:
  Llama(const Config& config, const std::vector<float>& frequencies, const nn::ModuleOptions& options)
      : LanguageModel(config, options), config_(config), frequencies_(rt::tensor(frequencies).to(options.device)) {}

  Tensor operator()(const Tensor& ids, nn::KVCache* cache) const override {
    rt::RopeOptions rope{.frequencies = frequencies_};
    if (cache != nullptr) rope.offsets = cache->advance(ids.size(1)).slice(0, 0, 1);
    Residual x{tokens_(ids)};
    for (Pass pass{cache}; pass.layer < config_.layers; ++pass.layer) blocks_[pass.layer](x, pass, rope);
    return x.normed(norm_);
  }

  const Tensor& head() const override { return head_; }

  std::vector<Projection*> projections() override {
    std::vector<Projection*> all;
    for (Block& b : blocks_) all.insert(all.end(), {&b.query, &b.key, &b.value, &b.out, &b.gate, &b.up, &b.down});
    return all;
  }

  std::string parameter_name(const std::string& stored) const override {
    if (stored.ends_with(".rotary_emb.inv_freq")) return {};
    return stored.starts_with("model.") || stored == "lm_head.weight" ? stored : "model." + stored;
  }

 private:
  const Config config_;
  const Tensor frequencies_;
  nn::Embedding tokens_{this, "model.embed_tokens", config_.vocabulary, config_.width};
  nn::List<Block> blocks_{this, "model.layers", config_.layers, config_};
  nn::RMSNorm norm_{this, "model.norm", config_.width, {.eps = config_.eps}};
  const Tensor head_ = make_head(tokens_.weight, config_.tied);
};

}  // namespace

std::unique_ptr<LanguageModel> make_llama(const Settings& file, const nn::ModuleOptions& options) {
  const Config config(file);
  return std::make_unique<Llama>(config, rope_frequencies(file, config), options);
}

}  // namespace llm
