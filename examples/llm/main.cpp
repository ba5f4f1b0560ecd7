// retape-llm runs and fine-tunes GPT-2 and Llama models from Hugging Face.

#include "common/cli.hpp"
#include "llm/commands.hpp"

namespace {

/// Unlike CLI::Range, this turns NaN down.
CLI::Validator within(double lowest, double highest) {
  const std::string range = fmt::format("from {} to {}", lowest, highest);
  return {[=](const std::string& text) {
            double value = 0;
            const bool fits = CLI::detail::lexical_cast(text, value) && value >= lowest && value <= highest;
            return fits ? "" : text + " is not a number " + range;
          },
          ""};
}

CLI::App& add_command(CLI::App& app, const char* name, const char* description, llm::CommonOptions& options,
                      const std::vector<std::string>& dtypes) {
  CLI::App& command = *app.add_subcommand(name, description);
  command.add_option("--model", options.model, "A folder with config.json, tokenizer.json and safetensors")->required();
  examples::add_device_option(command, options.device);
  command.add_option("--dtype", options.dtype, "f32 by default on the CPU")->check(CLI::IsMember(dtypes));
  command.add_option("--seed", options.seed, "Seeds the random draws")->capture_default_str();
  command.add_option("--json", options.json, "Writes the results to this file");
  return command;
}

void add_options(CLI::App& command, llm::GenerateOptions& options) {
  auto* prompt = command.add_option_group("Prompt")->require_option(1);
  prompt->add_option("--prompt", options.prompt, "The text to continue");
  prompt->add_option("--prompt-file", options.prompt_file, "A file that holds it");
  command.option_defaults()->always_capture_default();
  command.add_option("--tokens", options.tokens, "The most new tokens; 0 only tokenizes")->check(within(0, 1e9));
  command.add_option("--temperature", options.sampling.temperature, "0 is greedy")->check(within(0, 1e6));
  command.add_option("--top-k", options.sampling.top_k, "Draws among the K likeliest; 0 is off")->check(within(0, 1e9));
  command.add_option("--top-p", options.sampling.top_p, "Draws among the likeliest that make up this share")
      ->check(within(0, 1));
  command.add_flag("--no-stop", options.no_stop, "Goes on past the end of text");
  command.add_option("--logits", options.logits, "Writes the prompt's logits to this safetensors file");
}

void add_options(CLI::App& command, llm::FinetuneOptions& options) {
  command.add_option("--text", options.text, "A text file or a folder of them; the last tenth is held out")->required();
  command.add_option("--out", options.out, "The folder for the new model")->required();
  command.add_flag("--overwrite", options.overwrite, "Replaces a model that is already there");
  command.add_option("--lora", options.lora, "Trains only adapters of this rank")->check(within(1, 4096));
  command.add_option("--steps", options.steps, "Two epochs by default; at most 50 on the CPU and 300 on a GPU")
      ->check(within(1, 1e9));
  command.add_option("--batch", options.batch, "Windows a step: 2 on the CPU, 8 on a GPU")->check(within(1, 1e6));
  command.add_option("--context", options.context, "Tokens a window: 128 on the CPU, 256 on a GPU")
      ->check(within(1, 1e9));
  command.add_option("--lr", options.lr, "The peak learning rate: 1e-4, or 1e-3 with --lora")
      ->check(within(1e-12, 1e3));
  command.add_option("--eval-batches", options.eval_batches, "The most batches for the held-out loss: 8")
      ->check(within(1, 1e6));
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run(
      "retape-llm", "Runs and fine-tunes GPT-2 and Llama models from Hugging Face", [&](CLI::App& app) {
        llm::CommonOptions common;
        llm::GenerateOptions generation;
        llm::FinetuneOptions tuning;
        CLI::App& generate = add_command(app, "generate", "Continues a text", common, {"f32", "f16", "bf16"});
        add_options(generate, generation);
        add_options(add_command(app, "finetune", "Trains a model further on a text", common, {"f32", "bf16"}), tuning);
        app.require_subcommand(1);
        app.parse(argc, argv);
        if (generate.parsed()) {
          llm::generate(common, generation);
        } else {
          llm::finetune(common, tuning);
        }
        return 0;
      });
}
