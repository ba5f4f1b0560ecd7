#include <algorithm>
#include <bitset>
#include <map>
#include <retape/io/bpe.hpp>
#include <retape/io/splitter.hpp>
#include <retape/io/tokenizer.hpp>
#include <retape/io/utf8.hpp>
#include <set>

namespace retape::io {
namespace {

using detail::excerpt;
using detail::fail_file;
using detail::flag_option;
using detail::Json;
using detail::member;
using detail::Path;
using detail::require_option;
using detail::TokenId;
using Ids = std::vector<std::int64_t>;

constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::size_t kMaxSteps = 64;

/// Tokens that are cut out of the text before anything else: the leftmost first, and of those the longest.
class AddedTokens {
 public:
  void add(const std::string& content, TokenId id) {
    ids_.emplace(content, id);
    lengths_.insert(content.size());
    first_bytes_.set(static_cast<unsigned char>(content.front()));
  }

  /// Appends their ids, and passes on the text between them.
  void split(std::string_view text, Ids& ids, const std::function<void(std::string_view)>& take) const {
    for (std::size_t at = 0; at < text.size();) {
      const auto* token = starting(text.substr(at));
      if (token == nullptr) {
        ++at;
        continue;
      }
      if (at > 0) take(text.substr(0, at));
      ids.push_back(token->second);
      text.remove_prefix(at + token->first.size());
      at = 0;
    }
    if (!text.empty()) take(text);
  }

 private:
  const std::pair<const std::string, TokenId>* starting(std::string_view text) const {
    if (!first_bytes_[static_cast<unsigned char>(text.front())]) return nullptr;
    for (const std::size_t length : lengths_) {
      if (const auto found = ids_.find(text.substr(0, length)); found != ids_.end()) return &*found;
    }
    return nullptr;
  }

  std::map<std::string, TokenId, std::less<>> ids_;
  std::set<std::size_t, std::greater<>> lengths_;
  std::bitset<256> first_bytes_;
};

/// The steps of one stage of the pipeline, which is null, one step, or a Sequence that lists them under `key`.
std::vector<Json> steps_of(const Path& path, const Json& stage, const std::string& key) {
  if (stage.is_null()) return {};
  if (member(stage, "type") != "Sequence") return {stage};
  if (!member(stage, key).is_array()) fail_file(path, "a Sequence has no list \"{}\"", key);
  std::vector<Json> steps;
  for (const Json& item : member(stage, key)) std::ranges::move(steps_of(path, item, key), std::back_inserter(steps));
  if (steps.size() > kMaxSteps) fail_file(path, "it has more than the limit of {} {}", kMaxSteps, key);
  return steps;
}

[[noreturn]] void refuse_step(const Path& path, std::string_view stage, const Json& step) {
  fail_file(path, "the {} {} is not implemented", stage, excerpt(member(step, "type").dump()));
}

Path find_tokenizer(const Path& path) {
  std::error_code unreadable;  // opening names the cause
  return std::filesystem::is_directory(path, unreadable) ? path / "tokenizer.json" : path;
}

}  // namespace

struct Tokenizer::Pipeline {
  Pipeline(Path file, const Json& json) : path(std::move(file)), model(path, member(json, "model")) {
    require_option(path, json, "truncation");
    require_option(path, json, "padding");
    for (const Json& step : steps_of(path, member(json, "normalizer"), "normalizers")) {
      refuse_step(path, "normalizer", step);
    }
    read_pre_tokenizer(steps_of(path, member(json, "pre_tokenizer"), "pretokenizers"));
    for (const Json& step : steps_of(path, member(json, "decoder"), "decoders")) {
      if (member(step, "type") != "ByteLevel") refuse_step(path, "decoder", step);
    }
    for (const auto& [spelling, id] : model.vocabulary()) {
      if (!bytes.emplace(id, detail::token_bytes(spelling)).second) fail_file(path, "two tokens have the id {}", id);
    }
    read_added_tokens(member(json, "added_tokens"));
    for (const Json& step : steps_of(path, member(json, "post_processor"), "processors")) {
      if (member(step, "type") == "TemplateProcessing" && before.empty() && after.empty()) {
        read_template(step);
      } else if (member(step, "type") != "ByteLevel") {  // which only trims offsets
        refuse_step(path, "post_processor", step);
      }
    }
    for (const auto& token : bytes) size = std::max(size, token.first + 1);
  }

  void read_pre_tokenizer(const std::vector<Json>& steps) {
    for (const Json& step : steps) {
      const Json& type = member(step, "type");
      if (type == "Digits") {
        splitters.emplace_back(path, flag_option(path, step, "individual_digits", false) ? "\\p{N}" : "\\p{N}+");
      } else if (type == "Split") {
        require_option(path, step, "behavior", "Isolated");
        require_option(path, step, "invert", false);
        const Json& regex = member(member(step, "pattern"), "Regex");
        if (!regex.is_string()) fail_file(path, "a Split whose pattern is not a Regex is not implemented");
        splitters.emplace_back(path, regex.get<std::string>());
      } else if (type == "ByteLevel" && &step == &steps.back()) {
        add_prefix_space = flag_option(path, step, "add_prefix_space", true);
        if (flag_option(path, step, "use_regex", true)) byte_level_splitter.emplace(path, kByteLevelPattern);
        return;
      } else {
        refuse_step(path, type == "ByteLevel" ? "step after the pre_tokenizer" : "pre_tokenizer", step);
      }
    }
    fail_file(path, "only byte-level BPE is implemented, and the pre_tokenizer does not end in ByteLevel");
  }

