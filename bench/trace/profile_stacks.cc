#include "bench/trace/profile_stacks.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxScopeNameLength = 400;
constexpr std::size_t kMaxThreadCount = 65'536;

// Converts "model.py(7): forward" to the "forward (model.py:7)" of snapshots.
std::string FormatScopeName(Text name) {
  name = name.substr(0, kMaxScopeNameLength);
  const std::size_t close = name.rfind("): ");
  const std::size_t open = name.rfind('(', close);
  if (close == Text::npos || open == Text::npos) return std::string(name);
  return absl::StrCat(name.substr(close + 3), " (", name.substr(0, open), ":",
                      name.substr(open + 1, close - open - 1), ")");
}

bool IsStackScope(const ProfileEvent& event) {
  // A step's number or a built-in's address would make equal stacks differ.
  if (!event.duration || absl::StartsWith(event.name, "ProfilerStep#") ||
      absl::StartsWith(event.name, "<built-in")) {
    return false;
  }
  return event.category == "python_function" || event.category == "cpu_op" ||
         event.category == "user_annotation" || event.category == "Operator";
}

}  // namespace

std::vector<const ProfileStacks::Scope*> ProfileStacks::Thread::AdvanceTo(double time) {
  for (; next_index < scopes.size() && scopes[next_index].start_time <= time; ++next_index) {
    const Scope& scope = scopes[next_index];
    while (!open_scopes.empty() && open_scopes.back()->end_time <= scope.start_time)
      open_scopes.pop_back();
    // An operator's inner operators, such as aten::empty, identify nothing.
    if (!scope.is_operator || open_scopes.empty() || !open_scopes.back()->is_operator)
      open_scopes.push_back(&scope);
  }
  while (!open_scopes.empty() && open_scopes.back()->end_time < time) open_scopes.pop_back();
  const auto innermost = std::span(open_scopes).last(std::min(open_scopes.size(), kMaxFrameCount));
  std::vector<const Scope*> stack(innermost.rbegin(), innermost.rend());
  // An annotation outlasts the function that opens it, so an outer scope may have ended.
  std::erase_if(stack, [&](const Scope* scope) { return scope->end_time < time; });
  return stack;
}

std::size_t ProfileStacks::GetThreadIndex(const ProfileEvent& event) {
  const auto [found, is_new] =
      thread_indices_.try_emplace(event.thread.substr(0, kMaxScopeNameLength), threads_.size());
  if (is_new) threads_.emplace_back();
  if (threads_.size() > kMaxThreadCount)
    ThrowInvalidArgument(absl::StrCat("a profile has at most ", kMaxThreadCount, " threads"));
  return found->second;
}

void ProfileStacks::AddScope(const ProfileEvent& event) {
  if (!IsStackScope(event)) return;
  const std::uint32_t name = builder_.InternName(FormatScopeName(event.name));
  if (name == 0) return;
  const std::size_t thread_index = GetThreadIndex(event);
  threads_[thread_index].scopes.push_back(
      {event.start_time, event.start_time + event.duration.value_or(0), event.sequence_number, name,
       absl::StartsWith(event.name, "aten::")});
}

void ProfileStacks::IndexScopes() {
  for (Thread& thread : threads_) {
    std::ranges::stable_sort(thread.scopes, {}, [](const Scope& scope) {
      return std::pair(scope.start_time, -scope.end_time);
    });
    for (const Scope& scope : thread.scopes) {
      if (!scope.is_operator || !scope.sequence_number) continue;
      // Of the operators that have one number, the last created the node. Each thread has its own
      // numbers, so a number that two threads use is ambiguous.
      ForwardOperator& forward =
          forward_operators_.try_emplace(*scope.sequence_number, ForwardOperator{&thread})
              .first->second;
      forward.modules.clear();
      if (forward.thread != &thread) continue;
      for (const Scope* outer : thread.AdvanceTo(scope.start_time)) {
        if (absl::StartsWith(builder_.trace().names[outer->name], kModuleFramePrefix))
          forward.modules.push_back(outer->name);
      }
    }
    thread.open_scopes.clear();
    thread.next_index = 0;
  }
}

std::uint32_t ProfileStacks::InternStack(std::size_t thread_index, double time) {
  std::vector<std::uint32_t> frames;
  std::span<const std::uint32_t> forward_modules;
  bool is_in_module = false;
  for (const Scope* scope : threads_[thread_index].AdvanceTo(time)) {
    frames.push_back(scope->name);
    const std::string& name = builder_.trace().names[scope->name];
    is_in_module |= absl::StartsWith(name, kModuleFramePrefix);
    if (!scope->sequence_number || !absl::StartsWith(name, "autograd::engine::")) continue;
    const auto found = forward_operators_.find(*scope->sequence_number);
    if (found != forward_operators_.end()) forward_modules = found->second.modules;
  }
  if (!is_in_module) frames.insert(frames.end(), forward_modules.begin(), forward_modules.end());
  return builder_.InternStack(frames);
}

}  // namespace millpond::bench
