// The libFuzzer targets, chosen by RETAPE_FUZZ_TARGET. A reader may throw FileError and nothing else, its message must
// be one line of UTF-8, and what it accepts must be consistent.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <retape/io/io.hpp>
#include <stdexcept>

namespace {

namespace io = retape::io;

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

/// The path of a file in memory that holds the bytes.
std::string as_file(std::string_view bytes) {
  static const int kFile = memfd_create("input", 0);
  require(ftruncate(kFile, 0) == 0 && pwrite(kFile, bytes.data(), bytes.size(), 0) == std::ssize(bytes), "no file");
  return "/proc/self/fd/" + std::to_string(kFile);
}

void fuzz_safetensors(std::string_view input) {
  const io::Safetensors file(as_file(input));
  for (const auto& [name, x] : file.read_all()) {
    require(x.shape() == file.shape(name) && x.dtype() == file.dtype(name), "a tensor differs from its header");
  }
}

/// The input is a tokenizer.json, a zero byte, and a text.
void fuzz_tokenizer(std::string_view input) {
  const std::string_view json = input.substr(0, input.find('\0'));
  const io::Tokenizer tokenizer(as_file(json));
  std::vector<std::int64_t> ids;
  try {
    ids = tokenizer.encode(io::Utf8Stream().push(input.substr(json.size())));
  } catch (const retape::ValueError&) {
    return;  // the file's own pattern met PCRE2's limit on backtracking
  }
  for (const std::int64_t id : ids) require(id >= 0 && id < tokenizer.vocab_size(), "an id is out of range");
  tokenizer.decode(ids);
}

void fuzz_text(std::string_view input) {
  const std::string text = io::read_text(as_file(input));
  require(io::encode_utf8(io::decode_utf8(text)) == text && text.find('\r') == std::string::npos, "unclean text");
}

using Target = void (*)(std::string_view);

Target chosen_target() {
  const std::map<std::string, Target> targets{{"safetensors", fuzz_safetensors},
                                              {"npy", [](std::string_view input) { io::read_npy(as_file(input)); }},
                                              {"idx", [](std::string_view input) { io::read_idx(as_file(input)); }},
                                              {"tokenizer", fuzz_tokenizer},
                                              {"text", fuzz_text}};
  const char* name = std::getenv("RETAPE_FUZZ_TARGET");
  require(name != nullptr && targets.contains(name), "RETAPE_FUZZ_TARGET names no target");
  return targets.at(name);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const Target kTarget = chosen_target();
  try {
    kTarget({reinterpret_cast<const char*>(data), size});
  } catch (const retape::FileError& error) {
    require(io::decode_utf8(error.what()).find(U'\n') == std::u32string::npos, "a message has several lines");
  }
  return 0;
}
