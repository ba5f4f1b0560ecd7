// Whole models, written plainly, must train alike whether they run eagerly, fused or captured.

#include <cstdint>
#include <retape/retape.hpp>
#include <string>
#include <vector>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

/// Each gives a loss for images [batch, 4, 8, 8], which it may read as [batch, 16 tokens, 16 features].
struct Model : nn::Module {
  using Module::Module;
  virtual Tensor loss(const Tensor& images) const = 0;
  static Tensor tokens(const Tensor& images) { return images.reshape({-1, 16, 16}); }
};

struct UNet : Model {
  using Model::Model;
  nn::Conv2d in{this, "in", 4, 16, 3, {.padding = 1}}, down{this, "down", 16, 16, 3, {.padding = 1}};
  nn::GroupNorm group{this, "group", 4, 16};
  nn::BatchNorm batch{this, "batch", 16};
  nn::Linear time{this, "time", 8, 32};
  nn::ConvTranspose2d up{this, "up", 16, 8, 2, {.stride = 2}};
  nn::Conv2d out{this, "out", 40, 4, 1};

  Tensor loss(const Tensor& x) const override {
    const Tensor noise = randn_like(x), t = rand({x.size(0), 1}, x.options());
    const Tensor angles = t * arange(4, x.options());
    const auto film = time(cat({sin(angles), cos(angles)}, 1)).reshape({-1, 32, 1, 1}).chunk<2>(1);
    const Tensor skip = silu(group(in(lerp(x, noise, t.reshape({-1, 1, 1, 1})))) * (1 + film[0]) + film[1]);
    Tensor low = max_pool2d(skip, 2);
    low += leaky_relu(batch(down(low)));
    low = low * sigmoid(adaptive_avg_pool2d(low, 1));
    const Tensor wide = interpolate(low, {.scale_factor = 2, .mode = Interpolation::bilinear});
    return mse_loss(out(cat({skip, up(low), wide}, 1)), noise);
  }
};

struct ViT : Model {
  using Model::Model;
  nn::Conv2d patches{this, "patches", 4, 16, 2, {.stride = 2}};
  const Tensor start = parameter("start", {1, 1, 16}, nn::init::normal());
  nn::LayerNorm first{this, "first", 16}, second{this, "second", 16};
  nn::MultiheadAttention mix{this, "mix", 16, 2};
  nn::Linear up{this, "up", 16, 32}, down{this, "down", 32, 16}, head{this, "head", 16, 4};
  const nn::HookHandle hook =
      up.add_hook([](const Tensor& /*input*/, const Tensor& y) { return y - y.mean(-1, {true}); });

  Tensor loss(const Tensor& x) const override {
    Tensor h = cat({start.expand({x.size(0), 1, 16}), patches(x).flatten(2).transpose(1, 2)}, 1);
    h += mix(first(h));
    h = h + recompute([this](const Tensor& y) { return down(dropout(gelu(up(second(y))), 0.25)); }, h);
    return cross_entropy(head(h.select(1, 0)), argmax(x.flatten(2).select(2, 0), 1), {.label_smoothing = 0.1});
  }
};

struct Recurrent : Model {
  using Model::Model;
  nn::Embedding words{this, "words", 16, 8};
  nn::GRU encoder{this, "encoder", 8, 6, {.bidirectional = true}};
  nn::LSTM decoder{this, "decoder", 12, 16};

  Tensor loss(const Tensor& x) const override {
    const Tensor ids = argmax(tokens(x), -1).slice(1, 0, 4);
    return nll_loss(log_softmax(decoder(encoder(words(ids)).output).output), roll(ids, 1, 1), {.ignore_index = 3});
  }
};

struct Vae : Model {
  using Model::Model;
  nn::Conv2d encode{this, "encode", 4, 16, 3, {.stride = 2, .padding = 1}}, decode{this, "decode", 8, 16, 1};

  Tensor loss(const Tensor& x) const override {
    const auto code = encode(x).chunk<2>(1);
    const Tensor z = code[0] + exp(0.5 * code[1]) * randn_like(code[0]);
    const Tensor divergence = -0.5 * mean(1 + code[1] - square(code[0]) - exp(code[1]));
    return binary_cross_entropy_with_logits(pixel_shuffle(elu(decode(z)), 2), (x > 0).to(x.dtype())) + divergence;
  }
};

struct Experts : Model {
  using Model::Model;
  nn::RMSNorm scale{this, "scale", 16};
  nn::Linear router{this, "router", 16, 4};
  const Tensor experts = parameter("experts", {4, 16, 16}, nn::init::normal());

  Tensor loss(const Tensor& x) const override {
    const Tensor h = scale(x.reshape({-1, 16})), logits = router(h), shares = softmax(logits);
    const auto [top, chosen] = topk(shares, 2);
    const Tensor gates = scatter(zeros_like(shares), 1, chosen, top / top.sum(-1, {true}));
    const Tensor y = einsum("te,eto->to", {gates, tanh(einsum("ti,eio->eto", {h, experts}))});
    const Tensor load = one_hot(chosen, 4).to(shares.dtype()).mean({0, 1});
    return huber_loss(y, h) + sum(load * shares.mean(0)) + 0.01 * mean(square(logsumexp(logits, -1)));
  }
};

struct Pinn : Model {
  using Model::Model;
  nn::Linear in{this, "in", 2, 16}, out{this, "out", 16, 1};

  Tensor loss(const Tensor& x) const override {
    const Tensor points = x.reshape({-1, 2}).clone().requires_grad_(), u = out(tanh(in(points)));
    const Tensor slope = gradients({sum(u)}, {points}, {}, {.create_graph = true})[0];
    const Tensor bend = gradients({sum(slope.select(1, 0))}, {points}, {}, {.create_graph = true})[0];
    return mean(square(slope.select(1, 1) + u.squeeze(1) * slope.select(1, 0) - bend.select(1, 0))) + mean(u * u);
  }
};

