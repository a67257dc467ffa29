#include "bench/trace/pickle.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

// Documented in Python's pickletools module.
enum Opcode : unsigned char {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kDup = '2',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kPersistentId = 'P',
  kBinPersistentId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kDict = 'd',
  kAppends = 'e',
  kBinGet = 'h',
  kInstance = 'i',
  kLongBinGet = 'j',
  kList = 'l',
  kObject = 'o',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kNewObject = 0x81,
  kExtension1 = 0x82,
  kExtension2 = 0x83,
  kExtension4 = 0x84,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kShortBinUnicode = 0x8c,
  kBinUnicode8 = 0x8d,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjectWithKeywords = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

constexpr std::uint64_t kMaxProtocol = 5;
constexpr std::size_t kMaxTextBytes = 16 * kMiB;
constexpr std::size_t kMaxOpenMarks = 100;
constexpr std::size_t kMaxKeyCount = 64;
constexpr std::size_t kMaxMemoIndexGap = 1 << 16;
constexpr std::int64_t kMaxInteger = (std::int64_t{1} << 59) - 1;

// Parsing a PyTorch snapshot uses 2 to 6 bytes of memory per input byte.
constexpr std::size_t kBudgetBytesPerInputByte = 10;
constexpr std::size_t kBaseBudgetBytes = 16 * kMiB;
constexpr std::size_t kMaxBudgetBytes = 4 * kGiB;
constexpr std::size_t kBytesPerContainer = 40;
constexpr std::size_t kBaseVisitBudget = 1 << 16;

}  // namespace

class Pickle::Interpreter {
 public:
  Interpreter(Pickle& pickle, Input& input) : pickle_(pickle), input_(input) {}

  Value Run() {
    for (Opcode opcode = kStop; (opcode = static_cast<Opcode>(ReadUnsigned(1))) != kStop;)
      Execute(opcode);
    if (stack_.size() != 1 || !marks_.empty())
      ThrowInvalidArgument("the pickle is corrupt: STOP needs one value and no MARK on the stack");
    return stack_.back();
  }

 private:
  void Execute(Opcode opcode) {
    switch (opcode) {
      case kBinGet:
        return PushFromMemo(ReadUnsigned(1));
      case kLongBinGet:
        return PushFromMemo(ReadUnsigned(4));
      case kBinPut:
        return StoreInMemo(ReadUnsigned(1));
      case kLongBinPut:
        return StoreInMemo(ReadUnsigned(4));
      case kMemoize:
        return StoreInMemo(memo_.size());

      case kNone:
        return Push(Value{});
      case kTrue:
      case kFalse:
        return Push(Value{Kind::kOther});
      case kBinFloat:
        ReadBytes(sizeof(double));
        return Push(Value{Kind::kOther});
      case kBinInt1:
        return Push(Value{Kind::kInteger, static_cast<std::uint8_t>(ReadUnsigned(1))});
      case kBinInt2:
        return Push(Value{Kind::kInteger, static_cast<std::uint16_t>(ReadUnsigned(2))});
      case kBinInt:
        return PushSigned(4);
      case kLong1:
        return PushSigned(ReadUnsigned(1));
      case kLong4:
        return PushSigned(ReadUnsigned(4));
      case kShortBinUnicode:
      case kShortBinString:
      case kShortBinBytes:
        return PushText(ReadUnsigned(1));
      case kBinUnicode:
      case kBinString:
      case kBinBytes:
        return PushText(ReadUnsigned(4));
      case kBinUnicode8:
      case kBinBytes8:
      case kByteArray8:
        return PushText(ReadUnsigned(8));

      case kEmptyList:
      case kEmptyTuple:
      case kEmptySet:
        return PushContainer(Kind::kList, 0);
      case kEmptyDict:
        return PushContainer(Kind::kDict, 0);
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return PushContainer(Kind::kList, opcode - kTuple1 + 1);
      case kList:
      case kTuple:
      case kFrozenSet:
        return PushContainer(Kind::kList, CloseMark());
      case kDict:
        return PushContainer(Kind::kDict, CloseMark());
      case kAppend:
        return ExtendContainer(Kind::kList, 1);
      case kSetItem:
        return ExtendContainer(Kind::kDict, 2);
      case kAppends:
      case kAddItems:
        return ExtendContainer(Kind::kList, CloseMark());
      case kSetItems:
        return ExtendContainer(Kind::kDict, CloseMark());

      case kMark:
        return OpenMark();
      case kDup:
        return Push(*PeekStack(1));
      case kPop:
        return PopStack(1);
      case kPopMark:
        return PopStack(CloseMark());
      case kFrame:
        ReadBytes(8);
        return;
      case kProtocol:
        return ValidateProtocol(ReadUnsigned(1));

      case kGlobal:
      case kInstance:
        ThrowCodeExecutionError(ReadGlobalName());
      case kStackGlobal:
        ThrowCodeExecutionError(GetStackGlobalName());
      case kReduce:
      case kBuild:
      case kObject:
      case kNewObject:
      case kNewObjectWithKeywords:
      case kExtension1:
      case kExtension2:
      case kExtension4:
      case kPersistentId:
      case kBinPersistentId:
        ThrowCodeExecutionError("an object");
      default:
        ThrowInvalidArgument(absl::StrFormat("%#04x is not a supported pickle opcode", +opcode));
    }
  }

