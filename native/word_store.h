// A map from words to their ids, which threads read with no lock while one at a time adds to it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

namespace jaxops {

using Ids = std::span<const int32_t>;

// Its size is fixed and nothing is ever removed, so an entry never moves once it is published.
class WordStore {
 public:
  std::optional<Ids> find(std::string_view word) const {
    const int32_t* entry = probe(word).entry;
    if (!entry) return std::nullopt;
    return Ids(entry + kHeader, entry[kIdCount]);
  }

  // False if the store is full.
  bool add(std::string_view word, Ids ids) {
    const auto [slot, existing] = probe(word);
    if (existing) return true;
    const size_t size = kHeader + ids.size() + (word.size() + 3) / 4;
    if (words_ == kSlots / 2 || used_ + size > kCells) return false;
    int32_t* entry = &cells_[used_];
    entry[kIdCount] = ids.size();
    entry[kByteCount] = word.size();
    std::memcpy(std::ranges::copy(ids, entry + kHeader).out, word.data(), word.size());
    slots_[slot].store(used_, std::memory_order_release);
    used_ += size;
    ++words_;
    return true;
  }

 private:
  // 4 MiB of slots, at most half of them in use, and 32 MiB of cells.
  static constexpr size_t kSlots = 1 << 20, kCells = 1 << 23;
  // An entry's cells are these two counts, the ids, and the word's bytes.
  static constexpr int kIdCount = 0, kByteCount = 1, kHeader = 2;

  struct Place {
    size_t slot;
    const int32_t* entry;  // Null if the slot is free.
  };

  Place probe(std::string_view word) const {
    for (size_t slot = std::hash<std::string_view>()(word) % kSlots;; slot = (slot + 1) % kSlots) {
      const uint32_t cell = slots_[slot].load(std::memory_order_acquire);
      if (!cell) return {slot, nullptr};
      const int32_t* entry = &cells_[cell];
      const auto* bytes = reinterpret_cast<const char*>(entry + kHeader + entry[kIdCount]);
      if (word == std::string_view(bytes, entry[kByteCount])) return {slot, entry};
    }
  }

  // Each holds the first cell of an entry, or 0.
  const std::unique_ptr<std::atomic<uint32_t>[]> slots_{new std::atomic<uint32_t>[kSlots]};
  // Left uninitialised, so that a page takes memory only once it is used.
  const std::unique_ptr<int32_t[]> cells_{new int32_t[kCells]};
  size_t used_ = 1, words_ = 0;
};

}  // namespace jaxops
