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

  bool wanted = true;  // false for a frozen leaf
  bool arrived = false;
  Tensor grad;
  std::function<void()> on_ready;
};

struct Record {
  struct Saved {
    Tensor tensor;  // an alias without history, so that saving an output makes no cycle
    std::uint64_t version = 0;
  };

  std::string name;
  std::string module;
  std::uint64_t sequence = 0;
  std::vector<std::shared_ptr<AutogradState>> inputs;  // null where no gradient is wanted
  std::vector<TensorType> outputs;
  std::vector<Saved> saved;
  std::function<void(Backward&)> backward;  // empty once played

  Record() = default;
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;
  ~Record();
};

/// Adds to each leaf's grad(), or if `leaves` is given, returns the gradients of those alone.
std::vector<Tensor> play(const std::vector<Tensor>& results, const std::vector<Tensor>& upstream,
                         const std::vector<Tensor>* leaves);

}  // namespace retape::detail
