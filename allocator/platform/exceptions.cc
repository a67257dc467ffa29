// With std::bad_alloc as a second base class, std::exception would be ambiguous and its handlers
// would not match. Instead, the exception is thrown with a type_info that matches one more handler
// type. libstdc++ uses the same virtual function for its two std::ios_base::failure types.
#include "allocator/platform/exceptions.h"

#include <cxxabi.h>

#include <memory>
#include <new>
#include <typeinfo>

#include "millpond/resource_base.h"

namespace millpond::internal {

#ifdef __GLIBCXX__
namespace {

struct ExceptionObject {
  explicit ExceptionObject(const OutOfMemory& cause) : failure(cause), bad_alloc(cause) {}

  OutOfMemory failure;  // Must be first: handlers for its types receive the object's address.
  BadAlloc bad_alloc;
};

// Has the name and the base class of OutOfMemory, so it compares equal to that type.
class OutOfMemoryTypeInfo final : public abi::__si_class_type_info {
 public:
  OutOfMemoryTypeInfo()
      : __si_class_type_info(typeid(OutOfMemory).name(),
                             static_cast<const __class_type_info*>(&typeid(Error))) {}

  using __si_class_type_info::__do_upcast;  // NOLINT(bugprone-reserved-identifier)
  bool __do_upcast(const __class_type_info* handler_type, void** object) const override {
    // NOLINTNEXTLINE(bugprone-parent-virtual-call): the direct base class hides this overload.
    if (*handler_type != typeid(std::bad_alloc))
      return __class_type_info::__do_upcast(handler_type, object);
    *object = static_cast<std::bad_alloc*>(&static_cast<ExceptionObject*>(*object)->bad_alloc);
    return true;
  }
};

}  // namespace

void ThrowWithBadAlloc(const OutOfMemory& failure) {
  // Never destroyed, because a std::exception_ptr can outlive static objects.
  static auto* const type_info = new OutOfMemoryTypeInfo;
  std::unique_ptr<void, void (*)(void*)> storage(
      abi::__cxa_allocate_exception(sizeof(ExceptionObject)), abi::__cxa_free_exception);
  new (storage.get()) ExceptionObject(failure);
  abi::__cxa_throw(storage.release(), type_info,
                   [](void* object) { std::destroy_at(static_cast<ExceptionObject*>(object)); });
}
#else
void ThrowWithBadAlloc(const OutOfMemory& failure) { throw failure; }
#endif

}  // namespace millpond::internal
