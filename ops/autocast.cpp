#include <algorithm>
#include <retape/core/ordering.hpp>
#include <retape/ops/autocast.hpp>
#include <retape/ops/autocast_policy.hpp>
#include <retape/ops/support.hpp>
#include <unordered_map>

namespace retape {
namespace {

using namespace detail;

int category(DType dtype) { return is_floating(dtype) ? 2 : (dtype == boolean ? 0 : 1); }

/// PyTorch's promote_types.
DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (size_of(a) == size_of(b)) return f32;  // f16 and bf16
  return size_of(a) > size_of(b) ? a : b;
}

/// A cache entry: weak pointers to a converted copy and its source, and what tells whether the copy is still valid.
struct Copy {
  std::weak_ptr<Storage> source, storage;
  std::uint64_t version = 0;
  TensorState from, to;  // without their storage
  CaptureId capture = nullptr;

  bool is_of(const Tensor& x, DType dtype) const {
    const TensorState& now = x.state();
    // A captured step has to convert again at each replay, so copies do not cross the edge of a capture.
    return source.lock() == now.storage && version == now.storage->version && capture == current_capture() &&
           to.dtype == dtype && from.offset == now.offset && from.shape == now.shape && from.strides == now.strides;
  }
};

struct Copies {
  std::unordered_map<const Storage*, Copy> by_source;
  std::size_t sweep_at = 0;

  void remember(const Tensor& x, const Tensor& copy) {
    if (by_source.size() >= sweep_at) {
      std::erase_if(by_source, [](const auto& entry) { return entry.second.storage.expired(); });
      sweep_at = 2 * by_source.size() + 16;
    }
    const std::shared_ptr<Storage>& source = x.state().storage;
    Copy& entry = by_source[source.get()];
    entry = {source, copy.state().storage, source->version, alias(x).state(), copy.state(), current_capture()};
    entry.from.storage = entry.to.storage = nullptr;
  }
};
thread_local Copies copies;

std::optional<DType> checked(std::optional<DType> dtype) {
  if (dtype && *dtype != bf16 && *dtype != f16 && *dtype != f32)
    fail<DTypeError>("Autocast: products can run in bf16, f16 or f32, not in {}", *dtype);
  return dtype;
}

}  // namespace

Autocast::Autocast(std::optional<DType> dtype) : mode_(modes().autocast, checked(dtype)) {}
Autocast::~Autocast() { copies = {}; }

bool Casting::converts(const Tensor& x) const {
  return x.defined() && (cast_ >= Cast::choice || is_floating(x.dtype()));
}

void Casting::include(Kind kind, DType dtype) { common_[kind] = promoted(common_[kind].value_or(dtype), dtype); }

void Casting::observe(const Tensor& x) {
  if (converts(x)) include(x.rank() > 0 || cast_ < Cast::choice ? kWithAxes : kWithoutAxes, x.dtype());
}

void Casting::observe(const TensorOrNumber& x) {
  if (x.tensor() != nullptr) observe(*x.tensor());
  else if (!x.number().is_integer()) include(kNumber, f32);
  else if (cast_ != Cast::choice) include(kNumber, i64);
}

void Casting::observe(const std::vector<Tensor>& list) {
  for (const Tensor& x : list) observe(x);
}

DType Casting::result_dtype() const {
  DType dtype = boolean;
  for (const std::optional<DType>& common : common_)
    if (common && category(*common) > category(dtype)) dtype = *common;
  if (cast_ == Cast::wide || cast_ == Cast::wide_real) return promoted(dtype, f32);
  return cast_ == Cast::real && !is_floating(dtype) ? f32 : dtype;
}

DType Casting::operand_dtype() const {
  // An f32 tensor without axes, such as a loss scale, leaves a 16-bit result 16-bit, as in PyTorch. But its value may
  // not fit 16 bits, so the op computes in f32 and finish() rounds.
  const DType dtype = result_dtype(), scalar = common_[kWithoutAxes].value_or(dtype);
  return size_of(dtype) == 2 && is_floating(scalar) && scalar != dtype ? f32 : dtype;
}

Tensor Casting::apply(const Tensor& x) const {
  if (!converts(x)) return x;
  if (cast_ == Cast::narrow) return x.dtype() == f64 ? x : x.to(narrow_);
  return x.to(operand_dtype());
}

Casting::Operand Casting::apply(const TensorOrNumber& x) const {
  if (x.tensor() == nullptr) return {{}, x.number()};
  if (!x.tensor()->defined()) fail_undefined_tensor();
  return {apply(*x.tensor()), {}};
}

std::vector<Tensor> Casting::apply(const std::vector<Tensor>& list) const {
  std::vector<Tensor> converted(list.size());
  std::ranges::transform(list, converted.begin(), [&](const Tensor& x) { return apply(x); });
  return converted;
}

Tensor Casting::finish(const Tensor& result) const {
  return operand_dtype() != result_dtype() && is_floating(result.dtype()) ? result.to(result_dtype()) : result;
}

bool detail::is_narrowed(const Tensor& x) {
  return autocasting() && x.defined() && is_floating(x.dtype()) && x.dtype() != f64;
}

Tensor detail::narrowed_values(const Tensor& x) {
  if (!is_narrowed(x) || x.dtype() == *modes().autocast) return x.defined() ? alias(x) : x;
  const DType dtype = *modes().autocast;
  const Storage* source = x.state().storage.get();
  if (source->exposed || source->is_foreign()) return raw_convert(x, dtype);  // its version may miss a write
  if (const auto found = copies.by_source.find(source);
      found != copies.by_source.end() && found->second.is_of(x, dtype)) {
    TensorState state = found->second.to;
    state.storage = found->second.storage.lock();
    if (state.storage) return Tensor(std::make_shared<TensorState>(std::move(state)));
  }
  Tensor copy = raw_convert(x, dtype);
  copies.remember(x, copy);
  return copy;
}

}  // namespace retape
