#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <memory>
#include <retape/core/check.hpp>
#include <retape/core/from_blob.hpp>
#include <retape/core/memory_order.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/raw.hpp>
#include <retape/io/dlpack.hpp>

namespace retape {
namespace {

using detail::fail;

std::uint8_t type_code(DType dtype) {
  switch (dtype) {
    case f64:
    case f32:
    case f16: return kDLFloat;
    case bf16: return kDLBfloat;
    case i64:
    case i32: return kDLInt;
    case u8: return kDLUInt;
    case boolean: break;
  }
  return 6;  // kDLBool, which headers before DLPack 0.8 do not name
}

DType dtype_from(DLDataType type) {
  for (const DType dtype : {f32, f16, bf16, f64, i64, i32, u8, boolean}) {
    if (type.code == type_code(dtype) && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  fail<DTypeError>("no dtype matches DLPack's type code {} with {} bits and {} lanes", +type.code, +type.bits,
                   type.lanes);
}

DLDeviceType device_type(DeviceKind kind) {
  switch (kind) {
    case DeviceKind::cuda: return kDLCUDA;
    case DeviceKind::hip: return kDLROCM;
    case DeviceKind::cpu: break;
  }
  return kDLCPU;
}

Device device_from(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost: return Device::cpu();
    case kDLCUDA: return Device::cuda(device.device_id);
    case kDLROCM: return Device::hip(device.device_id);
    default: fail<DeviceError>("DLPack's device type {} is not supported", static_cast<int>(device.device_type));
  }
}

struct Export {
  Tensor tensor;
  std::array<std::int64_t, kMaxRank> shape{}, strides{};
  DLManagedTensor managed{};
};

}  // namespace

DLManagedTensor* adl_barrier::to_dlpack(const Tensor& x) {
  const detail::OpScope scope("to_dlpack");
  detail::forbid_in_capture("the export would not repeat; export the step's result");
  detail::settle_for_address(x);
  detail::settle_for_write(x);
  detail::Storage& storage = *x.state().storage;
  {
    // The consumer may write at any time, so fusion must first compute whatever still waits to read this memory.
    // Nothing has changed yet, though, and a backward pass that saved x stays valid.
    const detail::ScopedValue same_version(storage.version, storage.version);
    detail::mark_written(x);
  }
  storage.exposed = true;

  auto exported = std::make_unique<Export>();
  exported->tensor = detail::alias(x);
  std::ranges::copy(x.shape(), exported->shape.begin());
  std::ranges::copy(x.strides(), exported->strides.begin());
  exported->managed = {
      .dl_tensor = {.data = detail::view(x).data,
                    .device = {device_type(x.device().kind()), x.device().index()},
                    .ndim = x.rank(),
                    .dtype = {type_code(x.dtype()), static_cast<std::uint8_t>(8 * size_of(x.dtype())), 1},
                    .shape = exported->shape.data(),
                    .strides = exported->strides.data(),
                    .byte_offset = 0},
      .manager_ctx = exported.get(),
      .deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); }};
  return &exported.release()->managed;
}

Tensor adl_barrier::from_dlpack(DLManagedTensor* managed) {
  const detail::OpScope scope("from_dlpack");
  if (managed == nullptr) fail<ValueError>("the pointer is null");
  const DLTensor& tensor = managed->dl_tensor;
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank)
    fail<ShapeError>("the tensor has rank {}; the limit is {}", tensor.ndim, kMaxRank);
  const auto list = [&](const std::int64_t* values) { return Shape(std::span(values, tensor.ndim)); };
  BlobOptions options{.device = device_from(tensor.device)};
  if (tensor.strides != nullptr) options.strides = list(tensor.strides);
  if (managed->deleter != nullptr) options.deleter = [managed](void*) { managed->deleter(managed); };
  void* const data = tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  return from_blob(data, list(tensor.shape), dtype_from(tensor.dtype), options);
}

}  // namespace retape
