#include <retape/core/backend.hpp>
#include <retape/core/context.hpp>
#include <retape/core/guest.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/streams.hpp>

namespace retape {

void adl_barrier::order_after(Device device, void* stream) {
  detail::forbid_in_capture("order_after would not repeat; call it before the step");
  detail::Backend& backend = detail::backend(device);
  backend.order(stream, backend.stream());
}

void adl_barrier::order_before(Device device, void* stream) {
  detail::forbid_in_capture("order_before would not repeat; call it after the step");
  detail::Backend& backend = detail::backend(device);
  backend.order(backend.stream(), stream);
}

const detail::Guest*& detail::guest() {
  thread_local const Guest* current = nullptr;
  return current;
}

}  // namespace retape
