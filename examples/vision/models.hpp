#pragma once

// Three classifiers from images [batch, 1, 28, 28] to logits [batch, 10].

#include <retape/retape.hpp>

namespace vision {

namespace rt = retape;
namespace nn = retape::nn;
using rt::Tensor;

inline constexpr std::int64_t kSide = 28, kClasses = 10;

struct Classifier : nn::Module {
  using Module::Module;
  virtual Tensor operator()(const Tensor& images) const = 0;
};

struct Mlp : Classifier {
  using Classifier::Classifier;
  nn::Linear first{this, "first", kSide* kSide, 512};
  nn::Linear second{this, "second", 512, 256};
  nn::Dropout drop{this, "drop", 0.2};
  nn::Linear head{this, "head", 256, kClasses};

  Tensor operator()(const Tensor& images) const override {
    const Tensor x = drop(rt::relu(first(images.flatten(1))));
    return head(drop(rt::relu(second(x))));
  }
};

struct Cnn : Classifier {
  using Classifier::Classifier;
  nn::Conv2d conv1{this, "conv1", 1, 32, 3, {.padding = 1, .bias = false}};
  nn::BatchNorm norm1{this, "norm1", 32};
  nn::Conv2d conv2{this, "conv2", 32, 64, 3, {.padding = 1, .bias = false}};
  nn::BatchNorm norm2{this, "norm2", 64};
  nn::Linear hidden{this, "hidden", 64 * (kSide / 4) * (kSide / 4), 256};
  nn::Dropout drop{this, "drop", 0.25};
  nn::Linear head{this, "head", 256, kClasses};

  Tensor operator()(const Tensor& images) const override {
    Tensor x = rt::relu(rt::max_pool2d(norm1(conv1(images)), 2));
    x = rt::relu(rt::max_pool2d(norm2(conv2(x)), 2));
    return head(drop(rt::relu(hidden(x.flatten(1)))));
  }
};

struct Vit : Classifier {
  static constexpr std::int64_t kPatch = 7, kPatches = (kSide / kPatch) * (kSide / kPatch), kWidth = 64, kHeads = 2;

  struct Block : nn::Module {
    using Module::Module;
    nn::LayerNorm norm1{this, "norm1", kWidth};
    nn::Linear qkv{this, "qkv", kWidth, 3 * kWidth};
    nn::Linear out{this, "out", kWidth, kWidth};
    nn::LayerNorm norm2{this, "norm2", kWidth};
    nn::Linear up{this, "up", kWidth, 2 * kWidth};
    nn::Linear down{this, "down", 2 * kWidth, kWidth};

    Tensor operator()(Tensor x) const {
      auto [q, k, v] = qkv(norm1(x)).unflatten(-1, {3 * kHeads, -1}).transpose(1, 2).chunk<3>(1);
      x = x + out(rt::attention(q, k, v).transpose(1, 2).flatten(2));
      return x + down(rt::gelu(up(norm2(x))));
    }
  };

  using Classifier::Classifier;
  nn::Conv2d patches{this, "patches", 1, kWidth, kPatch, {.stride = kPatch}};
  const Tensor positions = parameter("positions", {kPatches, kWidth}, nn::init::normal(0, 0.2));
  nn::List<Block> blocks{this, "blocks", 4};
  nn::LayerNorm norm{this, "norm", kWidth};
  nn::Linear head{this, "head", kWidth, kClasses};

  Tensor operator()(const Tensor& images) const override {
    Tensor x = patches(images).flatten(2).transpose(1, 2) + positions;
    for (const Block& block : blocks) x = block(x);
    return head(rt::mean(norm(x), 1));
  }
};

}  // namespace vision
