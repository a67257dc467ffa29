#pragma once

#include <array>
#include <filesystem>
#include <string>

namespace millpond::emulator {

// Opens `name` in the `millpond` directory next to libmillpond.so. Throws std::runtime_error if
// dlopen fails.
void* LoadPlugin(const std::string& name);
std::filesystem::path GetPluginDirectory();
std::filesystem::path GetPythonPackageDirectory();

// The libraries in the `emulator` subdirectory, in load order.
inline constexpr std::array kEmulatedLibraries = {
    "libcuda.so.1",      "libcudart.so.13", "libnvidia-ml.so.1", "libcublas.so.13",
    "libcublasLt.so.13", "libcudnn.so.9",   "libnccl.so.2"};

}  // namespace millpond::emulator
