#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace retape::io {

/// The bytes of a file, as they are.
std::string read_file(const std::filesystem::path& path);

/// Writes a temporary file, syncs it and renames it, so a failure or a kill leaves what was there before.
/// The folder must exist. A device or a pipe, such as /dev/stdout, is written directly.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace retape::io
