#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <retape/core/tensor.hpp>
#include <vector>

namespace retape {
namespace detail {
struct Record;
}

/// The records that lead to some results, in the order in which they were made. Print it to see the graph.
class Tape {
 public:
  explicit Tape(const Tensor& result) : Tape(std::vector{result}) {}
  explicit Tape(const std::vector<Tensor>& results);

  std::size_t size() const { return records_.size(); }
  /// The bytes that the records keep for backward, each storage counted once.
  std::int64_t saved_bytes() const;

  friend std::ostream& operator<<(std::ostream& out, const Tape& tape);

 private:
  std::vector<std::shared_ptr<detail::Record>> records_;
};

/// Tensor::backward for several results. `upstream` holds one gradient for each, or none for single numbers.
void backward(const std::vector<Tensor>& results, const std::vector<Tensor>& upstream = {});

/// Returns the gradients of some leaves instead of adding to their grad(); zeros for a leaf that was not used.
std::vector<Tensor> gradients(const std::vector<Tensor>& results, const std::vector<Tensor>& leaves,
                              const std::vector<Tensor>& upstream = {});

}  // namespace retape
