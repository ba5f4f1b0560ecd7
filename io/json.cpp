#include <retape/io/json.hpp>
#include <retape/io/text.hpp>
#include <set>
#include <vector>

namespace retape::detail {
namespace {

/// Listens to the parser and keeps nothing but the keys of the open objects.
class Inspector final : public Json::json_sax_t {
 public:
  explicit Inspector(Path path) : path_(std::move(path)) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool start_array(std::size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) fail_file(path_, "the JSON key \"{}\" appears twice", excerpt(name));
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    fail_file(path_, "invalid JSON: {}", excerpt(message.substr(message.find("] ") + 2)));
  }

 private:
  bool count() {
    if (++values_ > kMaxJsonValues) fail_file(path_, "the JSON holds more than the limit of {} values", kMaxJsonValues);
    return true;
  }
  bool open() {
    if (keys_.size() == kMaxJsonDepth) fail_file(path_, "the JSON nests deeper than the limit of {}", kMaxJsonDepth);
    keys_.emplace_back();
    return count();
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  Path path_;
  std::vector<std::set<std::string>> keys_;
  std::size_t values_ = 0;
};

void check_json(const Path& path, std::string_view text) {
  // The parser would take a zero byte for the end, and ignore what follows.
  if (text.find('\0') != std::string_view::npos) fail_file(path, "invalid JSON: it holds a zero byte");
  Inspector inspector(path);
  Json::sax_parse(text, &inspector);
  if (text[text.find_last_not_of(" \t\r\n")] != '}') fail_file(path, "the JSON is not an object");
}

}  // namespace

Json parse_json(const Path& path, std::string_view text) {
  check_json(path, text);
  return Json::parse(text);
}

Json read_json(const Path& path) { return Json::parse(io::read_json_text(path)); }

const Json& member(const Json& object, std::string_view key) {
  static const Json kMissing;
  const auto found = object.find(key);
  return found == object.end() ? kMissing : *found;
}

}  // namespace retape::detail

std::string retape::io::read_json_text(const std::filesystem::path& path) {
  const detail::InputFile file(path);
  if (file.size() > detail::kMaxJsonBytes) {
    detail::fail_file(path, "it has {} bytes; the limit is {}", file.size(), detail::kMaxJsonBytes);
  }
  detail::refuse_known_format(path, file.read_up_to(0, 32));
  std::string text = read_text(path);
  detail::check_json(path, text);
  return text;
}
