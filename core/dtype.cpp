#include <array>
#include <ostream>
#include <retape/core/check.hpp>
#include <retape/core/dtype.hpp>

namespace retape {
namespace {
constexpr std::array<std::string_view, 8> kNames{"f32", "f16", "bf16", "f64", "i64", "i32", "u8", "bool"};
}

std::string_view to_string(DType dtype) { return kNames.at(static_cast<std::size_t>(dtype)); }

DType parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kNames.size(); ++i)
    if (kNames[i] == name) return static_cast<DType>(i);
  detail::fail<DTypeError>("unknown dtype '{}': expected f32, f16, bf16, f64, i64, i32, u8 or bool", name);
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace retape
