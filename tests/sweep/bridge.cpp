// What compare/peers/sweep.py loads to run retape in its own process, on PyTorch's inputs: the table of cases, and
// ops that take their options as numbers. Requests and replies are JSON.

#include <map>
#include <nlohmann/json.hpp>
#include <retape/autograd/tape.hpp>
#include <retape/compare/timing.hpp>
#include <retape/core/from_blob.hpp>
#include <retape/core/random.hpp>
#include <retape/core/raw.hpp>
#include <retape/fusion/fuse.hpp>
#include <retape/ops/ops.hpp>
#include <string>
#include <vector>

#include "support/cases.hpp"

namespace retape::test {
namespace {

using Json = nlohmann::json;
using Numbers = std::vector<std::int64_t>;

Tensor attend(const Tensors& x, const Numbers& n) {
  AttentionOptions options{.causal = n[0] != 0};
  if (x.size() > 3) (x[3].dtype() == boolean ? options.mask : options.bias) = x[3];
  return attention(x[0], x[1], x[2], options);
}

Tensor attend_variant(const Tensors& x, const Numbers& n) {
  return attention(x[0], x[1], x[2],
                   {.causal = true,
                    .window = n[0],
                    .dropout = static_cast<double>(n[2]) / 100,
                    .softcap = static_cast<double>(n[1]),
                    .sinks = x.size() > 3 ? x[3] : Tensor{}});
}

Tensors rotate(const Tensors& x, const Numbers& n) {
  const auto [q, k] = rope(x[0], x[1], {.interleaved = n[0] != 0});
  return {q, k};
}

#define DRAWN(...) [](const Tensors& x, [[maybe_unused]] const Numbers& n) { return outputs(__VA_ARGS__); }

/// compare/peers/sweep_draws.py and sweep_rarer_draws.py draw their arguments.
const std::map<std::string, Tensors (*)(const Tensors&, const Numbers&)> kDrawn{
    {"attention", DRAWN(attend(x, n))},
    {"softmax", DRAWN(softmax(x[0], static_cast<int>(n[0])))},
    {"rms_norm", DRAWN(rms_norm(x[0], x[1]))},
    {"layer_norm", DRAWN(layer_norm(x[0], x[1], x[2]))},
    {"cross_entropy", DRAWN(cross_entropy(x[0], x[1]))},
    {"linear", DRAWN(linear(x[0], x[1], x[2]))},
    {"matmul", DRAWN(matmul(x[0], x[1]))},
    {"conv2d", DRAWN(conv2d(x[0], x[1], {}, {.stride = n[0], .padding = n[1], .groups = n[2]}))},
    {"max_pool2d", DRAWN(max_pool2d(x[0], n[0], {.stride = n[1], .padding = n[2]}))},
    {"avg_pool2d", DRAWN(avg_pool2d(x[0], n[0], {.stride = n[1], .padding = n[2]}))},
    {"batch_norm", DRAWN(batch_norm(x[0], x[3].clone(), x[4].clone(), x[1], x[2], {.training = true}))},
    {"group_norm_silu", DRAWN(silu(group_norm(x[0], n[0], x[1], x[2])))},
    {"group_norm_silu_last",
     DRAWN(silu(group_norm(x[0].permute({0, 3, 1, 2}), n[0], x[1], x[2])).permute({0, 2, 3, 1}))},
    {"embedding", DRAWN(embedding(x[0], x[1]))},
    {"gather", DRAWN(gather(x[0], static_cast<int>(n[0]), x[1]))},
    {"scatter_add", DRAWN(scatter_add(x[0], static_cast<int>(n[0]), x[1], x[2]))},
    {"topk", DRAWN(topk(x[0], n[0]).values)},
    {"cumsum", DRAWN(cumsum(x[0], static_cast<int>(n[0])))},
    {"sum", DRAWN(sum(x[0], static_cast<int>(n[0])))},
    {"attention_variant", DRAWN(attend_variant(x, n))},
    {"rope", rotate},
    {"conv1d_with_bias", DRAWN(conv1d(x[0], x[1], x[2], {n[0], n[1], n[2], n[3]}))},
    {"conv2d_with_bias", DRAWN(conv2d(x[0], x[1], x[2], {n[0], n[1], n[2], n[3]}))},
    {"conv_transpose1d_with_bias", DRAWN(conv_transpose1d(x[0], x[1], x[2], {n[0], n[1]}))},
    {"conv_transpose2d_with_bias", DRAWN(conv_transpose2d(x[0], x[1], x[2], {n[0], n[1]}))},
    {"adaptive_avg_pool2d", DRAWN(adaptive_avg_pool2d(x[0], n[0]))},
    {"adaptive_max_pool2d", DRAWN(adaptive_max_pool2d(x[0], n[0]))},
    {"bilinear2d",
     DRAWN(interpolate(x[0], {.scale_factor = static_cast<double>(n[0]), .mode = Interpolation::bilinear}))},
    {"max_pool1d", DRAWN(max_pool1d(x[0], n[0]))},
    {"avg_pool1d", DRAWN(avg_pool1d(x[0], n[0]))},
    {"unfold", DRAWN(x[0].unfold(-1, n[0], n[0] / 2).contiguous())},
    {"einsum", DRAWN(einsum(std::string(n.begin(), n.end()), x))},
    {"dropout", DRAWN(dropout(x[0], static_cast<double>(n[0]) / 100))},
    {"linear_cross_entropy", DRAWN(linear_cross_entropy(x[0], x[1], x[2]))},
};

Tensor example_of(const Input& input, std::uint64_t seed) {
  manual_seed(seed);
  return input.make();
}

Json table() {
  Json cases = Json::array();
  for (const Case& entry : all_cases()) {
    Json inputs = Json::array();
    for (const Input& input : entry.inputs) {
      const Tensor x = example_of(input, 1);
      const std::vector<double> values = x.to(f64).to_vector<double>();
      inputs.push_back({{"shape", Numbers(x.shape().begin(), x.shape().end())},
                        {"dtype", to_string(x.dtype())},
                        {"values", values},
                        {"literal", values == example_of(input, 2).to(f64).to_vector<double>()},
                        {"differentiable", input.differentiable},
                        {"wide", input.at_least_f32}});
    }
    cases.push_back({{"name", entry.name}, {"torch", entry.torch}, {"inputs", inputs}});
  }
  return cases;
}

Function function_of(const Json& request) {
  const auto name = request.at("op").get<std::string>();
  if (!request.at("numbers").is_null())
    return [op = kDrawn.at(name), n = request.at("numbers").get<Numbers>()](const Tensors& x) { return op(x, n); };
  for (const Case& entry : all_cases())
    if (entry.name == name) return entry.function;
  throw ValueError("no case is named " + name);
}

Shape shape_of(const Json& sizes) {
  Shape shape;
  for (const Json& size : sizes) shape.push_back(size.get<std::int64_t>());
  return shape;
}

/// Null gives an undefined tensor.
Tensors tensors_of(const Json& list, Device device) {
  Tensors tensors;
  for (const Json& x : list) {
    Tensor& tensor = tensors.emplace_back();
    if (x.is_null()) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as numbers
    tensor = from_blob(reinterpret_cast<void*>(x.at("address").get<std::uintptr_t>()), shape_of(x.at("shape")),
                       parse_dtype(x.at("dtype").get<std::string>()),
                       {.strides = shape_of(x.at("strides")), .device = device});
    tensor.requires_grad_(x.at("differentiable").get<bool>());
  }
  return tensors;
}

/// Copies in retape's own memory, with the same strides. Fusion reads lent memory at once, as its owner may write to
/// it.
Tensors own_copies(Tensors tensors) {
  for (Tensor& x : tensors) {
    if (!x.defined() || x.numel() == 0) continue;
    std::int64_t extent = 1;
    for (int axis = 0; axis < x.rank(); ++axis) extent += (x.size(axis) - 1) * x.strides()[axis];
    const Tensor memory = detail::alias(x, {extent}, {1}, x.state().offset).clone();
    x = detail::alias(memory, x.shape(), x.strides(), 0).requires_grad_(x.requires_grad());
  }
  return tensors;
}

/// The outputs, and with `upstream` then the gradients of the differentiable inputs.
Tensors results_of(const Function& function, const Tensors& inputs, const Tensors& upstream) {
  const Fuse fuse(inputs.at(0).device().is_gpu());  // as in any captured step
  Tensors results = function(inputs), roots, seeds, sources;
  // In a model, other kernels read a result before backward, so the two passes cannot share a kernel. A loss can wait.
  for (const Tensor& result : results)
    if (result.rank() > 0) detail::view(result);
  for (std::size_t i = 0; i < upstream.size(); ++i) {
    if (!upstream[i].defined() || !results.at(i).requires_grad()) continue;
    roots.push_back(results[i]);
    seeds.push_back(upstream[i]);
  }
  for (const Tensor& x : inputs)
    if (x.requires_grad()) sources.push_back(x);
  if (!roots.empty()) {
    for (const Tensor& gradient : gradients(roots, sources, seeds)) results.push_back(gradient);
  }
  // Fusion would drop a result whose memory nobody asks for.
  for (const Tensor& result : results) detail::view(result);
  return results;
}

void copy_results(const Tensors& results, Tensors places) {
  if (results.size() != places.size()) throw ValueError("retape and PyTorch give different numbers of results");
  for (std::size_t i = 0; i < places.size(); ++i) {
    if (!results[i].defined()) continue;
    if (results[i].shape() != places[i].shape())
      throw ShapeError("a result has shape " + to_string(results[i].shape()));
    places[i].copy_(results[i].detach().to(places[i].dtype()));
  }
}

/// Writes the "results" if the request has a place for them, and otherwise times both passes.
Json run(const Json& request) {
  const Device device = request.at("gpu").get<bool>() ? Device::cuda() : Device::cpu();
  const Function function = function_of(request);
  std::vector<Tensors> sets;
  for (const Json& set : request.at("sets")) sets.push_back(own_copies(tensors_of(set, device)));
  Tensors upstream = own_copies(tensors_of(request.at("upstream"), device));
  const Tensors first = function(sets.at(0));  // retape's losses are f32 where PyTorch's have 16 bits
  for (std::size_t i = 0; i < upstream.size(); ++i)
    if (upstream[i].defined()) upstream[i] = upstream[i].to(first.at(i).dtype());

  const auto microseconds = [&](const Tensors& seeds) {
    compare::detail::Timer timer(device, sets.size(), [&](std::size_t set) { results_of(function, sets[set], seeds); });
    while (!timer.has_enough(request.at("seconds").get<double>())) timer.sample();
    return timer.microseconds().median;
  };
  Json times = Json::object();
  if (request.contains("results")) {
    copy_results(results_of(function, sets.at(0), upstream), tensors_of(request.at("results"), device));
    const NoGrad inference;
    results_of(function, sets[0], {});  // compiles the forward pass's kernels, while other workers may still run
  } else {
    if (!upstream.empty()) times["both"] = microseconds(upstream);
    const NoGrad inference;
    times["fwd"] = microseconds({});
  }
  device.synchronize();
  return {{"times", times}};
}

}  // namespace
}  // namespace retape::test

/// An empty request asks for the table. The reply lasts until the next call.
extern "C" [[gnu::visibility("default")]] const char* retape_sweep(const char* request) {
  using namespace retape::test;
  static std::string reply;
  try {
    reply = (*request == '\0' ? table() : run(Json::parse(request))).dump();
  } catch (const std::exception& error) {
    reply = Json{{"error", error.what()}}.dump();
  }
  return reply.c_str();
}