  [[noreturn]] static void ThrowCodeExecutionError(const std::string& description) {
    ThrowInvalidArgument(
        "the pickle references " + description +
        ", which would run code. A memory snapshot contains only built-in data types");
  }

  std::string ReadGlobalName() {
    const Text text = input_.Peek(kKiB).substr(0, kKiB);
    const Text lines = text.substr(0, text.find('\n', text.find('\n') + 1));
    return Quote(absl::StrReplaceAll(lines, {{"\n", "."}}));
  }

  std::string GetStackGlobalName() {
    const auto parts = PeekStack(2);
    if (parts[0].kind != Kind::kText || parts[1].kind != Kind::kText) return "a global";
    return Quote(absl::StrFormat("%s.%s", pickle_.GetText(parts[0]), pickle_.GetText(parts[1])));
  }

  static void ValidateProtocol(std::uint64_t protocol) {
    if (protocol <= kMaxProtocol) return;
    ThrowInvalidArgument(absl::StrFormat(
        "the pickle has protocol %d, but only 2 to %d are supported", protocol, kMaxProtocol));
  }

  Text ReadBytes(std::size_t bytes) {
    if (bytes > kMaxTextBytes) ThrowInvalidArgument("a value in the pickle is longer than 16 MiB");
    const Text text = input_.Peek(bytes);
    if (text.size() < bytes) {
      ThrowInvalidArgument("the pickle is truncated, so the allocated blocks cannot be determined");
    }
    input_.Skip(bytes);
    return {text.data(), bytes};
  }

  std::uint64_t ReadUnsigned(std::size_t bytes) {
    std::uint64_t number = 0;
    const Text digits = ReadBytes(bytes);
    for (std::size_t i = 0; i < bytes; ++i) {
      number |= std::uint64_t{static_cast<unsigned char>(digits[i])} << 8 * i;
    }
    return number;
  }

  void PushSigned(std::size_t bytes) {
    if (bytes == 0) return Push(Value{Kind::kInteger, 0});
    if (bytes > sizeof(std::int64_t)) {
      ReadBytes(bytes);
      return Push(Value{Kind::kOther});
    }
    const std::size_t unused_bits = 64 - 8 * bytes;
    const std::int64_t number =
        static_cast<std::int64_t>(ReadUnsigned(bytes) << unused_bits) >> unused_bits;
    const bool is_in_range = number >= -kMaxInteger && number <= kMaxInteger;
    Push(is_in_range ? Value{Kind::kInteger, number} : Value{Kind::kOther});
  }

  void PushText(std::size_t bytes) {
    const Text text = ReadBytes(bytes);
    ChargeMemoryBudget(bytes + sizeof(std::size_t));
    pickle_.text_buffer_.append(text.data(), text.size());
    Push(Value{Kind::kText, std::ssize(pickle_.text_starts_) - 1});
    pickle_.text_starts_.push_back(pickle_.text_buffer_.size());
  }

  void ChargeMemoryBudget(std::size_t bytes) {
    charged_bytes_ += bytes;
    if (charged_bytes_ > kMaxBudgetBytes)
      ThrowInvalidArgument("the pickle's data need more than 4 GiB; record fewer entries");
    if (charged_bytes_ > kBaseBudgetBytes + kBudgetBytesPerInputByte * input_.offset()) {
      ThrowInvalidArgument("the pickle holds far more objects than a memory snapshot of its size");
    }
  }

