#include <retape/autograd/leaf.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <retape/ops/assignment.hpp>
#include <retape/ops/support.hpp>

namespace retape {
namespace {

using namespace detail;

using Arithmetic = Tensor (*)(const TensorOrNumber&, const TensorOrNumber&);

bool is_slice_of_another(const Tensor& x) {
  const std::shared_ptr<Storage>& storage = x.state().storage;
  return holders(storage) > 1 && x.numel() * size_of(x.dtype()) < storage->bytes();
}

/// Whether x is still a recipe that no other tensor sees. It can then become the result, and go on fusing.
bool can_take_storage_of(const Tensor& x, const Tensor& result) {
  if (!is_pending(x) || write_log() != nullptr) return false;  // recompute logs writes by their storage
  const auto lock = lock_fusion();
  const std::shared_ptr<Storage>& storage = x.state().storage;
  return is_only_a_recipe(x) && storage.use_count() - storage->references_from_recipes == 1 && x.is_contiguous() &&
         x.state().offset == 0 && result.strides() == x.strides() && result.state().offset == 0 &&
         result.state().storage.use_count() == 1;
}

const Tensor& assign(std::string_view name, Arithmetic op, const Tensor& x, const TensorOrNumber& y, bool temporary) {
  const OpScope scope(name);
  const Tensor other = y.tensor() != nullptr ? *y.tensor() : Tensor{};
  if (y.tensor() != nullptr) check_broadcasts_to("the right side", other, x.shape());
  const auto combined = [&](const Tensor& left, const TensorOrNumber& right) {
    const Tensor result = op(left, right);
    if (is_floating(result.dtype()) && !is_floating(x.dtype()))
      fail<DTypeError>("the left side is {}, and cannot hold a result in {}", x.dtype(), result.dtype());
    return result.to(x.dtype());
  };
  if (!needs_grad(x) && !needs_grad(other)) {
    const Tensor result = combined(x, y);
    if (can_take_storage_of(x, result)) {
      result.state().storage->version = x.state().storage->version + 1;
      x.state().storage = result.state().storage;
    } else {
      x.copy_(result);
    }
    // x inherits the result's Cut mark, so that backward warns about a penalty summed from gradients without a history.
    if (!x.state().autograd) x.state().autograd = result.state().autograd;
    return x;
  }

  if (x.requires_grad() && is_leaf(x))
    fail<AutogradError>("the left side {} is a leaf that requires a gradient; change it under NoGrad", x.shape());
  if (temporary || is_slice_of_another(x))
    fail<AutogradError>(
        "the left side {} is a view, and the tensor that it views would miss the gradient; write x = x {} y, or use "
        "slice_scatter",
        x.shape(), name.front());

  // A tensor from before a captured step must keep its address, or each replay would start from its old value.
  if (x.requires_grad() && !predates_capture(*x.state().storage) && !x.state().storage->is_foreign()) {
    // New memory leaves the old values to the records that saved them, so `x += f(x)` can be differentiated.
    const Tensor result = combined(x, y);
    x.state().storage->abandoned = true;  // a captured step that uses the old memory is recorded again
    x.state() = result.state();
    note_view(result, x);
    return x;
  }
  // The op may save its operands for backward, so it gets copies of those that are about to be overwritten.
  const bool overlaps = other.defined() && other.state().storage == x.state().storage;
  const Tensor result = overlaps ? combined(x.clone(), other.clone()) : combined(x.clone(), y);
  x.detach().copy_(result.detach());
  x.state().autograd = result.state().autograd;
  return x;
}

}  // namespace

const Tensor& operator+=(const Tensor& x, const TensorOrNumber& y) { return assign("+=", operator+, x, y, false); }
const Tensor& operator-=(const Tensor& x, const TensorOrNumber& y) { return assign("-=", operator-, x, y, false); }
const Tensor& operator*=(const Tensor& x, const TensorOrNumber& y) { return assign("*=", operator*, x, y, false); }
const Tensor& operator/=(const Tensor& x, const TensorOrNumber& y) { return assign("/=", operator/, x, y, false); }

void operator+=(const Tensor&& x, const TensorOrNumber& y) { assign("+=", operator+, x, y, true); }
void operator-=(const Tensor&& x, const TensorOrNumber& y) { assign("-=", operator-, x, y, true); }
void operator*=(const Tensor&& x, const TensorOrNumber& y) { assign("*=", operator*, x, y, true); }
void operator/=(const Tensor&& x, const TensorOrNumber& y) { assign("/=", operator/, x, y, true); }

}  // namespace retape
