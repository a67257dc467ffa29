#include "bench/emulator/load.h"

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>

#include "bench/emulator/emulator.h"
#include "millpond/c_api.h"

namespace millpond::emulator {

std::filesystem::path GetPluginDirectory() {
  Dl_info library_info{};
  dladdr(millpond_version(), &library_info);
  return std::filesystem::canonical(library_info.dli_fname).parent_path() / "millpond";
}

std::filesystem::path GetPythonPackageDirectory() {
  return std::filesystem::weakly_canonical(GetPluginDirectory() / MILLPOND_PACKAGE);
}

void* LoadPlugin(const std::string& name) {
  void* library = dlopen((GetPluginDirectory() / name).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

Emulator& Load() {
  static Emulator* const emulator = [] {
    void* driver = LoadPlugin("emulator/libcuda.so.1");
    if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != driver) {
      throw std::runtime_error("Cannot load the emulator: another libcuda.so.1 is already loaded.");
    }
    for (const char* name : kEmulatedLibraries) LoadPlugin(std::string("emulator/") + name);
    return reinterpret_cast<decltype(&MillpondEmulator)>(dlsym(driver, "MillpondEmulator"))();
  }();
  return *emulator;
}

}  // namespace millpond::emulator
