#include "text/normalize.h"

#include <unictype.h>
#include <uninorm.h>
#include <unistr.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "text/utf8.h"

namespace quern {

std::string to_nfc(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t valid = valid_utf8_length(text);
    if (valid == 0) {
      result += text[0];
      text.remove_prefix(1);
      continue;
    }
    size_t length = 0;
    const std::unique_ptr<uint8_t, decltype(&std::free)> normalized(
        u8_normalize(UNINORM_NFC, reinterpret_cast<const uint8_t*>(text.data()), valid, nullptr, &length), std::free);
    if (normalized == nullptr) throw std::bad_alloc();
    result.append(reinterpret_cast<const char*>(normalized.get()), length);
    text.remove_prefix(valid);
  }
  return result;
}

size_t leading_spaces(std::string_view text) {
  size_t bytes = 0;
  for (ucs4_t code = 0; bytes < text.size();) {
    const int length = u8_mbtouc(&code, reinterpret_cast<const uint8_t*>(&text[bytes]), text.size() - bytes);
    if (!uc_is_property_white_space(code)) break;
    bytes += length;
  }
  return bytes;
}

}  // namespace quern
