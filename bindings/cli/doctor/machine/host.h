// Host information that does not require the driver.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

// Each returns an empty value if its argument does not exist.
std::string ReadFile(const std::filesystem::path& path);
std::string GetEnvironmentValue(const char* name);
std::vector<std::filesystem::path> ListDirectory(const std::filesystem::path& directory);

// Returns, for example, "python (pid 7, a notebook)". Omits the arguments, which may contain
// secrets.
std::string DescribeProcess(int pid);

// Describes the PCI devices, kernel module and container, as evidence for a driver that fails to
// initialize.
std::vector<std::string> DescribeDriverEnvironment();

void CheckHost(Report& report);

}  // namespace millpond::doctor
