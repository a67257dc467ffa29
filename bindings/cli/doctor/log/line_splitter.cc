#include "bindings/cli/doctor/log/line_splitter.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

constexpr std::size_t kMaxPartBytes = 32 * kKiB;

bool IsControl(char byte) { return static_cast<unsigned char>(byte) < ' '; }

}  // namespace

void LineSplitter::AddChunk(Text chunk) {
  while (!chunk.empty()) {
    std::size_t consumed_bytes = 1;
    if (IsControl(chunk.front())) {
      AddControl(chunk.front());
    } else if (escape_ != Escape::kNone) {
      SkipEscape(chunk.front());
    } else {
      const Text prefix = chunk.substr(0, kMaxPartBytes);
      consumed_bytes =
          std::ranges::find_if(prefix, [](char byte) { return IsControl(byte); }) - prefix.begin();
      AddPrintable(prefix.substr(0, consumed_bytes));
    }
    chunk.remove_prefix(consumed_bytes);
  }
}

// About 10% of random bytes are control bytes. NULs are weak evidence, because crashes and log
// rotation leave runs of them.
bool LineSplitter::LooksBinary() const {
  return control_bytes_ > 16 + printable_bytes_ / 25 || (printable_bytes_ == 0 && nul_bytes_ > 0);
}

void LineSplitter::AddPrintable(Text printable) {
  printable_bytes_ += printable.size();
  line_.append(printable.data(), printable.size());
  if (line_.size() < kMaxPartBytes) return;
  ReplaceNonBreakingSpaces();
  on_line_({line_number_, line_, begin_, line_.size() - Line::kContextBytes});
  line_.erase(0, line_.size() - 2 * Line::kContextBytes);
  begin_ = Line::kContextBytes;
}

void LineSplitter::AddControl(char byte) {
  switch (byte) {
    case '\0':  // Dropping NULs also decodes UTF-16 without a byte order mark.
      ++nul_bytes_;
      return;
    case '\x1b':
      escape_ = Escape::kStarted;
      return;
    case '\n':
      EndLine();
      ++line_number_;
      break;
    case '\r':
    case '\b':
      EndLine();
      break;
    case '\t':
      AddPrintable(" ");
      break;
    case '\a':
      break;
    default:
      ++control_bytes_;
  }
  escape_ = Escape::kNone;
}

void LineSplitter::SkipEscape(char byte) {
  if (escape_ == Escape::kStarted) {
    if (byte == '[') {
      escape_ = Escape::kControlSequence;
    } else if (byte == ']') {
      escape_ = Escape::kCommand;  // A title or a link, up to the next control byte.
    } else if (byte >= '0') {
      escape_ = Escape::kNone;
    }
  } else if (escape_ == Escape::kControlSequence && static_cast<unsigned char>(byte) >= '@') {
    escape_ = Escape::kNone;
  }
}

// Text copied from a web page contains U+00A0.
void LineSplitter::ReplaceNonBreakingSpaces() {
  if (line_.size() > 2 && line_.find('\xc2') != std::string::npos)
    absl::StrReplaceAll({{"\xc2\xa0", " "}}, &line_);
}

void LineSplitter::EndLine() {
  if (line_.size() == 1) return;
  ReplaceNonBreakingSpaces();
  while (line_.back() == ' ' && line_.size() > begin_ + 1) line_.pop_back();
  line_ += '\n';
  last_line_number_ = line_number_;
  on_line_({line_number_, line_, begin_, line_.size()});
  line_.resize(1);
  line_.front() = '\n';
  begin_ = 0;
}

}  // namespace millpond::doctor
