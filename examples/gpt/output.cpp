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

void check_same_run(const fs::path& checkpoint, const nn::Notes& identity) {
  const nn::Notes saved = nn::checkpoint_notes(checkpoint);
  std::string differences;
  for (const auto& [key, value] : identity)
    if (const std::string& before = read_note(saved, key); before != value && key != "vocabulary")
      differences += fmt::format("{}{} was {} and is now {}", differences.empty() ? "" : "; ", key, before, value);
  if (!differences.empty()) throw rt::ValueError(fmt::format("cannot resume {}: {}", checkpoint.string(), differences));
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
  return {folder / kCheckpointFile, folder / kLogFile, folder / kChartFile};
}

Output::Output(const TrainOptions& options, nn::Notes identity) : folder_(options.out), identity_(std::move(identity)) {
  if (options.resume) {
    if (!fs::exists(folder_ / kCheckpointFile))
      throw rt::FileError(fmt::format("cannot resume: there is no {}", (folder_ / kCheckpointFile).string()));
    check_same_run(folder_ / kCheckpointFile, identity_);
  }
  if (!writes_) return;
  if (!options.resume && !options.overwrite) {
    for (const fs::path& file : run_files(folder_))
      if (fs::exists(file))
        throw rt::FileError(file.string() + " exists; pass --resume or --overwrite, or choose another --out");
  }
  examples::make_folder(folder_);
  if (!options.resume && fs::exists(folder_ / kCheckpointFile)) held_log_.emplace();
}

Position Output::resume(Model& model, nn::Optimizer& optimizer) const {
  const nn::Notes notes = nn::load_checkpoint(folder_ / kCheckpointFile, model, optimizer);
  return {static_cast<std::int64_t>(read_number(notes, "step", 0, 1e15)),
          read_number(notes, "best_val_loss", 0, INFINITY)};
}

void Output::start_log(std::int64_t step) {
  if (!writes_) return;
  std::string kept = "step,train_loss,val_loss,lr,grad_norm,ms_per_step\n";
  read_log(folder_ / kLogFile, [&](const std::string& line, double row_step, double, std::optional<double>) {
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

void Output::save(const Model& model, const nn::Optimizer& optimizer, const Position& position) {
  if (!writes_) return;
  nn::Notes notes = identity_;
  notes["step"] = std::to_string(position.step);
  notes["best_val_loss"] = fmt::format("{}", position.best_val_loss);
  nn::save_checkpoint(folder_ / kCheckpointFile, model, optimizer, notes);
  if (held_log_) rt::io::write_file(folder_ / kLogFile, *held_log_);
  held_log_.reset();

  std::vector<Point> training, validation;
  read_log(folder_ / kLogFile, [&](const std::string&, double step, double train_loss, std::optional<double> val_loss) {
    training.push_back({step, train_loss});
    if (val_loss) validation.push_back({step, *val_loss});
  });
  rt::io::write_file(folder_ / kChartFile, loss_chart(training, validation));
}

}  // namespace gpt
