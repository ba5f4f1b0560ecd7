#include "common/cli.hpp"
#include "train.hpp"

int main(int argc, char** argv) {
  return examples::run("retape-vision", "Trains an image classifier on Fashion-MNIST", [&](CLI::App& app) {
    vision::Options options;
    const CLI::Validator positive = examples::between(1, 1e9);
    app.add_option("--model", options.model, "What to train")->check(CLI::IsMember({"mlp", "cnn", "vit"}))->required();
    examples::add_path_option(app, "--data", options.data, "A folder with the four IDX files, gzipped or not")
        ->capture_default_str();
    CLI::Option* epochs =
        app.add_option("--epochs", options.epochs, "Passes over the training set; the model's own by default")
            ->check(positive);
    app.add_option("--steps", options.steps, "Train for this many batches instead")->check(positive)->excludes(epochs);
    examples::add_seed_option(app, options.seed, "For weights, batches and dropout");
    examples::add_device_option(app, options.device);
    examples::add_path_option(app, "--json", options.json, "Write the results to this file");
    app.parse(argc, argv);
    vision::train(options);
    return 0;
  });
}
