#include <algorithm>
#include <array>
#include <limits>
#include <retape/core/check.hpp>
#include <retape/core/deferral.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <utility>

namespace retape::detail {
namespace {

using Kind = Operation::Kind;

void launch(const Operation& operation, const Tensor& result, std::span<const Argument> inputs) {
  if (result.numel() == 0) return;
  std::array<Operand, 3> in;
  for (std::size_t i = 0; i < inputs.size(); ++i) in[i] = {view(inputs[i].tensor, result.shape()), inputs[i].number};
  launch(primitives(result), operation, view(result), in);
}

bool defers(const Shape& shape, Device device) { return modes().fuse && fusing(device, shape.numel()); }

/// A small op on a small pending value, such as a row's statistic, stays in the kernel of the large tensor behind it.
bool defers(const Shape& shape, Device device, std::span<const Argument> inputs) {
  if (!modes().fuse || shape.numel() == 0) return false;
  const auto is_statistic = [&](const Argument& x) {
    return is_pending(x.tensor) &&
           !fusing(device, static_cast<std::int64_t>(x.tensor.state().storage->bytes() / size_of(x.tensor.dtype())));
  };
  return defers(shape, device) || (std::ranges::any_of(inputs, is_statistic) && fusing(device));
}

/// The CPU's eager kernels draw masks and look up rows faster than its interpreter could.
bool defers_on_gpu(const Shape& shape, Device device) { return device.is_gpu() && defers(shape, device); }

Tensor elementwise(const Operation& operation, const TensorOptions& options, std::initializer_list<Argument> inputs) {
  Shape shape;
  for (const Argument& input : inputs)
    if (input.tensor.defined()) shape = broadcast_shapes(shape, input.tensor.shape());
  check_sizes(shape);
  if (defers(shape, options.device, inputs))
    if (Tensor pending = defer_elementwise(operation, shape, options, inputs, false); pending.defined()) return pending;
  Tensor result = empty_like_inputs(shape, options, inputs);
  launch(operation, result, inputs);
  return result;
}

/// Whether a copy is a large transpose. The eager kernel tiles those for the cache, and a fused kernel would not.
bool transposes(const Shape& written_strides, const Tensor& source) {
  constexpr std::int64_t kLongAxis = 8, kFitsCache = 1 << 14;
  const Shape& shape = source.shape();
  bool reads_across = false, writes_across = false;
  for (int axis = -shape.rank(); axis < 0; ++axis) {
    if (shape[axis] < kLongAxis) continue;
    reads_across |= source.strides()[axis] == 1 && written_strides[axis] > 1;
    writes_across |= source.strides()[axis] > 1 && written_strides[axis] == 1;
  }
  return reads_across && writes_across && shape.numel() > kFitsCache;
}

/// The second operand of an op whose first is contiguous. A kernel that read a large transposed operand in the first's
/// order would use one element of each cache line, so that operand is transposed beforehand.
Argument in_order_of(const Tensor& first, const Argument& second) {
  constexpr std::int64_t kLarge = 1 << 19, kLongRow = 64, kLongStep = 4;
  const Tensor& x = second.tensor;
  if (!x.defined() || x.numel() < kLarge || x.strides()[-1] < kLongStep || x.shape()[-1] < kLongRow) return second;
  const bool turns = first.defined() && first.shape() == x.shape() && first.is_contiguous() && !is_pending(x) &&
                     !is_channels_last(x) && std::ranges::count(x.strides(), 1) > 0;
  if (!turns) return second;
  Tensor turned = empty(x.shape(), x.options());
  raw_copy(turned, x);
  return {turned};
}

/// Computes the destination's pending readers, and returns whether the write can be fused with its pending input.
bool fuses_write(const Tensor& destination, const Tensor& input) {
  compute_readers(*destination.state().storage);
  return is_pending(input) && defers(destination.shape(), destination.device());
}

/// Copies between host and device. Both tensors are contiguous, with the same shape and dtype.
void transfer(const Tensor& destination, const Tensor& source) {
  forbid_in_capture("a copy between host and device would not repeat; pass the tensor as an argument of the step");
  const std::size_t bytes = source.numel() * size_of(source.dtype());
  void *to = view(destination).data, *from = view(source).data;
  if (destination.device().is_gpu()) backend(destination).upload(to, from, bytes);
  else backend(source).download(to, from, bytes);
}

/// x's axes from the outermost in memory to the innermost, or none if that would reorder the axes that are kept.
Shape axes_in_memory(const Tensor& x, const Shape& kept) {
  Shape order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    int place = axis;
    while (place > 0 && x.strides()[static_cast<int>(order[place - 1])] < x.strides()[axis]) --place;
    for (int later = place; later < axis; ++later)
      if (kept[axis] > 1 && kept[static_cast<int>(order[later])] > 1) return {};
    order.insert(place, axis);
  }
  return order;
}

void reduce_into(ReduceOp op, const Tensor& out, const Tensor& x, const Shape& kept, bool accumulate) {
  if (out.numel() == 0) return;
  if (x.numel() == 0) {
    if (op != ReduceOp::sum && op != ReduceOp::mean) fail<ShapeError>("{} has no elements to choose from", x.shape());
    if (!accumulate) raw_fill(out, op == ReduceOp::sum ? 0 : std::numeric_limits<double>::quiet_NaN());
    return;
  }
  // A transposed tensor need not be copied, unless the result is a position in it.
  if (!x.is_contiguous() && op != ReduceOp::argmax && op != ReduceOp::argmin) {
    const Shape order = axes_in_memory(x, kept);
    const Tensor dense = alias(x, permuted(x.shape(), order), permuted(x.strides(), order), x.state().offset);
    if (order.rank() > 0 && dense.is_contiguous())
      return reduce_into(op, out, dense, permuted(kept, order), accumulate);
  }
  // The kernel reduces one run of adjacent axes, so kept axes before the last reduced axis are moved to the front.
  int last = x.rank() - 1;
  while (last >= 0 && kept[last] == x.shape()[last]) --last;
  Shape shape, strides;
  const auto append = [&](int axis) {
    shape.push_back(x.shape()[axis]);
    strides.push_back(x.strides()[axis]);
  };
  for (const bool reduced : {false, true})
    for (int axis = 0; axis <= last; ++axis)
      if ((kept[axis] != x.shape()[axis]) == reduced) append(axis);
  for (int axis = last + 1; axis < x.rank(); ++axis) append(axis);

  const Tensor in = raw_contiguous(alias(x, shape, strides, x.state().offset));
  const std::int64_t outer = kept.product(0, last + 1), inner = kept.product(last + 1, x.rank());
  primitives(x).reduce(op, view_as(out, {outer, inner}), view_as(in, {outer, x.numel() / out.numel(), inner}),
                       accumulate);
}

}  // namespace

