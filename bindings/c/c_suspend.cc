// The C API for tags, suspend and resume.
#include <span>

#include "bindings/c/conversions.h"

namespace millpond::internal {
namespace {

static_assert(MILLPOND_SUSPEND_DISCARD == static_cast<int>(SuspendAction::kDiscard));
static_assert(MILLPOND_SUSPEND_LEAVE == static_cast<int>(SuspendAction::kLeave));

SuspendAction ToSuspendAction(int action) {
  if (action < MILLPOND_SUSPEND_KEEP || action > MILLPOND_SUSPEND_LEAVE) {
    throw Error(ErrorCode::kInvalidArgument,
                "action=" + std::to_string(action) + " is not a millpond_suspend_action.");
  }
  return static_cast<SuspendAction>(action);
}

}  // namespace
}  // namespace millpond::internal

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

millpond_status millpond_tag_allocations(millpond_pool* pool, const char* tag,
                                         millpond_registration** registration) {
  return ReturnRegistration(registration,
                            [&] { return ToPool(pool).TagAllocations(NullToEmpty(tag)); });
}

millpond_status millpond_suspend(millpond_pool* pool, const millpond_tag_action* actions,
                                 size_t action_count, millpond_suspend_action default_action,
                                 millpond_suspend_result* result, size_t size) {
  return TranslateExceptions([&] {
    SuspendOptions options{.default_action = ToSuspendAction(default_action)};
    if (action_count > 0) RequireNonNull(actions, "actions");
    for (const millpond_tag_action& entry : std::span(actions, action_count)) {
      options.actions[NullToEmpty(entry.tag)] = ToSuspendAction(entry.action);
    }
    const SuspendResult bytes = ToPool(pool).Suspend(options);
    if (result == nullptr) return;
    CopyOut({bytes.released_bytes, bytes.copied_bytes, bytes.shared_bytes}, *result, size);
  });
}

millpond_status millpond_resume(millpond_pool* pool, const char* const* tags, size_t tag_count,
                                int retain_host_memory) {
  return TranslateExceptions([&] {
    ResumeOptions options{.retain_host_memory = retain_host_memory != 0};
    if (tag_count > 0) RequireNonNull(tags, "tags");
    if (tags != nullptr) {
      std::vector<std::string>& names = options.tags.emplace();
      for (const char* tag : std::span(tags, tag_count)) names.emplace_back(NullToEmpty(tag));
    }
    ToPool(pool).Resume(options);
  });
}
