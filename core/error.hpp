#pragma once

#include <stdexcept>

namespace retape {

/// Everything that retape throws. The message names the op, the module and the bad value.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct ShapeError : Error {
  using Error::Error;
};
struct DTypeError : Error {
  using Error::Error;
};
/// A missing device, tensors on different devices, or a failure that the driver reports.
struct DeviceError : Error {
  using Error::Error;
};
struct IndexError : Error {
  using Error::Error;
};
struct ValueError : Error {
  using Error::Error;
};
struct AutogradError : Error {
  using Error::Error;
};
struct OutOfMemoryError : Error {
  using Error::Error;
};
struct FileError : Error {
  using Error::Error;
};
/// Something that a captured step could not repeat on replay.
struct CaptureError : Error {
  using Error::Error;
};

}  // namespace retape
