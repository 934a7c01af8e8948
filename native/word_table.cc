// Tokenises texts by looking their words up, and asks Python for the ids of those that are new.
#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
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
// The length of a text that is left to the caller.
constexpr int64_t kLeftOut = -1;

template <typename T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <typename T>
nb::bytearray to_bytes(const std::vector<T>& values) {
  return nb::bytearray(values.data(), values.size() * sizeof(T));
}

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
    tokens_.reserve(found_.size() + new_ids_.size());
    lengths_.reserve(texts_.size());
    size_t at = 0;
    for (const Text& text : texts_) {
      const size_t start = tokens_.size();
      for (; at < text.end_found; ++at) {
        if (found_[at] >= 0) {
          tokens_.push_back(found_[at]);
        } else {
          append(tokens_, new_ids(~found_[at]));
        }
      }
      const size_t length = std::min(tokens_.size() - start, limit_);
      const bool is_complete = text.is_whole || length == limit_;
      tokens_.resize(start + (is_complete ? length : 0));
      if (from_end_) std::reverse(tokens_.begin() + start, tokens_.end());
      lengths_.push_back(is_complete ? int64_t(length) : kLeftOut);
    }
  }

  nb::tuple result() const { return nb::make_tuple(to_bytes(tokens_), to_bytes(lengths_)); }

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
  std::vector<int32_t> tokens_;
  std::vector<int64_t> lengths_;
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

// The ranges of `source` with these starts and sizes, end to end.
nb::bytearray gather(const Array<int32_t>& source, const Array<int64_t>& starts,
                     const Array<int64_t>& sizes) {
  if (starts.size() != sizes.size()) throw nb::value_error("each range needs a start and a size");
  size_t total = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const size_t start = starts(i), size = sizes(i);
    if (start > source.size() || size > source.size() - start) throw nb::index_error("bad range");
    total += size;
  }
  nb::bytearray result(nullptr, total * sizeof(int32_t));
  auto* to = static_cast<int32_t*>(result.data());
  for (size_t i = 0; i < sizes.size(); ++i)
    to = std::copy_n(source.data() + starts(i), sizes(i), to);
  return result;
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_word_table, module) {
  using jaxops::WordSplitter, jaxops::WordTable;
  nb::set_leak_warnings(false);  // A daemon thread may hold a table to the end.
  module.attr("MAY_END") = WordSplitter::kMayEnd;
  module.attr("STARTS") = WordSplitter::kStarts;
  module.attr("UNSPACED") = WordSplitter::kUnspaced;
  module.def("gather", jaxops::gather);
  nb::class_<WordTable>(module, "WordTable")
      .def(nb::init<const jaxops::Array<uint8_t>&>())
      .def("encode", &WordTable::encode,
           "The first or last `limit` ids of each text, end to end as int32, and their lengths as "
           "int64. A text that is left out has the length -1.");
}
