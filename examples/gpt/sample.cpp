#include <iostream>

#include "common/report.hpp"
#include "output.hpp"
#include "recipe.hpp"
#include "text.hpp"

namespace gpt {
namespace {

std::int32_t choose(const Tensor& logits, double temperature) {
  constexpr double kColdest = 1e-6;
  if (!rt::all(rt::isfinite(logits)).item<bool>()) throw rt::ValueError("the model's output is not finite");
  if (temperature < kColdest) return rt::argmax(logits).item<std::int32_t>();
  return rt::multinomial(rt::softmax(logits / temperature)).item<std::int32_t>();
}

}  // namespace

void sample(const SampleOptions& options) {
  const rt::Device device = examples::choose_device(options.device);
  std::filesystem::path path = options.model;
  if (std::filesystem::is_directory(path)) path /= kCheckpointFile;
  const nn::Notes notes = nn::checkpoint_notes(path);
  const Vocabulary vocabulary(read_note(notes, "vocabulary"));
  // Every text ends in a newline, so every vocabulary has one.
  std::vector<std::int32_t> ids = vocabulary.encode(options.prompt.empty() ? "\n" : options.prompt);

  Model model(read_config(notes), {.device = device, .initialize = false});
  nn::load(path, model);
  model.eval();
  const rt::NoGrad no_grad;
  rt::manual_seed(options.seed);

  std::cout << options.prompt;
  for (std::int64_t made = 0; made < options.tokens && std::cout; ++made) {
    if (std::ssize(ids) > model.config.context) ids.erase(ids.begin(), ids.end() - model.config.context);
    const Tensor logits = model.next_token_logits(rt::tensor(ids).to(rt::i64).to(device).unsqueeze(0));
    ids.push_back(choose(logits.to(rt::Device::cpu()).flatten().slice(0, 0, vocabulary.size()), options.temperature));
    std::cout << vocabulary.decode(ids.back()) << std::flush;
  }
  std::cout << '\n';
}

}  // namespace gpt
