// The output of `millpond ps`.
#pragma once

#include <string>
#include <vector>

#include "millpond/control.h"

namespace millpond::cli {

const char* GetStateName(ProcessStatus::State state);
const char* GetMemoryName(const PoolStatus& pool);

std::string FormatProcessTable(const std::vector<ProcessStatus>& processes);
std::string FormatProcessJson(const std::vector<ProcessStatus>& processes);

}  // namespace millpond::cli
