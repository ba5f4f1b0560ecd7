#include <atomic>
#include <cstring>
#include <retape/backends/gpu/bad_indices.hpp>
#include <retape/backends/gpu/vendor/api.hpp>
#include <retape/core/check.hpp>

namespace retape::detail::gpu {
namespace {

/// Numbers the calling thread. Unlike a std::thread::id, the number is not reused after the thread ends.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> count = 0;
  thread_local const std::uint64_t number = count++;
  return number;
}

}  // namespace

BadIndexFlag BadIndices::flag(std::string text) {
  const std::lock_guard lock(mutex_);
  if (records_ == nullptr) {
    void* memory = nullptr;
    check(api::allocate_pinned(&memory, kRecords * sizeof(BadIndexRecord)), "pin host memory");
    records_ = static_cast<BadIndexRecord*>(std::memset(memory, 0, kRecords * sizeof(BadIndexRecord)));
  }
  return {records_ + thread_number() % kRecords, texts_.insert(std::move(text)).first->c_str(), thread_number()};
}

void BadIndices::throw_any() {
  const std::lock_guard lock(mutex_);
  std::string message;
  for (int i = 0; records_ != nullptr && i < kRecords; ++i) {
    volatile BadIndexRecord& record = records_[i];
    const char* what = record.what;
    if (what == nullptr) continue;
    const std::int64_t value = record.value, limit = record.limit;
    const std::uint64_t author = record.author;
    record.what = nullptr;
    message = limit < 0 ? what : fmt::format("{} {} is outside [0, {})", what, value, limit);
    undelivered_.try_emplace(author, message);
  }
  if (const auto own = undelivered_.extract(thread_number())) throw IndexError(own.mapped());
  if (!message.empty()) throw IndexError(message);
}

}  // namespace retape::detail::gpu
