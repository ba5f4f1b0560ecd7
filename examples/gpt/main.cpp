#include "commands.hpp"
#include "common/cli.hpp"

namespace {

using examples::between;

constexpr double kMost = 1e15;

void add_train_options(CLI::App& app, gpt::TrainOptions& options) {
  const CLI::Validator positive = between(1, kMost), size = between(1, 1e9);
  examples::add_path_option(app, "--text", options.text,
                            "A text file or a folder of them; retape's own source by default");
  app.add_option("--preset", options.preset, "The model and its recipe")
      ->check(CLI::IsMember({"tiny", "char", "gpt2"}))
      ->capture_default_str();
  app.add_option("--steps", options.steps, "The total, also when resuming; the preset's by default")->check(positive);
  CLI::Option* max_seconds =
      app.add_option("--max-seconds", options.max_seconds, "Stop early after this long")->check(between(0, kMost));
  examples::add_seed_option(app, options.seed, "For weights, batches and dropout");
  examples::add_device_option(app, options.device);
  app.add_option("--dtype", options.dtype, "f32 on the CPU and bf16 on a GPU by default")
      ->check(CLI::IsMember({"f32", "bf16", "f16"}));
  app.add_option("--lr", options.lr, "The highest learning rate")->check(between(0, 1e38));
  app.add_option("--decay-steps", options.decay_steps,
                 "When the rate has fallen to a tenth; the preset's steps by default")
      ->check(positive);
  app.add_option("--batch-size", options.batch_size, "Windows in a step, over all ranks")->check(size);
  app.add_option("--accumulate", options.accumulate, "Take each batch in this many parts, to save memory")->check(size);
  app.add_option("--dropout", options.dropout, "The share that is dropped")->check(between(0, 0.99));
  app.add_option("--vocab-size", options.vocab_size, "Pad the vocabulary to this size")->check(size);
  app.add_option("--eval-every", options.eval_every, "Steps between validations")
      ->check(positive)
      ->capture_default_str();
  CLI::Option* out =
      examples::add_path_option(app, "--out", options.out, "A folder for the checkpoint, the log and the loss chart");
  app.add_option("--save-every", options.save_every, "Steps between checkpoints")
      ->check(positive)
      ->capture_default_str()
      ->needs(out);
  CLI::Option* resume = app.add_flag("--resume", options.resume, "Go on from the checkpoint in --out")->needs(out);
  app.add_flag("--overwrite", options.overwrite, "Replace an earlier run in --out")->needs(out)->excludes(resume);
  examples::add_path_option(app, "--json", options.json, "Write the results to this file");
  examples::add_path_option(app, "--profile", options.profile,
                            "Print where the last step's time goes, and write its Chrome trace here")
      ->excludes(max_seconds);
  app.add_flag("--naive", options.naive, "Run the fused ops as their naive twins");
  app.add_flag("--no-capture", options.no_capture, "Launch each GPU kernel by itself, not as one graph");
  app.add_flag("--deterministic", options.deterministic, "Give the same bits on every run on a GPU too");
}

void add_sample_options(CLI::App& app, gpt::SampleOptions& options) {
  examples::add_path_option(app, "--model", options.model, "The folder that `train --out` wrote")->required();
  app.add_option("--prompt", options.prompt, "The text to continue");
  app.add_option("--tokens", options.tokens, "How many characters to add")
      ->check(between(0, kMost))
      ->capture_default_str();
  app.add_option("--temperature", options.temperature, "0 always takes the likeliest character")
      ->check(between(0, kMost))
      ->capture_default_str();
  examples::add_seed_option(app, options.seed, "For the random choices");
  examples::add_device_option(app, options.device);
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run("retape-gpt", "Trains a character GPT on any text, and samples from it", [&](CLI::App& app) {
    gpt::TrainOptions train_options;
    gpt::SampleOptions sample_options;
    CLI::App* train = app.add_subcommand("train", "Train a model; Ctrl-C saves and exits");
    add_train_options(*train, train_options);
    add_sample_options(*app.add_subcommand("sample", "Continue a prompt"), sample_options);
    app.require_subcommand(1);
    app.parse(argc, argv);
    if (train->parsed()) gpt::train(train_options);
    else gpt::sample(sample_options);
    return 0;
  });
}
