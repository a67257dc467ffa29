#include "bench/trace/torch_stacks.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxFieldLength = 200;

}  // namespace

TorchStacks::Frame TorchStacks::ReadFrame(Pickle::Value frame) {
  if (frame.kind != Pickle::Kind::kDict) return {};
  const auto [found, is_new] = frames_.try_emplace(std::int64_t{frame.number});
  if (!is_new) return found->second;
  Text file = pickle_.GetText(pickle_.Find(frame, "filename"));
  // Such as <stdin> and <ipython-input-3>.
  const bool is_python = absl::EndsWith(file, ".py") || absl::StartsWith(file, "<");
  if (file.size() > kMaxFieldLength) file.remove_prefix(file.size() - kMaxFieldLength);
  const Pickle::Value line = pickle_.Find(frame, "line");
  const std::string text = absl::StrCat(
      pickle_.GetText(pickle_.Find(frame, "name")).substr(0, kMaxFieldLength), " (", file, ":",
      line.kind == Pickle::Kind::kInteger ? std::int64_t{line.number} : 0, ")");
  return found->second = {builder_.InternName(text), is_python};
}

std::uint32_t TorchStacks::InternName(Pickle::Value frames) {
  if (frames.kind != Pickle::Kind::kList) return 0;
  const auto [found, is_new] = names_by_list_.try_emplace(std::int64_t{frames.number});
  if (!is_new) return found->second;
  std::vector<std::uint32_t> python_frames;
  std::vector<std::uint32_t> native_frames;
  for (const Pickle::Value item : pickle_.GetItems(frames)) {
    const Frame frame = ReadFrame(item);
    std::vector<std::uint32_t>& destination = frame.is_python ? python_frames : native_frames;
    if (frame.name != 0 && destination.size() < kMaxFrameCount) destination.push_back(frame.name);
  }
  return found->second =
             builder_.InternStack(python_frames.empty() ? native_frames : python_frames);
}

}  // namespace millpond::bench
