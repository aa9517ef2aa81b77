#pragma once

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

// Reads what users type.
namespace tensorferry::detail {

inline std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// Without blanks around it; empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : std::string(trim(value));
}

inline std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

// The items of a list that commas or blanks divide.
inline std::vector<std::string> words(std::string_view list) {
  std::vector<std::string> found;
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.size(), list.find_first_of(", \t\r\n", start));
    if (end > start) found.emplace_back(list.substr(start, end - start));
    start = end + 1;
  }
  return found;
}

template <class Number>
bool parse_number(std::string_view text, Number& number) {
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  return result.ec == std::errc() && result.ptr == end;
}

}  // namespace tensorferry::detail
