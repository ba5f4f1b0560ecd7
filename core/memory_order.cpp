#include <algorithm>
#include <mutex>
#include <optional>
#include <retape/core/memory_order.hpp>
#include <unordered_map>
#include <utility>

namespace retape::detail {

/// A storage that holds [batch, pixels, channels] by retape's choice.
struct ChosenOrder {
  struct Place {
    Shape strides;
    std::int64_t offset;
  };

  Shape shape;                                                                 // [batch, channels, pixels]
  std::unordered_map<const TensorState*, std::weak_ptr<TensorState>> views{};  // some may have expired
  std::size_t next_sweep = 0;
  bool has_copies = false;  // an untracked view exists that contiguous order would have made a copy

  bool tracks(const Tensor& x) const {
    const auto found = views.find(&x.state());
    return found != views.end() && !found->second.expired();
  }
  void track(const Tensor& x) {
    if (views.size() >= next_sweep) {
      std::erase_if(views, [](const auto& entry) { return entry.second.expired(); });
      next_sweep = 2 * views.size() + 8;
    }
    views[&x.state()] = x.shared_state();
  }
  void forget(const Tensor& x) { views.erase(&x.state()); }

  /// Where a view's elements lie in contiguous order. Absent if one of its axes runs over both channels and pixels, or
  /// over both pixels and images.
  std::optional<Place> place_of(const TensorState& view) const {
    const std::int64_t channels = shape[1], pixels = shape[2];
    std::int64_t last_channel = 0, last_pixel = 0;
    const auto moved = [&](std::int64_t distance, std::int64_t times) {
      const std::int64_t channel = distance % channels, pixel = distance / channels % pixels;
      last_channel += channel * times;
      last_pixel += pixel * times;
      return distance - pixel * channels - channel + channel * pixels + pixel;
    };
    Place place{view.strides, moved(view.offset, 1)};
    for (int axis = 0; axis < view.shape.rank(); ++axis)
      place.strides[axis] = moved(view.strides[axis], std::max<std::int64_t>(view.shape[axis] - 1, 0));
    if (last_channel >= channels || last_pixel >= pixels) return std::nullopt;
    if (is_contiguous(view.shape, place.strides)) place.strides = contiguous_strides(view.shape);
    return place;
  }
};

namespace {

/// Guards every ChosenOrder: threads may read one tensor at the same time, and any of them may settle it.
std::recursive_mutex order_mutex;

void settle(const Tensor& x) {
  const std::shared_ptr<Storage> old = x.state().storage;
  const ChosenOrder& order = *old->chosen_order;
  const Tensor settled = raw_clone(alias(x, order.shape, channels_last_strides(order.shape), 0), x.options());
  for (const auto& [address, view] : order.views) {
    const std::shared_ptr<TensorState> state = view.lock();
    if (!state || state->storage != old) continue;
    const std::optional<ChosenOrder::Place> place = order.place_of(*state);
    if (!place) continue;
    state->storage = settled.state().storage;
    state->strides = place->strides;
    state->offset = place->offset;
  }
  old->chosen_order->views.clear();
  old->abandoned = true;
}

}  // namespace

bool is_channels_last(const Tensor& x) {
  if ((x.rank() != 3 && x.rank() != 4) || x.strides()[1] != 1 || x.shape().product(2, x.rank()) < 2) return false;
  for (int axis = 2; axis < x.rank(); ++axis)
    if (x.shape()[axis] > 1 && x.strides()[axis] < x.shape()[1]) return false;
  return true;
}

Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const std::int64_t axis : order) result.push_back(values[static_cast<int>(axis)]);
  return result;
}

Shape channels_last_strides(const Shape& shape) {
  Shape strides = contiguous_strides(shape);
  for (int axis = 2; axis < shape.rank(); ++axis) strides[axis] *= std::max<std::int64_t>(shape[1], 1);
  strides[1] = 1;
  return strides;
}

Tensor with_chosen_order(Tensor x) {
  if (x.is_contiguous() || x.numel() == 0) return x;
  const Shape& shape = x.shape();
  const auto order = std::make_shared<ChosenOrder>(ChosenOrder{{shape[0], shape[1], shape.product(2, shape.rank())}});
  order->track(x);
  x.state().storage->chosen_order = order;
  return x;
}

Tensor empty_channels_last(const Shape& shape, const TensorOptions& options, std::shared_ptr<Recipe> recipe) {
  check_sizes(shape);
  return with_chosen_order(new_tensor(shape, channels_last_strides(shape), options, std::move(recipe)));
}

Tensor raw_channels_last(const Tensor& x) {
  const Shape strides = channels_last_strides(x.shape());
  bool in_order = true;
  for (int axis = 0; axis < x.rank(); ++axis) in_order &= x.shape()[axis] == 1 || x.strides()[axis] == strides[axis];
  if (in_order) return x;
  Tensor copy = new_tensor(x.shape(), strides, x.options());
  raw_copy(copy, x);
  return copy;
}

Tensor empty_like_inputs(const Shape& shape, const TensorOptions& options, std::span<const Argument> inputs,
                         std::shared_ptr<Recipe> recipe) {
  const auto decides = [&](const Argument& input) {
    return input.tensor.defined() && is_channels_last(input.tensor) && input.tensor.shape() == shape;
  };
  if (std::ranges::any_of(inputs, decides)) return empty_channels_last(shape, options, std::move(recipe));
  return new_tensor(shape, contiguous_strides(shape), options, std::move(recipe));
}

void note_view(const Tensor& base, const Tensor& view) {
  const std::shared_ptr<Storage>& storage = view.state().storage;
  if (storage != base.state().storage || !storage || !storage->chosen_order) return;
  ChosenOrder* order = storage->chosen_order.get();
  const std::lock_guard lock(order_mutex);
  if (!order->tracks(base)) return;
  order->forget(view);
  if (order->place_of(view.state())) order->track(view);
  else order->has_copies = true;
}

void settle_order(const Tensor& x) {
  const std::lock_guard lock(order_mutex);
  const ChosenOrder* order = x.state().storage->chosen_order.get();
  if (order != nullptr && order->tracks(x)) settle(x);
}

void settle_for_address(const Tensor& x) {
  const std::lock_guard lock(order_mutex);
  ChosenOrder* order = x.state().storage->chosen_order.get();
  if (order == nullptr) return;
  // A contiguous view needs no move, and is untracked so that its address stays valid. Any other view is tracked and
  // settled, also if it was untracked before, as saved tensors and gradients from the tape are.
  order->forget(x);
  if (x.is_contiguous() || !order->place_of(x.state())) return;
  order->track(x);
  settle(x);
}

void settle_for_write(const Tensor& x) {
  if (!x.state().storage->chosen_order) return;
  const std::lock_guard lock(order_mutex);
  ChosenOrder* order = x.state().storage->chosen_order.get();
  if (order != nullptr && std::exchange(order->has_copies, false)) settle(x);
}

Shape settled_strides(const Tensor& x) {
  if (!x.state().storage->chosen_order) return x.strides();
  const std::lock_guard lock(order_mutex);
  const ChosenOrder* order = x.state().storage->chosen_order.get();
  const auto place = order != nullptr && order->tracks(x) ? order->place_of(x.state()) : std::nullopt;
  return place ? place->strides : x.strides();
}

}  // namespace retape::detail
