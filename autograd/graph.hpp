#pragma once

// The tape's data structures, for autograd's own sources.

#include <cstdint>
#include <functional>
#include <memory>
#include <retape/autograd/record.hpp>
#include <string>
#include <vector>

namespace retape::detail {

/// All that the tape remembers of a tensor that it did not save.
struct TensorType {
  Shape shape{};
  TensorOptions options{};
};

/// Where a tensor's gradient goes: to the record that made it, or for a leaf into `grad`.
struct AutogradState {
  std::shared_ptr<Record> record;
  std::size_t output = 0;
  TensorType type;

  std::weak_ptr<TensorState> leaf;
  bool wanted = true;  // false for a frozen leaf
  Tensor grad;
  std::shared_ptr<std::uint64_t> zeroed_version;  // of grad's storage, when it was last zeroed
  std::function<void()> on_ready;

  bool made_since(std::uint64_t sequence) const;
};

struct Record {
  struct Saved {
    Tensor tensor;  // an alias without history, so that saving an output makes no cycle
    std::uint64_t version = 0;
  };

  std::string name;
  std::string module;
  std::uint64_t sequence = 0;
  bool deterministic = false;
  std::vector<std::shared_ptr<AutogradState>> inputs;  // null where no gradient is wanted
  std::vector<TensorType> outputs;
  std::vector<Saved> saved;
  std::function<void(Backward&)> backward;  // empty once played

  Record() = default;
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;
  ~Record();
};

inline bool AutogradState::made_since(std::uint64_t sequence) const { return record && record->sequence >= sequence; }

/// Records made from now on have a larger sequence number than this.
std::uint64_t next_sequence();

/// The records that lead to the results, oldest first, leaving out those older than `first`.
std::vector<std::shared_ptr<Record>> gather(const std::vector<Tensor>& results, std::uint64_t first = 0);

/// Adds to each leaf's grad(). If `sources` is given it returns their gradients instead; they are leaves, or are
/// older than `first`.
std::vector<Tensor> play(const std::vector<Tensor>& results, const std::vector<Tensor>& upstream,
                         const std::vector<Tensor>* sources = nullptr, std::uint64_t first = 0);

}  // namespace retape::detail
