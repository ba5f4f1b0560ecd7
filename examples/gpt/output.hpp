#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "commands.hpp"
#include "common/report.hpp"
#include "model.hpp"

namespace gpt {

inline constexpr const char* kCheckpointFile = "checkpoint.safetensors";

struct LogRow {
  std::int64_t step = 0;
  double train_loss = 0;  // the mean since the row before
  std::optional<double> val_loss{};
  double lr = 0;
  double grad_norm = 0;
  double ms_per_step = 0;
};

/// What a checkpoint remembers of a run, beside the model and the optimizer.
struct Position {
  std::int64_t step = 0;  // also the number of the next batch
  double best_val_loss = INFINITY;
};

/// The files that a run keeps in its folder; none without a folder.
examples::Paths run_files(const std::filesystem::path& folder);

/// The folder of --out: a checkpoint, a CSV log and a loss chart. Only rank 0 writes, and without --out nobody.
class Output {
 public:
  /// Refuses to replace an earlier run unasked, and to resume one whose identity (model, recipe, text) differs.
  Output(const TrainOptions& options, nn::Notes identity);

  Position resume(Model& model, nn::Optimizer& optimizer) const;
  /// Keeps the log's rows up to this step, and drops those that a killed run wrote after its last checkpoint.
  void start_log(std::int64_t step);
  void log(const LogRow& row);
  void save(const Model& model, const nn::Optimizer& optimizer, const Position& position);

 private:
  std::filesystem::path folder_;
  nn::Notes identity_;
  bool writes_ = !folder_.empty() && nn::ranks::index() == 0;
  /// The log, for as long as the folder still holds the checkpoint of the run that this one overwrites.
  std::optional<std::string> held_log_;
};

}  // namespace gpt
