// Finds where words meet in UTF-8 text. jaxops/text/_word_table.py decides where they may.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

namespace jaxops {

class WordSplitter {
 public:
  // Two words meet where a character that may end one comes before a character that starts one.
  static constexpr uint8_t kMayEnd = 1, kStarts = 2;
  // A script without spaces has no words that recur, so the size of one is given as `kEndless`.
  static constexpr uint8_t kUnspaced = 4;
  static constexpr size_t kEndless = SIZE_MAX;

  // The flags of each code point. The last entry is for all higher ones.
  explicit WordSplitter(std::vector<uint8_t> flags) : flags_(std::move(flags)) {}

  // The size in bytes of the first word of a text that is not empty.
  size_t first_word(std::string_view text) const {
    uint8_t before = 0;
    for (size_t at = 0; at < text.size();) {
      const auto [flags, size] = character(&text[at]);
      if (meet(before, flags)) return at;
      if (flags & kUnspaced) return kEndless;
      before = flags;
      at += size;
    }
    return text.size();
  }

  size_t last_word(std::string_view text) const {
    uint8_t after = 0;
    for (size_t at = text.size(); at-- > 0;) {
      if (is_continuation(text[at])) continue;
      const auto [flags, size] = character(&text[at]);
      if (meet(flags, after)) return text.size() - at - size;
      if (flags & kUnspaced) return kEndless;
      after = flags;
    }
    return text.size();
  }

 private:
  struct Character {
    uint8_t flags;
    int size;
  };

  static bool meet(uint8_t before, uint8_t after) {
    return (after & kStarts) && (before & kMayEnd);
  }
  static bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

  // Python made the bytes, so they are valid.
  Character character(const char* bytes) const {
    const uint8_t lead = bytes[0];
    if (lead < 0x80) return {flags_[lead], 1};
    const int size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    size_t code = lead & (0x7F >> size);
    for (int i = 1; i < size; ++i) code = code << 6 | (bytes[i] & 0x3F);
    return {flags_[std::min(code, flags_.size() - 1)], size};
  }

  const std::vector<uint8_t> flags_;
};

}  // namespace jaxops