  // A value is charged once here, and not again when it moves from the stack to a container.
  void Push(Value value) {
    ChargeMemoryBudget(sizeof(Value));
    stack_.push_back(value);
  }

  std::vector<Value>::iterator PeekStack(std::size_t count) {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) {
      ThrowInvalidArgument("the pickle is corrupt: stack underflow");
    }
    return stack_.end() - static_cast<std::ptrdiff_t>(count);
  }

  void PopStack(std::size_t count) { stack_.erase(PeekStack(count), stack_.end()); }

  void OpenMark() {
    if (marks_.size() == kMaxOpenMarks) ThrowInvalidArgument("the pickle is nested too deeply");
    marks_.push_back(stack_.size());
  }

  // Returns the count of values since the mark.
  std::size_t CloseMark() {
    if (marks_.empty())
      ThrowInvalidArgument("the pickle is corrupt: an opcode has no matching MARK");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void MoveInto(Value container, std::size_t count) {
    if (container.kind == Kind::kDict && count % 2 != 0) {
      ThrowInvalidArgument("the pickle is corrupt: a key has no value");
    }
    std::vector<Value>& items = pickle_.containers_[container.number];
    items.insert(items.end(), PeekStack(count), stack_.end());
    PopStack(count);
  }

  void PushContainer(Kind kind, std::size_t count) {
    ChargeMemoryBudget(kBytesPerContainer);
    const Value container{kind, std::ssize(pickle_.containers_)};
    pickle_.containers_.emplace_back();
    MoveInto(container, count);
    Push(container);
  }

  void ExtendContainer(Kind kind, std::size_t count) {
    const Value container = *PeekStack(count + 1);
    if (container.kind != kind)
      ThrowInvalidArgument("the pickle is corrupt: items are added to a value of the wrong type");
    MoveInto(container, count);
  }

  void StoreInMemo(std::size_t index) {
    if (index >= memo_.size()) {
      const std::size_t added_count = index + 1 - memo_.size();
      if (added_count > kMaxMemoIndexGap)
        ThrowInvalidArgument("the pickle is corrupt: a memo index is too large");
      ChargeMemoryBudget(added_count * sizeof(Value));
      memo_.resize(index + 1);
    }
    memo_[index] = *PeekStack(1);
  }

  void PushFromMemo(std::size_t index) {
    if (index >= memo_.size())
      ThrowInvalidArgument("the pickle is corrupt: a memo index is undefined");
    Push(memo_[index]);
  }

  Pickle& pickle_;
  Input& input_;
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Value> memo_;
  std::size_t charged_bytes_ = 0;
};

Pickle::Pickle(Input& input) {
  try {
    root_ = Interpreter(*this, input).Run();
  } catch (const Error& error) {
    ThrowInvalidArgument(absl::StrFormat("%s (at byte %d)", error.what(), input.offset()));
  }
  // A useful item occupies at least two input bytes, so exceeding this budget means that shared
  // lists are being revisited.
  remaining_visits_ = kBaseVisitBudget + input.offset() / 2;
}

Text Pickle::GetText(Value text) const {
  if (text.kind != Kind::kText) return {};
  const std::size_t start = text_starts_[text.number];
  return Text(text_buffer_).substr(start, text_starts_[text.number + 1] - start);
}

std::span<const Pickle::Value> Pickle::GetItems(Value list) {
  if (list.kind != Kind::kList) return {};
  const std::vector<Value>& items = containers_[list.number];
  if (items.size() > remaining_visits_)
    ThrowInvalidArgument(
        "the pickle references the same lists too many times for a memory snapshot");
  remaining_visits_ -= items.size();
  return items;
}

Pickle::Value Pickle::Find(Value dict, Text key) const {
  if (dict.kind != Kind::kDict) return {};
  const std::vector<Value>& items = containers_[dict.number];
  if (items.size() > 2 * kMaxKeyCount)
    ThrowInvalidArgument("a dict has more keys than any in a memory snapshot");
  // If a key is repeated, the last value wins, as in Python.
  for (std::size_t end = items.size(); end > 0; end -= 2) {
    if (GetText(items[end - 2]) == key) return items[end - 1];
  }
  return {};
}

}  // namespace millpond::bench
