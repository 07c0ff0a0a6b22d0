// Sentences and JSON for reports on plans. No launch builds either.
#pragma once

#include <initializer_list>
#include <iomanip>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mirgemm::explain {

template <typename... Parts>
std::string words(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

inline std::string whole(double value) { return words(std::fixed, std::setprecision(0), value); }

namespace json {

inline std::string text(std::string_view value) {
  std::string quoted = "\"";
  for (const char character : value) {
    if (character == '"' || character == '\\') quoted += '\\';
    quoted += character;
  }
  return quoted + '"';
}

inline std::string text_or_null(const char* value) { return value ? text(value) : "null"; }

inline std::string number(double value) { return whole(value); }

inline std::string boolean(bool value) { return value ? "true" : "false"; }

inline std::string joined(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += (list.empty() ? "" : ", ") + item;
  return list;
}

inline std::string array(const std::vector<std::string>& items) {
  return '[' + joined(items) + ']';
}

inline std::string object(std::initializer_list<std::pair<const char*, std::string>> fields) {
  std::vector<std::string> items;
  for (const auto& [key, value] : fields) items.push_back(text(key) + ": " + value);
  return '{' + joined(items) + '}';
}

}  // namespace json
}  // namespace mirgemm::explain
