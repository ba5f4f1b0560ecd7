#include <algorithm>
#include <cmath>

#include "common/report.hpp"
#include "llm/commands.hpp"
#include "llm/folder.hpp"

namespace llm {
namespace {

namespace fs = std::filesystem;

struct Text {
  Tensor train, held_out;
};

Text read_tokens(const rt::io::Tokenizer& tokenizer, const std::string& path) {
  constexpr std::int64_t kFewestTokens = 100;
  const rt::io::Corpus corpus = rt::io::read_corpus(path);
  for (const fs::path& file : corpus.skipped) examples::log("skipped {}, which is not text", file.string());
  const Tensor tokens = rt::tensor(tokenizer.encode(corpus.text, {.add_special_tokens = false}));
  const std::int64_t count = tokens.numel();
  if (count < kFewestTokens) {
    throw rt::ValueError(fmt::format("{} is too short: it has {} tokens, and needs {}", path, count, kFewestTokens));
  }
  const std::int64_t split = count - (count / 10);
  return {tokens.slice(0, 0, split), tokens.slice(0, split, count)};
}

/// The defaults take minutes on a CPU, and seconds on a GPU.
void choose_defaults(FinetuneOptions& options, const LanguageModel& model, const Text& text) {
  const bool gpu = model.options().device.is_gpu();
  const std::int64_t longest = std::min(model.dimensions.context, text.held_out.numel() - 1);
  if (options.context > longest) {
    throw rt::ValueError(
        fmt::format("--context {} is too long: the model takes {} tokens, and the held-out tenth of "
                    "the text has {}",
                    options.context, model.dimensions.context, text.held_out.numel()));
  }
  if (options.context == 0) options.context = std::min<std::int64_t>(gpu ? 256 : 128, longest);
  if (options.batch_size == 0) options.batch_size = gpu ? 8 : 2;
  const std::int64_t two_epochs = 2 * text.train.numel() / (options.batch_size * options.context);
  if (options.steps == 0) options.steps = std::clamp<std::int64_t>(two_epochs, 1, gpu ? 300 : 50);
  if (options.lr == 0) options.lr = options.lora > 0 ? 1e-3 : 1e-4;
}

/// `windows` is [batch, context + 1].
Tensor loss_of(const LanguageModel& model, const Tensor& windows) {
  const std::int64_t context = windows.size(1) - 1;
  return rt::linear_cross_entropy(model(windows.slice(1, 0, context)), model.head(), windows.slice(1, 1, context + 1));
}

/// The mean over windows that are spread evenly over the tokens.
double held_out_loss(LanguageModel& model, const Tensor& tokens, const FinetuneOptions& options) {
  const rt::NoGrad no_grad;
  model.eval();
  const std::int64_t length = options.context + 1;
  const std::int64_t batches =
      std::clamp<std::int64_t>(tokens.numel() / length / options.batch_size, 1, options.eval_batches);
  double total = 0;
  for (std::int64_t batch = 0; batch < batches; ++batch) {
    std::vector<Tensor> windows;
    for (std::int64_t i = batch * options.batch_size; i < (batch + 1) * options.batch_size; ++i) {
      const std::int64_t start = i * (tokens.numel() - length) / (batches * options.batch_size);
      windows.push_back(tokens.slice(0, start, start + length));
    }
    total += loss_of(model, rt::stack(windows).to(model.options().device)).item<double>();
  }
  return total / static_cast<double>(batches);
}

void check_finite(double loss, std::int64_t step) {
  if (std::isfinite(loss)) return;
  throw rt::ValueError(fmt::format("the loss is {} at step {}, so nothing was saved; try a lower --lr", loss, step));
}

/// Returns the number of steps taken, which Ctrl-C cuts short.
std::int64_t train(LanguageModel& model, const Tensor& tokens, const FinetuneOptions& options, std::uint64_t seed) {
  std::vector<nn::Parameter> trainable = model.parameters();
  std::erase_if(trainable, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  const nn::Schedule schedule{
      .warmup_steps = options.steps / 10, .decay_steps = options.steps, .min_lr = options.lr / 10};
  nn::AdamW optimizer(nn::decay_matrices_only(trainable), {.lr = options.lr, .max_grad_norm = 1, .schedule = schedule});
  const nn::TokenWindows windows(tokens,
                                 {.batch_size = options.batch_size, .length = options.context + 1, .seed = seed});
  model.train();
  auto step = rt::capture(model.options().device, [&](const Tensor& batch) {
    optimizer.zero_grad();
    Tensor loss = loss_of(model, batch);
    loss.backward();
    optimizer.step();
    return loss;
  });

  examples::Progress progress(options.steps);
  std::int64_t done = 0;
  while (done < options.steps && !examples::interrupted()) {
    const auto loss = step(windows.batch(done++)).item<double>();
    check_finite(loss, done);
    if (done % std::max<std::int64_t>(options.steps / 10, 1) == 0) examples::log("step {}: loss {:.4f}", done, loss);
    progress.update(done, fmt::format("loss {:.4f}", loss));
  }
  if (const std::int64_t skipped = optimizer.status().skipped_steps; skipped > 0) {
    examples::log("{} steps changed nothing, because a gradient was not finite", skipped);
  }
  return done;
}

}  // namespace

void finetune(const CommonOptions& common, FinetuneOptions options) {
  const rt::Device device = examples::choose_device(common.device);
  const Folder folder(common.model);
  folder.check_output(options.out, options.overwrite);
  const Text text = read_tokens(folder.tokenizer(), options.text);
  const rt::DType usual = device.is_gpu() ? rt::bf16 : rt::f32;
  const auto model = folder.load({common.dtype.empty() ? usual : rt::parse_dtype(common.dtype), device});
  choose_defaults(options, *model, text);
  examples::make_folder(options.out);
  examples::Paths kept = model_files(common.model);
  std::ranges::copy(model_files(options.out), std::back_inserter(kept));
  kept.emplace_back(options.text);
  examples::check_outputs({common.json}, kept);
  examples::check_outputs({fs::path(options.out) / "model.safetensors"});

  rt::manual_seed(common.seed);
  if (options.lora > 0) {
    model->requires_grad_(false);
    for (Projection* projection : model->projections()) projection->add_adapter(options.lora);
  }
  examples::log("{} steps of {} x {} tokens from {}, on {}", options.steps, options.batch_size, options.context,
                text.train.numel(), device.description());
  const double before = held_out_loss(*model, text.held_out, options);
  check_finite(before, 0);
  examples::log("held-out loss {:.4f}", before);

  examples::catch_interrupts();
  const std::int64_t steps = train(*model, text.train, options, common.seed);
  const double after = held_out_loss(*model, text.held_out, options);
  check_finite(after, steps);
  folder.save(*model, options.out);
  fmt::print("held-out loss {:.4f} -> {:.4f} after {} steps; saved in {}\n", before, after, steps, options.out);
  if (after > before) examples::log("the held-out loss rose: try fewer --steps, a lower --lr or more text");
  examples::write_json(common.json, device, {{"steps", steps}, {"val_loss_before", before}, {"val_loss", after}});
}

}  // namespace llm
