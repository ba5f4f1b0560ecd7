#pragma once

// What GPT-2 and Llama share. Modules are named as in Hugging Face's files.

#include <cstdint>
#include <memory>
#include <retape/retape.hpp>
#include <string>
#include <vector>

namespace llm {

namespace rt = retape;
namespace nn = retape::nn;
using rt::Tensor;

class Settings;

/// A linear layer that can take a LoRA adapter: a trainable product of two thin matrices, added to its weight.
class Projection : public nn::Linear {
 public:
  using Linear::Linear;
  Tensor operator()(const Tensor& x) const;

  void add_adapter(std::int64_t rank);
  /// The weight of the plain layer that computes the same. With an adapter it is f32, so that none of it is lost.
  Tensor merged_weight() const;

 private:
  Tensor down_, up_;
};

/// What the programs need to know of a model's configuration.
struct Dimensions {
  std::int64_t vocabulary, context, layers, width, heads, kv_heads, head_size;
};

/// Where a forward pass keeps its keys and values. Training has no cache.
struct Pass {
  nn::KVCache* cache = nullptr;
  std::int64_t layer = 0;
};

class LanguageModel : public nn::Module {
 public:
  LanguageModel(const Dimensions& dimensions, const nn::ModuleOptions& options)
      : Module(options), dimensions(dimensions) {}

  /// The final states, [batch, length, width], of i64 ids [batch, length] that follow what the cache holds.
  virtual Tensor operator()(const Tensor& ids, nn::KVCache* cache = nullptr) const = 0;
  /// [vocabulary, width]: turns states into logits.
  virtual const Tensor& head() const = 0;
  virtual std::vector<Projection*> projections() = 0;

  /// The parameter that a file's tensor is for; empty for the tables that older files carry.
  virtual std::string parameter_name(const std::string& stored_name) const = 0;
  /// Whether files hold the projections' weights as [in, out].
  virtual bool stores_transposed() const { return false; }

  const Dimensions dimensions;

 protected:
  /// Registers "lm_head.weight", which is the token table itself if they are tied.
  Tensor make_head(const Tensor& token_table, bool tied);
};

std::unique_ptr<LanguageModel> make_gpt2(const Settings& config, const nn::ModuleOptions& options);
std::unique_ptr<LanguageModel> make_llama(const Settings& config, const nn::ModuleOptions& options);

/// [batch, length, heads * head_size] to [batch, heads, length, head_size].
Tensor split_heads(const Tensor& x, std::int64_t head_size);
/// Causal attention over the cache and the new keys, with the heads joined again.
Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Pass& pass, rt::AttentionOptions options);

/// The residual stream. A block's output waits in `update`, for the next norm to add it in the same pass over memory.
struct Residual {
  Tensor sum;
  Tensor update{};

  template <class Norm>
  Tensor normed(const Norm& norm) {
    if (!update.defined()) return norm(sum);
    const rt::AddNormResult result = norm(update, sum);
    *this = {result.sum};
    return result.normed;
  }
};

}  // namespace llm