  void read_added_tokens(const Json& tokens) {
    if (!tokens.is_null() && !tokens.is_array()) fail_file(path, "\"added_tokens\" is not a list");
    auto next_id = static_cast<TokenId>(model.vocabulary().size());
    for (const Json& token : tokens) {
      for (const char* option : {"single_word", "lstrip", "rstrip"}) require_option(path, token, option, false);
      if (!member(token, "content").is_string()) fail_file(path, "an added token has no content");
      const std::string content = member(token, "content");
      if (content.empty() || added.contains(content)) continue;
      // The reference numbers these tokens itself, whatever ids the file gives them.
      const TokenId id = detail::checked_token_id(path, member(token, "id"));
      const std::optional<TokenId> known = model.find(content);
      if (id != known.value_or(next_id) || (!known && bytes.contains(id))) {
        fail_file(path, "the added token \"{}\" has the id {}, which does not fit the vocabulary", excerpt(content),
                  id);
      }
      next_id = std::max(next_id, id + 1);
      added[content] = id;
      bytes[id] = content;
      const bool normalized = flag_option(path, token, "normalized", !flag_option(path, token, "special", false));
      (normalized ? normalized_tokens : raw_tokens).add(content, id);
    }
  }

  void read_template(const Json& step) {
    int texts = 0;
    for (const Json& item : member(step, "single")) {
      if (member(member(item, "Sequence"), "id") == "A") {
        ++texts;
        continue;
      }
      const Json& name = member(member(item, "SpecialToken"), "id");
      const Json& token = member(member(step, "special_tokens"), name.is_string() ? name.get<std::string>() : "");
      const Json& ids = member(token, "ids");
      if (!ids.is_array()) fail_file(path, "the template's item {} has no ids", excerpt(item.dump()));
      for (const Json& id : ids) {
        if (!bytes.contains(detail::checked_token_id(path, id))) fail_file(path, "no token has the id {}", id.dump());
        if (before.size() + after.size() == kMaxSteps) fail_file(path, "the template adds over {} tokens", kMaxSteps);
        (texts == 0 ? before : after).push_back(id.get<std::int64_t>());
      }
    }
    if (texts != 1) fail_file(path, "a template that holds the text {} times is not implemented", texts);
  }

  /// Runs the splitters from `step` on, then the byte level and the model.
  void encode_piece(std::string_view piece, std::size_t step, Ids& ids) const {
    if (step < splitters.size()) {
      return splitters[step].split(piece, [&](std::string_view part) { encode_piece(part, step + 1, ids); });
    }
    std::string spaced;
    if (add_prefix_space && !piece.starts_with(' ')) piece = spaced.append(" ").append(piece);
    if (!byte_level_splitter) return model.encode(piece, ids);
    byte_level_splitter->split(piece, [&](std::string_view word) { model.encode(word, ids); });
  }

  Path path;
  detail::BytePairModel model;
  AddedTokens raw_tokens, normalized_tokens;  // matched in this order
  std::map<std::string, TokenId> added;
  std::vector<detail::Splitter> splitters;
  bool add_prefix_space = false;
  std::optional<detail::Splitter> byte_level_splitter;
  Ids before, after;
  std::unordered_map<std::int64_t, std::string> bytes;
  std::int64_t size = 0;
};

Tokenizer::Tokenizer(const std::filesystem::path& path)
    : pipeline_(std::make_shared<const Pipeline>(find_tokenizer(path), detail::read_json(find_tokenizer(path)))) {}

Ids Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  detail::check_utf8(text);
  const Pipeline& pipeline = *pipeline_;
  Ids ids = options.add_special_tokens ? pipeline.before : Ids();
  pipeline.raw_tokens.split(text, ids, [&](std::string_view part) {
    pipeline.normalized_tokens.split(part, ids, [&](std::string_view piece) { pipeline.encode_piece(piece, 0, ids); });
  });
  if (options.add_special_tokens) ids.insert(ids.end(), pipeline.after.begin(), pipeline.after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const std::int64_t> ids) const {
  std::string text;
  for (const std::int64_t id : ids) {
    const auto found = pipeline_->bytes.find(id);
    if (found == pipeline_->bytes.end()) detail::fail<IndexError>("decode: no token has the id {}", id);
    text += found->second;
  }
  return text;
}

std::optional<std::int64_t> Tokenizer::token_id(std::string_view token) const {
  const auto found = pipeline_->added.find(std::string(token));
  if (found != pipeline_->added.end()) return found->second;
  return pipeline_->model.find(std::string(token));
}

std::int64_t Tokenizer::vocab_size() const { return pipeline_->size; }

}  // namespace retape::io