void launch(Primitives& kernels, const Operation& operation, const View& out, const std::array<Operand, 3>& in) {
  switch (operation.kind) {
    case Kind::copy: return in[0].view ? kernels.copy(out, in[0].view) : kernels.fill(out, in[0].number);
    case Kind::unary: return kernels.unary(operation.unary, out, in[0].view);
    case Kind::unary_backward: return kernels.unary_backward(operation.unary, out, in[0].view, in[1].view);
    case Kind::binary: return kernels.binary(operation.binary, out, in[0], in[1]);
    case Kind::compare: return kernels.compare(operation.compare, out, in[0].view, in[1]);
    case Kind::where: return kernels.where(out, in[0].view, in[1], in[2]);
    case Kind::dropout:
    case Kind::gather:
    case Kind::reduce:
    case Kind::cat: fail<ValueError>("this operation has a kernel of its own");
  }
}

Tensor raw_full(const Shape& shape, Scalar value, const TensorOptions& options) {
  check_sizes(shape);
  if (defers(shape, options.device))
    return defer_elementwise({}, shape, options, std::array{Argument{.number = value}}, true);
  Tensor result = empty(shape, options);
  raw_fill(result, value);
  return result;
}

Tensor raw_arange(std::int64_t count, Scalar start, Scalar step, const TensorOptions& options) {
  if (start.is_integer() && step.is_integer() && defers_on_gpu({count}, options.device)) {
    Tensor y = defer_positions(count, options.device);
    if (step.as<std::int64_t>() != 1) y = raw_binary(BinaryOp::mul, {y}, {.number = step});
    if (start.as<std::int64_t>() != 0) y = raw_binary(BinaryOp::add, {y}, {.number = start});
    return options.dtype == i64 ? y : raw_convert(y, options.dtype);
  }
  Tensor result = empty({count}, options);
  if (count > 0) primitives(result).arange(view(result), start, step);
  return result;
}

