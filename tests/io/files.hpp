#pragma once

// Files made for one test.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <retape/io/io.hpp>
#include <string>

#include "support/test.hpp"

namespace retape::test {

using namespace std::string_literals;

/// A new folder, with a space and an accent in its name, that is removed at the end of the test.
class Folder {
 public:
  Folder() { std::filesystem::create_directories(path); }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  std::filesystem::path put(const std::string& name, const std::string& bytes) const {
    std::filesystem::create_directories((path / name).parent_path());
    std::ofstream(path / name, std::ios::binary) << bytes;
    return path / name;
  }

  const std::filesystem::path path = std::filesystem::temp_directory_path() / ("retape é " + std::to_string(getpid()));
};

/// A bad file, and words that the error must hold.
struct Refusal {
  std::string bytes;
  std::string cause;
};

template <class Read>
void check_refusals(const std::string& name, const std::vector<Refusal>& refusals, const Read& read) {
  const Folder folder;
  for (const Refusal& refusal : refusals) {
    const std::filesystem::path path = folder.put(name, refusal.bytes);
    CHECK_THAT(error_of<FileError>([&] { read(path); }), contains(path.string()) && contains(refusal.cause));
  }
}

inline std::string repeat(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

}  // namespace retape::test
