#pragma once

#include <unistd.h>

#include <filesystem>
#include <retape/retape.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {

struct ScratchFile {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("retape-nn-" + std::to_string(getpid()) + ".safetensors");
  ~ScratchFile() { unlink(path.c_str()); }
};

struct SmallBlock : nn::Module {
  using Module::Module;
  nn::LayerNorm norm{this, "norm", 16};
  nn::Linear qkv{this, "qkv", 16, 48};
  nn::Dropout dropout{this, "dropout", 0.25};

  Tensor operator()(const Tensor& x) const {
    const auto [q, k, v] = qkv(norm(x)).unflatten(-1, {6, -1}).transpose(1, 2).chunk<3>(1);
    return x + dropout(attention(q, k, v, {.causal = true}).transpose(1, 2).flatten(2));
  }
};

/// Has every kind of member: a list, a tie, a buffer and dropout.
struct SmallModel : nn::Module {
  explicit SmallModel(DType dtype = f32) : Module({.dtype = dtype, .device = device()}) {}
  nn::Embedding tokens{this, "tokens", 8, 16, {nn::init::normal(0, 0.3)}};
  nn::List<SmallBlock> blocks{this, "blocks", 2};
  nn::RMSNorm norm{this, "norm", 16};
  nn::Linear head{this, "head", tokens.weight};
  const Tensor calls = buffer("calls", zeros({}));

  Tensor loss(const Tensor& windows) const {
    Tensor x = tokens(windows.slice(1, 0, 5));
    for (const SmallBlock& block : blocks) x = block(x);
    return cross_entropy(head(norm(x)), windows.slice(1, 1, 6));
  }
};

struct SmallRun {
  explicit SmallRun(DType dtype = f32) : model(dtype) {}
  SmallModel model;
  nn::AdamW optimizer{model.parameters(), {.lr = 0.01, .max_grad_norm = 1, .schedule = {2, 10}}};

  void step() {
    optimizer.zero_grad();
    model.loss(randint(0, 8, {3, 6}, {.device = model.options().device})).backward();
    optimizer.step();
  }
};

inline nn::StateDict copy_of(nn::StateDict state) {
  for (auto& [name, tensor] : state) tensor = tensor.detach().clone();
  return state;
}

inline Verdict identical(const nn::StateDict& actual, const nn::StateDict& expected) {
  if (actual.size() != expected.size()) return {"the counts differ"};
  for (const auto& [name, tensor] : expected)
    if (const Verdict verdict = identical(actual.at(name), tensor); !verdict) return {name + ": " + verdict.fault};
  return {};
}

}  // namespace retape::test
