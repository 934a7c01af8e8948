// Tokenises texts by looking their words up, and asks Python for the ids of those that are new.
#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <mutex>
#include <numeric>
#include <string>
#include <unordered_map>

#include "word_splitter.h"
#include "word_store.h"

namespace nb = nanobind;

namespace jaxops {
namespace {

// In bytes. A text with a longer word is left to the caller, since that word is unlikely to recur.
constexpr size_t kLongestWord = 256;
// Of a text that will be cut, no more characters than this are read for each token that is kept.
constexpr size_t kCharactersPerToken = 32;
// Less work than this takes less time than getting the GIL back may.
constexpr size_t kFewBytes = 4096;

template <typename T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <typename T>
nb::bytearray to_bytes(const std::vector<T>& values) {
  return nb::bytearray(values.data(), values.size() * sizeof(T));
}

// Lists of tokens, as Python's `TokenLists` has them.
struct EndToEnd {
  std::vector<int32_t> tokens;
  std::vector<int64_t> starts, lengths;

  void reserve(size_t lists, size_t size) {
    tokens.reserve(size);
    starts.reserve(lists);
    lengths.reserve(lists);
  }
  void append(Ids ids) { tokens.insert(tokens.end(), ids.begin(), ids.end()); }
  void end_list(size_t start) {
    starts.push_back(start);
    lengths.push_back(tokens.size() - start);
  }
  nb::tuple arrays() const {
    return nb::make_tuple(to_bytes(tokens), to_bytes(starts), to_bytes(lengths));
  }
};

// At exit, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding its stack,
// which aborts the process from C++. So the thread waits for the end instead, as 3.14 has it do.
template <typename Step>
auto waiting_at_exit(Step step) {
  try {
    return step();
  } catch (abi::__forced_unwind&) {
    while (true) pause();
  }
}

class ReleasedGil {
 public:
  ~ReleasedGil() {
    waiting_at_exit([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// The steps of one call. Only `read` and `learn` need the GIL.
class Call {
 public:
  Call(size_t limit, bool from_end) : limit_(limit), from_end_(from_end) {}

  // Copies the texts as UTF-8. PyUnicode_AsUTF8 would leave a copy in each for as long as it lives.
  void read(const nb::list& texts) {
    const Py_ssize_t most = limit_ * kCharactersPerToken + kLongestWord;
    texts_.reserve(texts.size());
    for (const nb::handle given : texts) {
      const Py_ssize_t length = PyUnicode_GetLength(given.ptr());
      if (length < 0) throw nb::python_error();
      nb::object text = nb::borrow(given);
      if (length > most) {
        const Py_ssize_t start = from_end_ ? length - most : 0;
        text = nb::steal(PyUnicode_Substring(given.ptr(), start, start + most));
        if (!text) throw nb::python_error();
      }
      const auto utf8 = nb::steal<nb::bytes>(PyUnicode_AsUTF8String(text.ptr()));
      if (utf8) {
        bytes_.append(utf8.c_str(), utf8.size());
      } else if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) {
        PyErr_Clear();  // A lone surrogate. None of the text is read, so it will be left out.
      } else {
        throw nb::python_error();
      }
      texts_.push_back({.end_byte = bytes_.size(), .is_whole = utf8 && length <= most});
    }
  }

  bool is_small() const { return bytes_.size() < kFewBytes; }
  bool has_new_words() const { return !new_words_.empty(); }

  void look_up(const WordSplitter& splitter, const WordStore& store) {
    found_.reserve(bytes_.size() / 3);
    size_t start = 0;
    for (Text& text : texts_) {
      std::string_view rest(bytes_.data() + start, text.end_byte - start);
      // A new word counts as the one token that it nearly always has at least. A space has none.
      for (size_t count = 0; !rest.empty() && count < limit_;) {
        const size_t size = from_end_ ? splitter.last_word(rest) : splitter.first_word(rest);
        // The word at the edge of an excerpt may go on beyond it.
        if (size > kLongestWord || (size == rest.size() && !text.is_whole)) break;
        const std::string_view word = rest.substr(from_end_ ? rest.size() - size : 0, size);
        rest = rest.substr(from_end_ ? 0 : size, rest.size() - size);
        if (const auto ids = store.find(word)) {
          append(found_, *ids);
          count += ids->size();
        } else {
          const auto [place, is_first] = numbers_.try_emplace(word, new_words_.size());
          if (is_first) new_words_.push_back(word);
          found_.push_back(~place->second);
          count += size > 1;
        }
      }
      text.is_whole &= rest.empty();
      text.end_found = found_.size();
      start = text.end_byte;
    }
  }

  // `tokenize` takes the words, and gives their ids end to end and how many each has.
  void learn(const nb::callable& tokenize) {
    nb::list words;
    for (const std::string_view word : new_words_) words.append(nb::str(word.data(), word.size()));
    const auto found = nb::steal(waiting_at_exit(
        [&] { return PyObject_CallFunctionObjArgs(tokenize.ptr(), words.ptr(), nullptr); }));
    if (!found) throw nb::python_error();
    const auto ids = nb::cast<Array<int32_t>>(found[0]);
    const auto counts = nb::cast<Array<int64_t>>(found[1]);
    new_ids_.assign(ids.data(), ids.data() + ids.size());
    new_starts_.resize(counts.size() + 1);
    std::partial_sum(counts.data(), counts.data() + counts.size(), new_starts_.begin() + 1);
    if (counts.size() != new_words_.size() || new_starts_.back() != ids.size()) {
      throw nb::value_error("the counts of ids do not fit the words");
    }
  }

  // False if the store had no room for them all.
  bool add_new_words(WordStore& store) const {
    for (size_t number = 0; number < new_words_.size(); ++number) {
      if (!store.add(new_words_[number], new_ids(number))) return false;
    }
    return true;
  }

  void assemble() {
    std::vector<int32_t>& tokens = lists_.tokens;
    lists_.reserve(texts_.size(), found_.size() + new_ids_.size());
    size_t at = 0;
    for (const Text& text : texts_) {
      const size_t start = tokens.size();
      for (; at < text.end_found; ++at) {
        if (found_[at] >= 0) {
          tokens.push_back(found_[at]);
        } else {
          append(tokens, new_ids(~found_[at]));
        }
      }
      const size_t length = std::min(tokens.size() - start, limit_);
      const bool is_complete = text.is_whole || length == limit_;
      tokens.resize(start + (is_complete ? length : 0));
      if (from_end_) std::reverse(tokens.begin() + start, tokens.end());
      if (!is_complete) left_out_.push_back(lists_.starts.size());
      lists_.end_list(start);
    }
  }

  nb::tuple result() const { return nb::make_tuple(lists_.arrays(), left_out_); }

 private:
  struct Text {
    size_t end_byte, end_found = 0;
    // Whether all of it was read, and later whether all of it was looked up.
    bool is_whole;
  };

  // Tokens are gathered in the order of reading, which from the end is backwards.
  void append(std::vector<int32_t>& to, Ids ids) const {
    for (size_t i = 0; i < ids.size(); ++i) to.push_back(ids[from_end_ ? ids.size() - 1 - i : i]);
  }

  Ids new_ids(size_t number) const {
    return {new_ids_.data() + new_starts_[number], new_ids_.data() + new_starts_[number + 1]};
  }

  const size_t limit_;
  const bool from_end_;
  std::string bytes_;
  std::vector<Text> texts_;
  // The ids of known words, and in place of each new word the complement of its number.
  std::vector<int32_t> found_;
  std::unordered_map<std::string_view, int32_t> numbers_;
  std::vector<std::string_view> new_words_;
  std::vector<int32_t> new_ids_;
  std::vector<size_t> new_starts_;
  EndToEnd lists_;
  std::vector<size_t> left_out_;
};

class WordTable {
 public:
  explicit WordTable(const Array<uint8_t>& flags)
      : splitter_({flags.data(), flags.data() + flags.size()}) {
    if (flags.size() < 128) throw nb::value_error("flags must cover ASCII at least");
  }

  nb::tuple encode(const nb::list& texts, uint32_t limit, bool from_end,
                   const nb::callable& tokenize) {
    Call call(limit, from_end);
    const auto without_gil = [&](auto step) {
      std::optional<ReleasedGil> release;
      if (!call.is_small()) release.emplace();
      step();
    };
    call.read(texts);
    without_gil([&] {
      call.look_up(splitter_, *store());
      if (!call.has_new_words()) call.assemble();
    });
    if (call.has_new_words()) {
      call.learn(tokenize);
      without_gil([&] {
        remember(call);
        call.assemble();
      });
    }
    return call.result();
  }

 private:
  std::shared_ptr<WordStore> store() {
    const std::lock_guard lock(replacing_);
    return store_;
  }

  // A full store is replaced by an empty one, and is freed when its last reader is done.
  void remember(const Call& call) {
    const std::lock_guard lock(adding_);
    if (call.add_new_words(*store())) return;
    auto empty = std::make_shared<WordStore>();
    const std::lock_guard replacement(replacing_);
    store_.swap(empty);
  }

  const WordSplitter splitter_;
  std::shared_ptr<WordStore> store_ = std::make_shared<WordStore>();
  std::mutex adding_, replacing_;
};

// Tokens, and where each list starts in them and how long it is.
using Lists = std::tuple<Array<int32_t>, Array<int64_t>, Array<int64_t>>;

// Each item's list of each part in turn, with the constants before, between and after those.
nb::tuple interleave(const std::vector<std::vector<int32_t>>& constants,
                     const std::vector<Lists>& parts) {
  if (parts.empty() || constants.size() != parts.size() + 1) throw nb::value_error("bad frame");
  const size_t count = std::get<1>(parts[0]).size();
  size_t total = 0;
  for (const auto& constant : constants) total += count * constant.size();
  for (const auto& [tokens, starts, lengths] : parts) {
    if (starts.size() != count || lengths.size() != count) throw nb::value_error("unequal parts");
    for (size_t i = 0; i < count; ++i) {
      const size_t start = starts(i), size = lengths(i);
      if (start > tokens.size() || size > tokens.size() - start) throw nb::index_error("bad range");
      total += size;
    }
  }
  EndToEnd result;
  result.reserve(count, total);
  for (size_t i = 0; i < count; ++i) {
    const size_t start = result.tokens.size();
    result.append(constants[0]);
    for (size_t part = 0; part < parts.size(); ++part) {
      const auto& [tokens, starts, lengths] = parts[part];
      result.append(Ids(tokens.data() + starts(i), lengths(i)));
      result.append(constants[part + 1]);
    }
    result.end_list(start);
  }
  return result.arrays();
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_word_table, module) {
  using jaxops::WordSplitter, jaxops::WordTable;
  nb::set_leak_warnings(false);  // A daemon thread may hold a table to the end.
  module.attr("MAY_END") = WordSplitter::kMayEnd;
  module.attr("STARTS") = WordSplitter::kStarts;
  module.attr("UNSPACED") = WordSplitter::kUnspaced;
  module.def("interleave", jaxops::interleave);
  nb::class_<WordTable>(module, "WordTable")
      .def(nb::init<const jaxops::Array<uint8_t>&>())
      .def("encode", &WordTable::encode,
           "The first or last `limit` ids of each text, as int32 tokens and int64 starts and "
           "lengths, and the indices of the texts that are left out.");
}