struct Critic : Model {
  using Model::Model;
  nn::Conv2d in{this, "in", 4, 8, 3, {.padding = 1}};
  nn::InstanceNorm scale{this, "scale", 8, {.affine = true}};
  nn::Linear out{this, "out", 128, 1};

  Tensor score(const Tensor& x) const { return out(avg_pool2d(softplus(scale(in(x))), 2).flatten(1)); }
  Tensor loss(const Tensor& x) const override {
    const Tensor fake = randn_like(x), between = lerp(x, fake, 0.3).requires_grad_();
    const Tensor slope = gradients({sum(score(between))}, {between}, {}, {.create_graph = true})[0];
    return mean(score(fake) - score(x)) + mean(square(norm(slope.flatten(1), 2, 1) - 1));
  }
};

struct GraphAttention : Model {
  using Model::Model;
  nn::Linear message{this, "message", 16, 8}, weigh{this, "weigh", 16, 1};

  Tensor loss(const Tensor& x) const override {
    const Tensor h = message(x.reshape({-1, 16})), edges = arange(3 * h.size(0), x.device());
    const Tensor from = floor_divide(edges, 3), to = remainder(edges * edges, h.size(0));
    const Tensor sent = index_select(h, 0, from);
    const Tensor weight = exp(leaky_relu(weigh(cat({sent, index_select(h, 0, to)}, 1)), 0.2));
    const Tensor total = index_add(zeros({h.size(0), 1}, weight.options()), 0, to, weight);
    const Tensor y = index_add(zeros_like(h), 0, to, (sent * weight / index_select(total, 0, to)).to(h.dtype()));
    return mean(1 - cosine_similarity(y + h, flip(h, {0})));
  }
};

struct Scan : Model {
  using Model::Model;
  nn::Conv1d local{this, "local", 16, 16, 3, {.padding = 2, .groups = 16}};
  nn::Linear select{this, "select", 16, 24};
  const Tensor decay = parameter("decay", {16, 4}, nn::init::normal());

  Tensor loss(const Tensor& images) const override {
    const Tensor x = tokens(images).slice(1, 0, 5);
    const Tensor u = silu(local(x.transpose(1, 2)).slice(2, 0, 5)).transpose(1, 2), s = select(u);
    const Tensor dt = softplus(s.slice(2, 0, 16)).unsqueeze(-1), kept = exp(-exp(decay) * dt);
    const Tensor added = dt * u.unsqueeze(-1) * s.slice(2, 16, 20).unsqueeze(2);
    Tensor state = zeros({x.size(0), 16, 4}, kept.options());
    std::vector<Tensor> outputs;
    for (int t = 0; t < 5; ++t) {
      state = kept.select(1, t) * state + added.select(1, t);
      outputs.push_back(sum(state * s.slice(2, 20, 24).select(1, t).unsqueeze(1), -1));
    }
    return mse_loss(stack(outputs, 1) * silu(x), cumsum(x, 1));
  }
};

enum class Way : std::uint8_t { eager, fused, captured };

/// The losses of a few steps, and then the weights, the buffers and their moving averages.
template <class M>
std::vector<Tensor> train(Way way) {
  manual_seed(1);
  M model(nn::ModuleOptions{.device = device()});
  nn::SGD optimizer(model.parameters(), {.lr = 0.05, .momentum = 0.9, .max_grad_norm = 1});
  nn::WeightAverage average(model, 0.5);
  const auto step = [&](const Tensor& images) {
    const FuseAll fuse(way != Way::eager);
    optimizer.zero_grad();
    const Tensor loss = model.loss(images);
    loss.backward();
    optimizer.step();
    average.update();
    return loss.detach();
  };
  CapturedStep captured = capture(device(), step);
  std::vector<Tensor> results;
  for (int i = 0; i < 4; ++i) {
    const Tensor images = randn({3, 4, 8, 8}, device());
    results.push_back(way == Way::captured ? captured(images) : step(images));
  }
  for (const nn::StateDict& state : {model.state_dict(), average.state_dict()})
    for (const auto& entry : state) results.push_back(entry.second);
  return results;
}

template <class M>
void check_training(const std::string& name, double tolerance = 1e-4) {
  const std::vector<Tensor> eager = train<M>(Way::eager);
  for (const Way way : {Way::fused, Way::captured}) {
    const std::vector<Tensor> other = train<M>(way);
    for (std::size_t i = 0; i < eager.size(); ++i) {
      INFO(name << (way == Way::fused ? ", fused" : ", captured") << ", result " << i);
      CHECK(close(other[i], eager[i], tolerance));
    }
  }
}

// They are [large] because an emulated GPU would take minutes to compile their kernels.
TEST_CASE("models train alike eagerly, fused and captured", "[device][large]") {
  check_training<UNet>("U-Net");
  check_training<ViT>("ViT");
  check_training<Recurrent>("GRU and LSTM");
  check_training<Vae>("VAE");
  check_training<Experts>("mixture of experts");
  check_training<Pinn>("PINN");
  check_training<Critic>("critic with a gradient penalty");
  check_training<GraphAttention>("graph attention");
  check_training<Scan>("selective scan");
}

TEST_CASE("under Deterministic, models train to the same bits", "[device][large]") {
  const Deterministic deterministic;
  check_training<UNet>("U-Net", 0);
  check_training<ViT>("ViT", 0);
}

}  // namespace
}  // namespace retape::test
