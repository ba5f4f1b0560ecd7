#pragma once

#include <nlohmann/json.hpp>
#include <retape/io/handles.hpp>

namespace retape::detail {

using Json = nlohmann::json;

inline constexpr std::size_t kMaxJsonBytes = 100'000'000;
inline constexpr std::size_t kMaxJsonDepth = 64;
inline constexpr std::size_t kMaxJsonValues = 10'000'000;

/// Parses an object. The limits, and that no key is repeated, are checked before anything is built.
Json parse_json(const Path& path, std::string_view text);
/// A JSON file, in any encoding that read_text takes.
Json read_json(const Path& path);

/// Null if the key is missing or `object` is not an object.
const Json& member(const Json& object, std::string_view key);

}  // namespace retape::detail
