#pragma once

#include <string_view>

namespace millpond::torch {

// Redirects the calls that the loaded library `file_name` makes to the imported function `symbol`.
// Calls from other libraries are not affected. Does nothing if there is no such library or import.
void RedirectImport(std::string_view file_name, std::string_view symbol, void* replacement);

}  // namespace millpond::torch
