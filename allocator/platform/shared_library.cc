#include "allocator/platform/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "absl/strings/str_cat.h"
#include "allocator/base/causes.h"
#include "millpond/error.h"

namespace millpond::internal {

std::optional<SharedLibrary> SharedLibrary::Open(std::span<const std::string> names,
                                                 std::string& error) {
  error.clear();
  for (const int load_flag : {RTLD_NOLOAD, 0}) {
    for (const std::string& name : names) {
      if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | load_flag)) {
        return SharedLibrary(handle);
      }
      if (load_flag == 0 && error.empty()) error = dlerror();
    }
  }
  return std::nullopt;
}

SharedLibrary::SharedLibrary(void* handle) : handle_(handle) {
  const link_map* loaded = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0) path_ = loaded->l_name;
}

void* SharedLibrary::FindSymbol(const char* name) const { return dlsym(handle_, name); }

void SharedLibrary::ThrowMissingSymbol(const char* name) const {
  throw Error(ErrorCode::kNoLibrary,
              absl::StrCat(path_, " does not export ", name,
                           ": the file is corrupt, or has an incompatible version. ",
                           FormatCauseTag(Cause::kMissingLibrary)));
}

}  // namespace millpond::internal
