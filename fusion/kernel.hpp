#pragma once

#include <retape/fusion/draft.hpp>

namespace retape::detail {

/// Splits, unrolls and extends the job's domain until its draft is complete, or needs a storage computed first.
Draft draft_of(Job& job);

/// What the caller knows about the intermediate values of a kernel.
struct Wishes {
  bool store_all = false;
  /// The storage that was asked for, when this kernel computes something that it depends on. If the kernel computes
  /// this storage on the way, it stores it, which saves a launch.
  const Storage* wanted = nullptr;
  std::vector<const Storage*> temporaries{};  // never stored, as the caller holds them only for this write
};

/// One launch: a job, plus the pending values that share its reads.
class Kernel {
 public:
  /// The draft is the job's, and has no obstacle.
  Kernel(Job job, Draft draft) : job_(std::move(job)), draft_(std::move(draft)) {}

  /// Adds reductions and other results whose inputs the kernel has at hand anyway.
  void take_along();
  /// Adds stores for the intermediate values that are needed later, and cost more to recompute than to load.
  void choose_stores(const Wishes& wishes);
  /// Launches the kernel. Stored values are then no longer pending, and each column sum has a new recipe, which adds up
  /// its partial sums.
  void run();

 private:
  void propose_readers(const Place& place, int depth);
  void try_proposal();
  bool is_needed_later(const Storage& storage) const;
  std::vector<int> leaves_of(int value) const;
  bool store_if_covered(Storage& storage);
  Program program() const;
  void finish_column_sum(const Draft::ColumnSum& sum, const Tensor& partial_sums, std::int64_t parts) const;

  Job job_;
  Draft draft_;
  std::vector<std::shared_ptr<Storage>> proposed_;  // keeps other results' recipes alive
  std::optional<Split> wanted_split_;
  std::vector<Storage*> stored_;
  std::vector<std::int64_t> stored_bytes_;  // for each instruction; 0 unless its value is in memory after the kernel
};

}  // namespace retape::detail
