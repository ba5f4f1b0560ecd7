#pragma once

#include <cstdint>
#include <retape/nn/module.hpp>
#include <retape/ops/norm.hpp>
#include <string_view>

namespace retape::nn {

struct LinearOptions {
  bool bias = true;
  /// By default both are uniform within 1 / sqrt(in_features), as in PyTorch.
  Initializer weight_init{};
  Initializer bias_init{};
};

class Linear : public Module {
 public:
  Linear(Module* parent, std::string_view name, std::int64_t in_features, std::int64_t out_features,
         const LinearOptions& options = {});
  /// A layer without bias that shares another module's weight.
  Linear(Module* parent, std::string_view name, const Tensor& tied_weight);
  Tensor operator()(const Tensor& x) const;

  const Tensor weight;  // [out_features, in_features]
  const Tensor bias;    // undefined if there is none
};

struct EmbeddingOptions {
  Initializer weight_init = init::normal();
};

class Embedding : public Module {
 public:
  Embedding(Module* parent, std::string_view name, std::int64_t entries, std::int64_t width,
            const EmbeddingOptions& options = {});
  Tensor operator()(const Tensor& ids) const;

  const Tensor weight;  // [entries, width]
};

struct LayerNormOptions {
  double eps = 1e-5;
  bool bias = true;
};

class LayerNorm : public Module {
 public:
  LayerNorm(Module* parent, std::string_view name, std::int64_t width, const LayerNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  /// The norm of x + residual, and that sum, in one pass.
  AddNormResult operator()(const Tensor& x, const Tensor& residual) const;

  const Tensor weight;
  const Tensor bias;
  const double eps;
};

struct RMSNormOptions {
  double eps = 1e-6;
};

class RMSNorm : public Module {
 public:
  RMSNorm(Module* parent, std::string_view name, std::int64_t width, const RMSNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  /// The norm of x + residual, and that sum, in one pass.
  AddNormResult operator()(const Tensor& x, const Tensor& residual) const;

  const Tensor weight;
  const double eps;
};

/// Does nothing in eval mode.
class Dropout : public Module {
 public:
  Dropout(Module* parent, std::string_view name, double p);
  Tensor operator()(const Tensor& x) const;

  const double p;
};

}  // namespace retape::nn
