#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "llm/model.hpp"
#include "llm/settings.hpp"

namespace llm {

/// The files of a model in this folder, whether they exist or not, and the shards that are there.
std::vector<std::filesystem::path> model_files(const std::filesystem::path& folder);

/// A model's folder, as Hugging Face stores it.
class Folder {
 public:
  explicit Folder(const std::filesystem::path& path);

  rt::io::Tokenizer tokenizer() const;
  /// The dtype that the configuration names.
  rt::DType dtype() const;
  /// The tokens that end a text. Refuses a generation_config.json that asks for decoding rules that we lack.
  std::vector<std::int64_t> end_tokens() const;
  /// In eval mode.
  std::unique_ptr<LanguageModel> load(const rt::TensorOptions& options) const;
  /// Throws if saving there would replace this model or, unless that is allowed, the files of another.
  void check_output(const std::filesystem::path& out, bool overwrite) const;
  /// Writes a folder like this one that holds the model's weights, with any adapters merged into them.
  void save(LanguageModel& model, const std::filesystem::path& out) const;

 private:
  std::filesystem::path path_;
  Settings config_;
};

}  // namespace llm