Tensor raw_clone(const Tensor& x, const TensorOptions& options) {
  if (modes().fuse && options.device == x.device()) {
    const std::array inputs{Argument{x}};
    if (defers(x.shape(), x.device(), inputs) && !transposes(contiguous_strides(x.shape()), x))
      if (Tensor pending = defer_elementwise({}, x.shape(), options, inputs, true); pending.defined()) return pending;
  }
  Tensor result = empty(x.shape(), options);
  raw_copy(result, x);
  return result;
}

Tensor raw_contiguous(const Tensor& x) { return !x.defined() || x.is_contiguous() ? x : raw_clone(x, x.options()); }

Tensor raw_convert(const Tensor& x, DType dtype) { return elementwise({}, {dtype, x.device()}, {{x}}); }

Tensor raw_unary(UnaryOp op, const Tensor& x) {
  return elementwise({.kind = Kind::unary, .unary = op}, x.options(), {{x}});
}

Tensor raw_unary_backward(UnaryOp op, const Tensor& dy, const Tensor& saved) {
  return elementwise({.kind = Kind::unary_backward, .unary = op}, saved.options(), {{dy}, {saved}});
}

Tensor raw_binary(BinaryOp op, const Argument& a, const Argument& b) {
  return elementwise({.kind = Kind::binary, .binary = op}, (a.tensor.defined() ? a : b).tensor.options(),
                     {in_order_of(b.tensor, a), in_order_of(a.tensor, b)});
}

Tensor raw_compare(CompareOp op, const Tensor& a, const Argument& b) {
  return elementwise({.kind = Kind::compare, .compare = op}, {boolean, a.device()}, {{a}, b});
}

Tensor raw_where(const Tensor& condition, const Argument& a, const Argument& b, DType dtype) {
  return elementwise({.kind = Kind::where}, {dtype, condition.device()}, {{condition}, a, b});
}

Tensor raw_dropout(const Tensor& x, RandomKey key, double p) {
  if (defers_on_gpu(x.shape(), x.device()))
    return defer_elementwise({.kind = Kind::dropout, .key = key, .dropout_rate = p}, x.shape(), x.options(),
                             std::array{Argument{x}}, true);
  Tensor y = empty(x.shape(), x.options());
  if (y.numel() > 0) primitives(x).dropout(view(y), view(raw_contiguous(x)), key, p);
  return y;
}

Tensor raw_reduce(ReduceOp op, const Tensor& x, const Shape& kept, DType dtype) {
  if (defers(x.shape(), x.device()))
    if (Tensor pending = defer_reduction(op, x, kept, dtype); pending.defined()) return pending;
  Tensor y = empty(kept, {dtype, x.device()});
  reduce_into(op, y, x, kept, false);
  return y;
}

Tensor raw_cat(const std::vector<Tensor>& parts, int axis, const Shape* strides) {
  Shape shape = parts.front().shape();
  shape[axis] = 0;
  for (const Tensor& part : parts) shape[axis] += part.shape()[axis];
  const Shape layout = strides != nullptr ? *strides : contiguous_strides(shape);
  // A fused kernel takes only a few parts, so many parts that are already computed go to copy_each().
  constexpr std::int64_t kFewParts = 16;
  const std::int64_t small_part = parts.front().device().is_gpu() ? 1 << 20 : 1 << 16;
  const bool many = std::ssize(parts) > kFewParts && 8 * std::ranges::count_if(parts, is_pending) <= std::ssize(parts);
  if (!many && defers(shape, parts.front().device()))
    if (Tensor pending = defer_cat(parts, axis, shape, layout); pending.defined()) return pending;
  Tensor y = new_tensor(shape, layout, parts.front().options());
  std::int64_t start = 0;
  for (auto part = parts.begin(); part != parts.end();) {
    const Tensor& first = *part;
    const Tensor place = alias(y, first.shape(), layout, start * layout[axis]);
    std::vector<void*> sources;
    const bool is_small = first.numel() > 0 && first.numel() <= small_part;
    for (; is_small && part != parts.end() && part->shape() == first.shape() && part->strides() == first.strides();
         ++part)
      sources.push_back(view(*part).data);
    if (sources.size() > 1)
      primitives(y).copy_each(view(place), first.shape()[axis] * layout[axis], view(first), sources);
    else raw_copy(place, first);
    if (sources.empty()) ++part;
    start += first.shape()[axis] * std::max<std::int64_t>(std::ssize(sources), 1);
  }
  return y;
}

