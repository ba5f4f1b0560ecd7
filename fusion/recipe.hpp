#pragma once

#include <memory>
#include <retape/core/deferral.hpp>
#include <retape/core/interfaces/program.hpp>
#include <retape/core/ordering.hpp>
#include <thread>
#include <vector>

namespace retape::detail {

/// A strided view of a storage, without the shape. The strides are over a recipe's shape or a kernel's domain.
struct Place {
  Storage* storage = nullptr;
  DType dtype = f32;
  Shape strides{};
  std::int64_t offset = 0;

  friend bool operator==(const Place&, const Place&) = default;
};

/// An input of a recipe. Without storage it is a number or, if it has strides, each element's position.
struct Source : Place {
  Scalar number{};
  std::shared_ptr<Storage> owner{};
};

/// How to compute the contents of a pending storage.
struct Recipe {
  Operation operation{};
  Device device{};
  /// The iteration space, outermost in memory first, in as few axes as the strides allow.
  Shape shape{};
  /// The result fills its storage, unless it accumulates. A reduced axis has stride 0.
  Place result{};
  std::vector<Source> inputs{};

  bool accumulates = false;                   // the one input is added to what the storage holds
  bool along_rows = false;                    // a reduction over the last axes; the others are column sums
  bool adds_partial_sums = false;             // the second stage of a column sum
  bool is_product = false;                    // the sums of a matrix times a vector
  std::function<void(const Recipe&)> call{};  // in place of the operation, a kernel that fusion knows nothing about
  int cat_axis = 0;
  std::vector<std::int64_t> cat_starts{};  // of each input, and then the end
  std::int64_t indexed_size = 0, indexed_stride = 0;

  std::vector<std::weak_ptr<Storage>> siblings{};  // the column sums whose partial sums came from the same kernel

  int depth = 1;       // of the longest chain of recipes that ends here
  bool stays = false;  // left pending by a kernel that evaluated it, as cheaper to recompute than to store
  Origin origin{};
  std::thread::id thread{};
  CaptureId capture = nullptr;

  Recipe() = default;
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe();

  bool is(Operation::Kind kind) const { return operation.kind == kind; }
  /// Whether the calling thread made it, and in the capture that is now in progress, if any.
  bool is_own() const;
  /// The input's strides are over `shape`.
  void add_input(const Tensor& x, const Shape& strides);
  void add_input(Source source);
  /// Puts the axes in the order of these strides, drops those of size 1, and merges neighbours.
  void simplify(Shape order);
  /// After simplify(): whether the CPU's interpreter would get less than a vector at a time, as it does for points in
  /// three dimensions. The eager kernels have faster ways with those.
  bool has_short_runs() const;
};

/// Longer chains of recipes are cut, which bounds a kernel's size and the recursion over them.
inline constexpr int kDeepest = 48;

/// Reorders a reduction's axes so that the reduced ones come last, as along_rows requires.
void move_reduced_axes_last(Recipe& recipe);
/// A recipe for an operation of the current op, without inputs or result.
std::shared_ptr<Recipe> new_recipe(const Operation& operation, Device device, const Shape& shape);
/// Enters a storage's recipe as a reader of its inputs.
void link_to_inputs(Storage& storage);
/// Makes a tensor with a complete recipe known to the scheduler.
void enlist(const Tensor& pending);

/// The pending storages whose recipes read this one, among the `newest` that were linked to it.
std::vector<std::shared_ptr<Storage>> readers_of(const Storage& storage, std::size_t newest = SIZE_MAX);
/// How many tensors, records and graphs hold the storage, plus the caller's own shared pointers.
inline std::int64_t holders(const Storage& storage) {
  return storage.weak_from_this().use_count() - storage.references_from_recipes;
}
/// The axes sorted by decreasing stride, or in their own order if any of them is broadcast.
Shape memory_order(const Shape& shape, const Shape& strides);

}  // namespace retape::detail
