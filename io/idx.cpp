#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <retape/io/arrays.hpp>
#include <retape/io/elements.hpp>
#include <vector>

namespace retape::io {
namespace {

using detail::fail_file;

/// Reads a file from its start, unpacking it if it is gzipped.
class Unpacker {
 public:
  explicit Unpacker(const std::filesystem::path& path) : file_(path) {
    const int copy = ::dup(file_.descriptor());  // gzclose closes it
    stream_.reset(gzdopen(copy, "rb"));
    if (!stream_) {
      if (copy >= 0) ::close(copy);
      fail_file(path, "cannot open it: too many open files, or too little memory");
    }
  }

  /// The most that the file can unpack to: deflate shrinks nothing by more than 1032 to 1.
  std::uint64_t bound() const { return file_.size() * (gzdirect(stream_.get()) != 0 ? 1 : 1032); }

  std::size_t read_up_to(void* destination, std::size_t bytes) const {
    const std::size_t count = gzfread(destination, 1, bytes, stream_.get());
    int code = Z_OK;
    gzerror(stream_.get(), &code);
    if (code == Z_BUF_ERROR) fail_file(file_.path(), "it is truncated: its gzip stream ends early");
    if (code != Z_OK) fail_file(file_.path(), "its gzip stream is damaged: {}", zError(code));
    return count;
  }
  void read(void* destination, std::size_t bytes) const {
    if (read_up_to(destination, bytes) < bytes)
      fail_file(file_.path(), "it is truncated: it ends before its data does");
  }
  std::string read_word() const {
    std::string word(4, '\0');
    read(word.data(), word.size());
    return word;
  }

 private:
  detail::InputFile file_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> stream_{nullptr, gzclose};
};

detail::StoredType element_type(const std::filesystem::path& path, const std::string& magic) {
  switch (detail::read_number(magic.substr(0, 3), true)) {
    case 0x08: return {'u', 1, true};
    case 0x09: return {'i', 1, true};
    case 0x0B: return {'i', 2, true};
    case 0x0C: return {'i', 4, true};
    case 0x0D: return {'f', 4, true};
    case 0x0E: return {'f', 8, true};
    default:
      detail::refuse_known_format(path, detail::InputFile(path).read_up_to(0, 32));
      fail_file(path, "it is not an IDX file: it begins with 0x{:08X}", detail::read_number(magic, true));
  }
}

}  // namespace

Tensor read_idx(const std::filesystem::path& path) {
  const Unpacker file(path);
  const std::string magic = file.read_word();
  const detail::StoredType type = element_type(path, magic);
  std::vector<std::uint64_t> sizes(static_cast<unsigned char>(magic[3]));
  std::ranges::generate(sizes, [&] { return detail::read_number(file.read_word(), true); });
  const Shape shape = detail::checked_shape(path, "the array", sizes);
  const std::uint64_t needed = static_cast<std::uint64_t>(shape.numel()) * type.bytes;
  if (needed > file.bound()) fail_file(path, "it is truncated: shape {} needs {} bytes", shape, needed);

  Tensor x = detail::read_elements(shape, type, [&](void* data, std::size_t bytes) { file.read(data, bytes); });
  char stray = 0;  // reading on also makes zlib verify its checksum
  if (file.read_up_to(&stray, 1) > 0) fail_file(path, "it has stray bytes after the data of shape {}", shape);
  return x;
}

}  // namespace retape::io
