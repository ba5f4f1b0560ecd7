#include <algorithm>
#include <cmath>
#include <iostream>

#include "common/report.hpp"
#include "llm/commands.hpp"
#include "llm/folder.hpp"

namespace llm {
namespace {

using Ids = std::vector<std::int64_t>;

/// Applies the temperature, then top-k, then top-p, as transformers does, and draws a token.
std::int64_t pick(const std::vector<float>& logits, const Sampling& sampling) {
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    throw rt::ValueError("the logits are not finite: the weights are damaged, or the model needs --dtype f32");
  }
  if (sampling.temperature == 0) return best - logits.begin();

  std::vector<std::pair<double, std::int64_t>> candidates;  // a weight, which is first a logit, and an id
  candidates.reserve(logits.size());
  for (const float logit : logits) candidates.emplace_back(logit, std::ssize(candidates));
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(candidates)) {
    std::ranges::partial_sort(candidates, candidates.begin() + sampling.top_k, std::greater());
    candidates.resize(sampling.top_k);
  }
  double total = 0;
  for (auto& [weight, id] : candidates) total += weight = std::exp((weight - *best) / sampling.temperature);
  if (sampling.top_p < 1) {
    // Tokens this light could not together make up the share that is cut off, so they need no sorting.
    const double light = (1 - sampling.top_p) * total / static_cast<double>(candidates.size());
    std::erase_if(candidates, [&](const auto& candidate) { return candidate.first < std::min(light, 1.0); });
    std::ranges::sort(candidates, std::greater());
    const double wanted = sampling.top_p * total;
    std::size_t kept = 0;
    for (total = 0; kept < candidates.size() && (kept == 0 || total < wanted); ++kept) total += candidates[kept].first;
    candidates.resize(kept);
  }
  double draw = rt::rand({}, {.dtype = rt::f64}).item<double>() * total;
  for (const auto& [weight, id] : candidates) {
    draw -= weight;
    if (draw < 0) return id;
  }
  return best - logits.begin();  // rounding left a little over
}

Tensor as_batch(const Ids& ids) { return rt::tensor(ids, {1, std::ssize(ids)}); }

/// Feeds tokens to a model that remembers them, and returns the logits of the next one.
class Decoder {
 public:
  Decoder(const LanguageModel& model, std::int64_t capacity)
      : model_(model),
        cache_({.layers = model.dimensions.layers,
                .heads = model.dimensions.kv_heads,
                .capacity = capacity,
                .head_size = model.dimensions.head_size,
                .dtype = model.options().dtype,
                .device = model.options().device}),
        step_(rt::capture(model.options().device, [this](const Tensor& ids) { return next_logits(ids); })) {
    // A step is recorded in its second call. Having that behind us keeps the text from stalling after it has begun.
    for (int call = 0; call < (model.options().device.is_gpu() ? 2 : 0); ++call) {
      feed({0});
      cache_.reset();
    }
  }

  std::vector<float> feed(const Ids& ids) { return step_(as_batch(ids)).to_vector<float>(); }

 private:
  Tensor next_logits(const Tensor& ids) { return rt::linear(model_(ids, &cache_).select(1, -1), model_.head()); }

  const LanguageModel& model_;
  nn::KVCache cache_;
  rt::CapturedStep step_;
};

struct Result {
  Ids ids{};
  double first_token_s = 0;
  double tokens_per_s = 0;  // after the first, unless that is the only one
};

Result stream(const LanguageModel& model, const rt::io::Tokenizer& tokenizer, const Ids& prompt, const Ids& end_tokens,
              const GenerateOptions& options) {
  const std::int64_t room = model.dimensions.context - std::ssize(prompt) + 1;  // the last token is never fed back
  const std::int64_t most = std::min(options.tokens, room);
  Decoder decoder(model, std::ssize(prompt) + most - 1);
  rt::io::Utf8Stream text;
  Result result;
  const examples::Stopwatch clock;
  while (std::ssize(result.ids) < most && !examples::interrupted()) {
    const std::int64_t id = pick(decoder.feed(result.ids.empty() ? prompt : Ids{result.ids.back()}), options.sampling);
    if (result.ids.empty()) result.first_token_s = clock.seconds();
    result.ids.push_back(id);
    if (std::ranges::count(end_tokens, id) > 0) break;
    // Some models pad their vocabulary with ids that stand for no text.
    if (id < tokenizer.vocab_size()) std::cout << text.push(tokenizer.decode({&id, 1})) << std::flush;
  }
  const auto count = static_cast<double>(result.ids.size());
  result.tokens_per_s = count > 1 ? (count - 1) / (clock.seconds() - result.first_token_s) : count / clock.seconds();
  std::cout << text.finish() << '\n' << std::flush;
  if (std::ssize(result.ids) == room && room < options.tokens) {
    examples::log("stopped at the end of the model's context of {} tokens", model.dimensions.context);
  }
  examples::log("{} tokens: the first after {:.2f} s, then {:.1f} a second", count, result.first_token_s,
                result.tokens_per_s);
  return result;
}

}  // namespace

void generate(const CommonOptions& common, const GenerateOptions& options) {
  const rt::Device device = examples::choose_device(common.device);
  const Folder folder(common.model);
  examples::Paths kept = model_files(common.model);
  kept.emplace_back(options.prompt_file);
  examples::check_outputs({common.json, options.logits}, kept);
  const rt::io::Tokenizer tokenizer = folder.tokenizer();
  const Ids end_tokens = folder.end_tokens();
  const std::string prompt = options.prompt_file.empty() ? options.prompt : rt::io::read_text(options.prompt_file);
  const Ids prompt_ids = tokenizer.encode(prompt);

  Result result;
  if (options.tokens > 0 || !options.logits.empty()) {
    if (prompt_ids.empty()) throw rt::ValueError("the prompt is empty; the model needs a token to go on from");
    const rt::DType usual = device.is_gpu() ? folder.dtype() : rt::f32;
    const auto model = folder.load({common.dtype.empty() ? usual : rt::parse_dtype(common.dtype), device});
    if (std::ssize(prompt_ids) > model->dimensions.context) {
      throw rt::ValueError(fmt::format("the prompt has {} tokens, and the model's context is {}", prompt_ids.size(),
                                       model->dimensions.context));
    }
    const rt::NoGrad no_grad;
    if (!options.logits.empty()) {
      const Tensor logits = rt::linear((*model)(as_batch(prompt_ids).to(device)).squeeze(0), model->head());
      rt::io::write_safetensors(options.logits, {{"logits", logits}});
    }
    if (options.tokens > 0) {
      rt::manual_seed(common.seed);
      examples::catch_interrupts();
      std::cout << prompt << std::flush;
      result = stream(*model, tokenizer, prompt_ids, options.no_stop ? Ids{} : end_tokens, options);
    }
  }
  if (options.tokens == 0) examples::log("the prompt has {} tokens", prompt_ids.size());
  examples::write_json(common.json, device,
                       {{"prompt_ids", prompt_ids},
                        {"ids", result.ids},
                        {"first_token_s", result.first_token_s},
                        {"tokens_per_s", result.tokens_per_s}});
}

}  // namespace llm
