// The cases behind docs/performance.md.

#include "catalogue.hpp"

namespace tool {
namespace {

using namespace retape;
using Specs = std::vector<Spec>;

const compare::Settings::value_type kCausal{"causal", std::nullopt};

Specs attention_grid() {
  Specs specs{{"attention", {4, 4, 4096, 64}, bf16},
              {"attention", {32, 32, 128, 64}, bf16},
              {"attention", {64, 6, 256, 64}, bf16, {kCausal}},
              {"attention", {16, 12, 1024, 64}, bf16, {kCausal}},
              {"attention", {8, 9, 2048, 64}, bf16, {kCausal, {"kv_heads", 3}}}};
  for (const std::int64_t dim : {64, 128})
    for (const std::int64_t length : {1024, 4096, 16384}) {
      const Shape shape{16384 / length, 2048 / dim, length, dim};
      specs.insert(specs.end(), {{"attention", shape, bf16}, {"attention", shape, bf16, {kCausal}}});
    }
  return specs;
}

Specs attention_other() {
  return {{"attention", {4, 4, 4096, 64}, f32},
          {"attention", {4, 16, 4096, 64}, bf16, {kCausal, {"dropout", 0.1}}},
          {"attention", {4, 16, 4096, 64}, bf16, {kCausal, {"window", 256}}},
          {"attention", {4, 16, 4096, 64}, bf16, {kCausal, {"documents", 512}}},
          {"attention", {1, 32, 1, 128}, bf16, {{"kv_heads", 8}, {"kv_length", 8192}}, false},
          {"attention", {32, 32, 1, 128}, bf16, {{"kv_heads", 8}, {"kv_length", 8192}}, false}};
}

Specs rows() {
  Specs specs;
  for (const char* op : {"softmax", "rms_norm", "layer_norm"})
    specs.insert(specs.end(), {{op, {1024, 1024}, f32},
                               {op, {1024, 8192}, f32},
                               {op, {16384, 768}, bf16},
                               {op, {32768, 4096}, bf16},
                               {op, {8192, 32768}, bf16},
                               {op, {2048, 131072}, bf16}});
  return specs;
}

/// At GPT-2's sizes.
Specs new_ops() {
  return {{"cross_entropy", {16384, 50304}, bf16}, {"linear_cross_entropy", {16384, 768}, bf16, {{"classes", 50304}}},
          {"add_rms_norm", {16384, 768}, bf16},    {"add_layer_norm", {16384, 768}, bf16},
          {"swiglu", {16384, 3072}, bf16},         {"bias_gelu", {16384, 3072}, bf16, {{"tanh", std::nullopt}}},
          {"rope", {16, 12, 1024, 64}, bf16}};
}

Specs xn() {
  return {{"attention", {32, 32, 128, 64}, bf16},
          {"matmul", {32, 2048}, bf16, {{"columns", 11264}}, false},
          {"matmul", {32, 1, 2048}, bf16, {{"columns", 11264}}, false}};
}

Specs primitives() {
  Specs specs;
  for (const DType dtype : {f32, bf16})
    for (const Op& op : catalogue())
      if (op.family == Family::primitive) specs.push_back({op.name, op.gpu_shape, dtype, {}, false});
  return specs;
}

Specs nnop() {
  return {{"attention", {4, 4, 4096, 64}},
          {"softmax", {1024, 8192}},
          {"rms_norm", {1024, 1024}},
          {"layer_norm", {1024, 1024}}};
}

Specs cpu() {
  return {{"attention", {1, 4, 2048, 64}, f32, {kCausal}},
          {"softmax", {1024, 1024}},
          {"rms_norm", {1024, 1024}},
          {"layer_norm", {1024, 1024}}};
}

const std::map<std::string, Specs (*)()> kSuites{{"attention-grid", attention_grid},
                                                 {"attention-other", attention_other},
                                                 {"rows", rows},
                                                 {"new-ops", new_ops},
                                                 {"xn", xn},
                                                 {"primitives", primitives},
                                                 {"nnop", nnop},
                                                 {"cpu", cpu}};

}  // namespace

std::vector<std::string> suite_names() {
  std::vector<std::string> names;
  for (const auto& entry : kSuites) names.push_back(entry.first);
  return names;
}

std::vector<Spec> suite(const std::string& name) { return kSuites.at(name)(); }

}  // namespace tool
