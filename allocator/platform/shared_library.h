#pragma once

#include <optional>
#include <span>
#include <string>

namespace millpond::internal {

// A dynamically loaded library, which is never unloaded.
class SharedLibrary {
 public:
  // Opens one of `names`. Prefers a library that is loaded already, because handles must come from
  // the copy that the program calls. If all fail, `error` is the loader's message for the first.
  static std::optional<SharedLibrary> Open(std::span<const std::string> names, std::string& error);

  const std::string& path() const { return path_; }

  // Returns null if the symbol is missing.
  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(FindSymbol(name));
  }

  // Throws kNoLibrary if the symbol is missing.
  template <typename Function>
  void Require(const char* name, Function*& function) const {
    function = Find<Function>(name);
    if (function == nullptr) ThrowMissingSymbol(name);
  }

 private:
  explicit SharedLibrary(void* handle);
  void* FindSymbol(const char* name) const;
  [[noreturn]] void ThrowMissingSymbol(const char* name) const;

  void* handle_;
  std::string path_;
};

}  // namespace millpond::internal
