#include <algorithm>
#include <retape/core/ordering.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/indexing.hpp>
#include <retape/ops/searching.hpp>
#include <retape/ops/shaping.hpp>
#include <retape/ops/statistics.hpp>
#include <vector>

namespace retape {
namespace {

using namespace detail;

/// The row-major positions of the true elements.
Tensor positions_in(const Tensor& mask) {
  forbid_in_capture("the result's shape depends on the data; where() keeps the shape");
  const std::vector<std::uint8_t> flags = mask.to_vector<std::uint8_t>();
  std::vector<std::int64_t> positions;
  for (std::int64_t i = 0; i < std::ssize(flags); ++i)
    if (flags[i] != 0) positions.push_back(i);
  return tensor(positions).to(mask.device());
}

/// The elements in rising order, and which of them start a run of equal ones.
struct SortedElements {
  TopkResult sorted;
  Tensor starts_run;

  explicit SortedElements(const Tensor& x) {
    if (needs_grad(x)) fail<AutogradError>("input {} requires a gradient, but there is none; detach it", x.shape());
    sorted = sort(x.flatten());
    const Tensor differs = sorted.values.slice(0, 1, x.numel()) != sorted.values.slice(0, 0, -1);
    starts_run = pad(differs, {x.numel() > 0 ? 1 : 0, 0}, true);
  }
};

}  // namespace

Tensor adl_barrier::searchsorted(const Tensor& sorted, const Tensor& values, const SearchsortedOptions& options) {
  if (autocasting()) return autocast(Cast::choice, searchsorted, sorted, values, options);
  const OpScope scope("searchsorted");
  check_alike("the sorted tensor", sorted, "values", values);
  if (sorted.rank() != 1 && (sorted.rank() == 0 || sorted.rank() != values.rank() ||
                             !std::equal(sorted.shape().begin(), sorted.shape().end() - 1, values.shape().begin())))
    fail<ShapeError>("the sorted tensor {} must be a vector, or match values {} but for the last axis", sorted.shape(),
                     values.shape());
  Tensor places = empty(values.shape(), {i64, values.device()});
  if (places.numel() == 0) return places;
  const std::int64_t rows = sorted.shape().product(0, sorted.rank() - 1);
  const Shape lines{rows, values.numel() / rows};
  primitives(places).search(view_as(places, lines), view_as(raw_contiguous(sorted), {rows, sorted.size(-1)}),
                            view_as(raw_contiguous(values), lines), options.right);
  return places;
}

Tensor adl_barrier::bincount(const Tensor& x, const BincountOptions& options) {
  const OpScope scope("bincount");
  const Tensor bins = x.dtype() == u8 ? x.to(i64) : checked_indices("input", x);
  if (x.rank() != 1) fail<ShapeError>("input {} must have one axis", x.shape());
  if (options.minlength < 0) fail<ValueError>("minlength must not be negative, but is {}", options.minlength);
  if (options.weights.defined()) check_same_shape("input", x, "weights", options.weights);
  std::int64_t length = options.minlength;
  if (x.numel() > 0 && (!is_capturing() || length == 0)) {
    forbid_in_capture("the result's size depends on the data; give a minlength above every value");
    length = std::max(length, std::min(max(bins).item<std::int64_t>(), INT64_MAX - 1) + 1);
  }
  const Tensor terms = options.weights.defined() ? options.weights : ones({}, bins.options()).expand(x.shape());
  return scatter_add(zeros({length}, terms.options()), 0, bins, terms);
}

Tensor adl_barrier::nonzero(const Tensor& x) {
  const OpScope scope("nonzero");
  Tensor rest = positions_in(x != 0);
  if (x.rank() == 0 || rest.numel() == 0) return empty({rest.numel(), x.rank()}, rest.options());
  std::vector<Tensor> columns(x.rank());
  for (int axis = x.rank() - 1; axis > 0; --axis) {
    columns[axis] = remainder(rest, x.size(axis));
    rest = floor_divide(rest, x.size(axis));
  }
  columns[0] = rest;
  return stack(columns, 1);
}

Tensor adl_barrier::masked_select(const Tensor& x, const Tensor& mask) {
  const OpScope scope("masked_select");
  check_dtype("mask", mask, boolean);
  check_same_device("input", x, "mask", mask);
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  return gather(x.expand(shape).flatten(), 0, positions_in(mask.expand(shape)));
}

Tensor adl_barrier::unique(const Tensor& x) {
  const OpScope scope("unique");
  const SortedElements elements(x);
  return masked_select(elements.sorted.values, elements.starts_run);
}

UniqueResult adl_barrier::unique_with_counts(const Tensor& x) {
  const OpScope scope("unique_with_counts");
  const SortedElements elements(x);
  const Tensor starts = positions_in(elements.starts_run), runs = cumsum(elements.starts_run, 0) - 1;
  return {.values = gather(elements.sorted.values, 0, starts),
          .inverse = scatter_add(zeros_like(runs), 0, elements.sorted.indices, runs).reshape(x.shape()),
          .counts = pad(starts, {0, 1}, x.numel()).slice(0, 1, INT64_MAX) - starts};
}

}  // namespace retape
