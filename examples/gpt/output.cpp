#include "output.hpp"

#include <cerrno>
#include <fstream>
#include <sstream>

#include "chart.hpp"
#include "common/report.hpp"
#include "recipe.hpp"

namespace gpt {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLogFile = "log.csv";
constexpr const char* kChartFile = "loss.svg";

/// How the runs that two sets of notes describe differ, whatever their progress; empty if they do not.
std::string differences(const nn::Notes& before, const nn::Notes& now) {
  nn::Notes settings = before;
  settings.insert(now.begin(), now.end());
  // The vocabulary follows from the text.
  for (const char* key : {"step", "val_loss", "best_val_loss", "validation_due", "vocabulary"}) settings.erase(key);
  std::string text;
  for (const auto& setting : settings) {
    const std::string& key = setting.first;
    const auto value_in = [&](const nn::Notes& notes) { return notes.contains(key) ? notes.at(key) : "the default"; };
    if (value_in(before) != value_in(now))
      text += fmt::format("{}{} was {} and is now {}", text.empty() ? "" : "; ", key, value_in(before), value_in(now));
  }
  return text;
}

void check_same_run(const fs::path& checkpoint, const nn::Notes& identity) {
  if (!fs::exists(checkpoint)) throw rt::FileError(fmt::format("cannot resume: there is no {}", checkpoint.string()));
  const nn::Notes saved = nn::checkpoint_notes(checkpoint);
  read_note(saved, "text");  // throws for another program's checkpoint
  if (const std::string changed = differences(saved, identity); !changed.empty())
    throw rt::ValueError(fmt::format("cannot resume {}: {}", checkpoint.string(), changed));
}

void check_unused(const fs::path& folder) {
  const char* advice =
      fs::exists(folder / kCheckpointFile) ? "; pass --resume or --overwrite" : ", but no checkpoint; pass --overwrite";
  for (const fs::path& file : run_files(folder))
    if (fs::exists(file))
      throw rt::FileError(fmt::format("{} exists{}, or choose another --out", file.string(), advice));
}

/// Calls action(line, step, train_loss, val_loss) for each whole row.
template <class Action>
void read_log(const fs::path& path, const Action& action) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !file.eof();) {
    std::istringstream fields(line);
    double step = 0, train_loss = 0, val_loss = 0;
    char comma = 0;
    if (fields >> step >> comma >> train_loss >> comma)
      action(line, step, train_loss, fields >> val_loss ? std::optional(val_loss) : std::nullopt);
  }
}

}  // namespace

examples::Paths run_files(const fs::path& folder) {
  if (folder.empty()) return {};
  return {folder / kCheckpointFile, folder / kBestFile, folder / kLogFile, folder / kChartFile};
}

bool has_best_weights(const fs::path& folder) {
  if (!fs::exists(folder / kBestFile)) return false;
  // A run with --overwrite may be killed after replacing the checkpoint but before replacing the best weights, so the
  // notes of the two files are compared.
  return !fs::exists(folder / kCheckpointFile) ||
         differences(nn::checkpoint_notes(folder / kBestFile), nn::checkpoint_notes(folder / kCheckpointFile)).empty();
}

Output::Output(const TrainOptions& options, nn::Notes identity) : folder_(options.out), identity_(std::move(identity)) {
  if (writes_) claim_.emplace(folder_);
  if (options.resume) check_same_run(folder_ / kCheckpointFile, identity_);
  if (!writes_) return;
  if (!options.resume && !options.overwrite) check_unused(folder_);
  examples::check_outputs({folder_ / kLogFile});
  if (!options.resume && fs::exists(folder_ / kCheckpointFile)) held_log_.emplace();
}

Position Output::resume(const std::vector<nn::CheckpointPart>& parts) {
  const nn::Notes notes = nn::load_checkpoint(folder_ / kCheckpointFile, parts);
  if (writes_ && has_best_weights(folder_))
    best_val_loss_ = read_number(nn::checkpoint_notes(folder_ / kBestFile), "val_loss", 0, INFINITY);
  return {static_cast<std::int64_t>(read_number(notes, "step", 0, 1e15)),
          read_number(notes, "best_val_loss", 0, INFINITY), notes.contains("validation_due")};
}

void Output::start_log(std::int64_t step, std::optional<double> late_val_loss) {
  if (!writes_) return;
  std::string kept = "step,train_loss,val_loss,lr,grad_norm,ms_per_step\n";
  read_log(folder_ / kLogFile, [&](std::string line, double row_step, double, std::optional<double>) {
    const std::size_t gap = line.find(",,");
    if (late_val_loss && row_step == static_cast<double>(step) && gap != std::string::npos)
      line.insert(gap + 1, fmt::format("{:.6f}", *late_val_loss));
    if (row_step <= static_cast<double>(step)) kept += line + '\n';
  });
  if (held_log_) held_log_ = kept;
  else rt::io::write_file(folder_ / kLogFile, kept);
}

void Output::log(const LogRow& row) {
  if (!writes_) return;
  const std::string line =
      fmt::format("{},{:.6f},{},{:.6g},{:.6g},{:.4f}\n", row.step, row.train_loss,
                  row.val_loss ? fmt::format("{:.6f}", *row.val_loss) : "", row.lr, row.grad_norm, row.ms_per_step);
  if (held_log_) {
    *held_log_ += line;
    return;
  }
  std::ofstream file(folder_ / kLogFile, std::ios::app);
  file << line;
  file.close();
  if (!file)
    throw rt::FileError(
        fmt::format("cannot write {}: {}", (folder_ / kLogFile).string(), std::generic_category().message(errno)));
}

void Output::offer_best(const Model& model, std::int64_t step, double val_loss) {
  if (!writes_ || val_loss >= best_val_loss_) return;
  if (!unsaved_best_)
    unsaved_best_.emplace(model.config, nn::ModuleOptions{.dtype = model.options().dtype, .initialize = false});
  unsaved_best_->load_state_dict(model.state_dict());
  best_step_ = step;
  best_val_loss_ = val_loss;
}

void Output::save_best() {
  // Before this run's first validation, any best weights are those of the run that it overwrites.
  if (std::isinf(best_val_loss_)) fs::remove(folder_ / kBestFile);
  if (!unsaved_best_) return;
  nn::Notes notes = identity_;
  notes.insert({{"step", std::to_string(best_step_)}, {"val_loss", fmt::format("{}", best_val_loss_)}});
  nn::save_checkpoint(folder_ / kBestFile, {{"", *unsaved_best_}}, notes);
  unsaved_best_.reset();
}

void Output::save(const std::vector<nn::CheckpointPart>& parts, const Position& position) {
  if (!writes_) return;
  nn::Notes notes = identity_;
  notes["step"] = std::to_string(position.step);
  notes["best_val_loss"] = fmt::format("{}", position.best_val_loss);
  if (position.validation_due) notes["validation_due"] = "yes";
  nn::save_checkpoint(folder_ / kCheckpointFile, parts, notes);
  save_best();
  if (held_log_) rt::io::write_file(folder_ / kLogFile, *held_log_);
  held_log_.reset();

  std::vector<rt::chart::Point> training, validation;
  read_log(folder_ / kLogFile, [&](const std::string&, double step, double train_loss, std::optional<double> val_loss) {
    training.push_back({step, train_loss});
    if (val_loss) validation.push_back({step, *val_loss});
  });
  rt::io::write_file(folder_ / kChartFile, loss_chart(training, validation));
}

}  // namespace gpt
