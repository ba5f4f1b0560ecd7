#pragma once

#include <functional>
#include <memory>
#include <retape/io/handles.hpp>

namespace retape::detail {

/// Cuts text at the matches of a regular expression from a tokenizer.json.
class Splitter {
 public:
  /// Such patterns are written for Oniguruma. Syntax that PCRE2 could read in another way is refused.
  Splitter(const Path& path, std::string_view pattern);

  /// Passes on each match and each stretch between matches, unless it is empty. The text must be valid UTF-8.
  void split(std::string_view text, const std::function<void(std::string_view)>& take) const;

 private:
  struct Code;
  std::shared_ptr<const Code> code_;
};

}  // namespace retape::detail