Tensor raw_gather(const Tensor& source, int axis, const Tensor& index) {
  if (source.numel() > 0 && defers_on_gpu(index.shape(), source.device())) {
    Shape strides = source.strides();
    const std::int64_t stride = std::exchange(strides[axis], 0);
    return defer_gather(alias(source, index.shape(), strides, source.state().offset), index,
                        {source.shape()[axis], stride});
  }
  Tensor y = empty(index.shape(), source.options());
  if (y.numel() > 0) primitives(y).gather(view(y), view(source), view(index), axis);
  return y;
}

Tensor raw_take_rows(const Tensor& table, const Tensor& ids) {
  Shape shape = ids.shape();
  shape.push_back(table.shape()[1]);
  if (table.numel() > 0 && defers_on_gpu(shape, table.device())) {
    const Shape &sizes = table.shape(), &steps = table.strides();
    Shape strides = shape, id_shape = ids.shape(), id_strides = ids.strides();
    for (int axis = 0; axis < shape.rank(); ++axis) strides[axis] = axis < ids.rank() ? 0 : steps[1];
    id_shape.push_back(1);
    id_strides.push_back(0);
    return defer_gather(alias(table, shape, strides, table.state().offset),
                        alias(ids, id_shape, id_strides, ids.state().offset), {sizes[0], steps[0]});
  }
  Tensor y = empty(shape, table.options());
  if (y.numel() == 0) return y;
  const Tensor list = raw_contiguous(ids);
  const Shape rows{ids.numel(), shape[-1]};
  if (table.is_contiguous()) primitives(y).take_rows(view_as(y, rows), view(table), view_as(list, {rows[0]}));
  else primitives(y).gather(view_as(y, rows), view(table), view(alias(list, rows, {1, 0}, list.state().offset)), 0);
  return y;
}

void raw_fill(const Tensor& destination, Scalar value) {
  compute_readers(*destination.state().storage);
  launch({}, destination, std::array{Argument{.number = value}});
}

void raw_copy(const Tensor& destination, const Tensor& source) {
  if (destination.numel() == 0) return;
  if (fuses_write(destination, source) && destination.device() == source.device() &&
      !transposes(destination.strides(), source)) {
    write_pending(destination,
                  source.dtype() == destination.dtype() ? source : raw_convert(source, destination.dtype()), source);
  } else if (destination.device() == source.device()) {
    launch({}, destination, std::array{Argument{source}});
  } else if (destination.device().is_gpu() && source.device().is_gpu()) {
    raw_copy(destination, raw_clone(source, {.dtype = source.dtype()}));
  } else if (destination.is_contiguous() && destination.shape() == source.shape() &&
             destination.dtype() == source.dtype()) {
    transfer(destination, raw_contiguous(source));
  } else {
    raw_copy(destination, raw_clone(source, {source.dtype(), destination.device()}));
  }
}

void raw_update(BinaryOp op, const Tensor& x, const Argument& other) {
  if (!fuses_write(x, other.tensor) || x.state().storage->exposed)
    return launch({.kind = Kind::binary, .binary = op}, x, std::array{Argument{x}, in_order_of(x, other)});
  if (op == BinaryOp::add && defer_accumulation(x, other.tensor)) return;
  view(x);  // a pending x would otherwise be read through the recipe that the write replaces
  write_pending(x, raw_binary(op, {x}, other), other.tensor);
}

void raw_add(const Tensor& out, const Tensor& a, const Tensor& b) {
  const TensorState &to = out.state(), &first = a.state();
  if (to.storage == first.storage && to.offset == first.offset && to.strides == first.strides)
    return raw_update(BinaryOp::add, out, {b});
  compute_readers(*to.storage);
  launch({.kind = Kind::binary, .binary = BinaryOp::add}, out, std::array{Argument{a}, Argument{b}});
}

void raw_add_sums(const Tensor& total, const Tensor& x, const Shape& kept) {
  compute_readers(*total.state().storage);
  reduce_into(ReduceOp::sum, total, x, kept, true);
}

}  // namespace retape::detail
