#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/report.hpp"
#include "output.hpp"
#include "recipe.hpp"
#include "text.hpp"

namespace gpt {
namespace {

const examples::Stopwatch since_start;

/// The mean loss over all of `tokens`, which are cut into windows that overlap by one.
double evaluate(Model& model, const Tensor& tokens, std::int64_t batch_size) {
  const rt::NoGrad no_grad;
  const rt::Device device = model.options().device;
  const std::int64_t predicted = tokens.numel() - 1;
  const Tensor total = rt::zeros({}, {rt::f64, device});
  model.eval();
  for (std::int64_t begin = 0; begin < predicted;) {
    const std::int64_t length = std::min(model.config.context, predicted - begin);
    std::vector<Tensor> windows;
    for (; std::ssize(windows) < batch_size && begin + length <= predicted; begin += length)
      windows.push_back(tokens.slice(0, begin, begin + length + 1));
    total.add_(model.loss(rt::stack(windows).to(rt::i64).to(device)).to(rt::f64) * (std::ssize(windows) * length));
  }
  model.train();
  return total.item<double>() / static_cast<double>(predicted);
}

void check_finite(bool is_finite, std::string_view what, std::int64_t step) {
  if (!is_finite)
    throw rt::ValueError(fmt::format(
        "{} is not finite by step {}, so training stops and saves nothing more; try a lower --lr", what, step));
}

/// The host waits for the device only at the end of a stretch of steps, to read the loss and the clock.
std::int64_t end_of_stretch(std::int64_t step, std::int64_t steps_run, const TrainOptions& options, rt::Device device) {
  constexpr std::int64_t kGpuStretch = 50;
  if (!device.is_gpu() || steps_run < 2) return step + 1;
  const auto next_multiple = [&](std::int64_t period) { return (step / period + 1) * period; };
  return std::min({next_multiple(kGpuStretch), next_multiple(options.eval_every), next_multiple(options.save_every)});
}

/// The first two steps allocate, tune and record, and count only if there are no others.
double steady_median(std::vector<double> times) {
  if (times.size() > 2) times.erase(times.begin(), times.begin() + 2);
  std::ranges::sort(times);
  return times.empty() ? NAN : (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

}  // namespace

void train(const TrainOptions& options) {
  const rt::Device device = examples::choose_device(options.device);
  Recipe recipe = make_recipe(options, device);
  const Text text = load_text(options.text, recipe.model.context);
  recipe.model.vocab_size = std::max(recipe.model.vocab_size, text.vocabulary.size());
  const std::int64_t steps = options.steps.value_or(recipe.decay_steps), context = recipe.model.context;
  if (recipe.batch_size % options.accumulate != 0)
    throw rt::ValueError(
        fmt::format("a batch of {} does not divide into {} parts", recipe.batch_size, options.accumulate));
  const std::int64_t part_size = recipe.batch_size / options.accumulate;

  nn::Notes identity = recipe.notes();
  identity.insert({{"text", text.fingerprint}, {"vocabulary", text.vocabulary.characters()}});
  const Output output(options, identity);
  examples::check_writable(options.json);

  const rt::NaiveOps naive(options.naive);
  const rt::Deterministic deterministic(options.deterministic);
  rt::manual_seed(recipe.seed);
  Model model(recipe.model, {.dtype = recipe.dtype, .device = device, .initialize = !options.resume});
  nn::AdamW optimizer(nn::decay_matrices_only(model.parameters()), recipe.optimizer());
  const nn::TokenWindows windows(text.training,
                                 {.batch_size = recipe.batch_size, .length = context + 1, .seed = recipe.seed});
  Position position = options.resume ? output.resume(model, optimizer) : Position{};
  std::int64_t& step = position.step;
  if (step > steps) throw rt::ValueError(fmt::format("the checkpoint is at step {}, beyond --steps {}", step, steps));
  output.start_log(step);

  const Tensor loss_sum = rt::zeros({}, {.device = device});
  const auto train_step = [&](const Tensor& batch) {
    optimizer.zero_grad();
    for (std::int64_t begin = 0; begin < batch.size(0); begin += part_size) {
      Tensor loss = model.loss(batch.slice(0, begin, begin + part_size));
      if (options.accumulate > 1) loss = loss / options.accumulate;
      optimizer.scaled(loss).backward();
      loss_sum.add_(loss.detach());
    }
    optimizer.step();
  };
  auto captured_step = rt::capture(device, train_step);

  examples::log("{} in {} on {}: {} characters, {} different, steps {} to {}", options.preset,
                rt::to_string(recipe.dtype), device.description(), text.training.numel() + text.validation.numel(),
                text.vocabulary.size(), step, steps);
  const auto tokens_per_s = [&](double ms) { return static_cast<double>(recipe.batch_size * context) * 1000 / ms; };
  examples::catch_interrupts();
  examples::Progress progress(steps, step);
  const examples::Stopwatch training_time;
  const std::int64_t first_step = step;
  std::vector<double> times;
  double first_step_s = NAN;
  LogRow row;
  for (bool stops = step == steps; !stops;) {
    const std::int64_t begin = step, end = std::min(steps, end_of_stretch(step, step - first_step, options, device));
    const examples::Stopwatch stretch;
    loss_sum.fill_(0);
    for (; step < end; ++step) {
      if (options.no_capture) train_step(windows.batch(step).to(device));
      else captured_step(windows.batch(step));
    }
    const double train_loss = loss_sum.item<double>() / static_cast<double>(end - begin);
    times.push_back(stretch.seconds() * 1000 / static_cast<double>(end - begin));
    if (begin == first_step) first_step_s = since_start.seconds();

    const nn::OptimizerStatus status = optimizer.status();
    check_finite(std::isfinite(train_loss), "the loss", step);
    // In f16 a skipped step is how the loss scale finds its size.
    check_finite(status.skipped_steps == 0 || recipe.dtype == rt::f16, "the gradient", step);
    row = {.step = step,
           .train_loss = train_loss,
           .lr = status.lr,
           .grad_norm = status.grad_norm,
           .ms_per_step = times.back()};
    const bool interrupted = examples::interrupted();
    const bool finished = step == steps || training_time.seconds() >= options.max_seconds.value_or(INFINITY);
    stops = finished || interrupted;

    if (finished || step % options.eval_every == 0) {
      row.val_loss = evaluate(model, text.validation, part_size);
      check_finite(std::isfinite(*row.val_loss), "the validation loss", step);
      // The checkpoint must not depend on where a run stopped.
      if (step % options.eval_every == 0) position.best_val_loss = std::min(position.best_val_loss, *row.val_loss);
      examples::log("step {}: loss {:.4f}, validation {:.4f}, {:.0f} tokens/s", step, train_loss, *row.val_loss,
                    tokens_per_s(row.ms_per_step));
    }
    output.log(row);
    if (!options.out.empty() && (stops || step % options.save_every == 0)) {
      // The latest update may have ruined the weights, and no loss has seen them yet.
      check_finite(std::isfinite(evaluate(model, text.training.slice(0, 0, context + 1), 1)), "the loss", step);
      output.save(model, optimizer, position);
    }
    progress.update(step, fmt::format("loss {:.3f}  {:.0f} tokens/s", train_loss, tokens_per_s(row.ms_per_step)));
  }

  if (!options.out.empty()) examples::log("the checkpoint of step {} is in {}", step, options.out);
  if (examples::interrupted() && options.json.empty()) return;
  const double val_loss = row.val_loss ? *row.val_loss : evaluate(model, text.validation, part_size);
  const double best_val_loss = std::min(position.best_val_loss, val_loss), ms_per_step = steady_median(times);
  const std::int64_t peak_bytes = device.memory().peak_bytes;
  fmt::print("{} steps: validation loss {:.4f} (best {:.4f}), {:.3f} ms a step, peak memory {} MiB\n", step, val_loss,
             best_val_loss, ms_per_step, peak_bytes >> 20);
  examples::write_json(options.json, {{"preset", options.preset},
                                      {"device", device.description()},
                                      {"dtype", rt::to_string(recipe.dtype)},
                                      {"steps", step},
                                      {"ranks", 1},
                                      {"val_loss", val_loss},
                                      {"best_val_loss", best_val_loss},
                                      {"ms_per_step", ms_per_step},
                                      {"tokens_per_s", tokens_per_s(ms_per_step)},
                                      {"peak_bytes", peak_bytes},
                                      {"first_step_s", first_step_s},
                                      {"wall_s", since_start.seconds()}});
}

}  // namespace gpt
