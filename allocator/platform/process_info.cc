#include "allocator/platform/process_info.h"

#include <fstream>

namespace millpond::internal {

ProcessInfo ReadProcessInfo(int pid) {
  // The format is "PID (NAME) STATE ...", and NAME may contain any character.
  std::string text;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), text, '\0');
  const std::size_t name_start = text.find('(') + 1;
  const std::size_t name_end = text.rfind(") ");
  if (name_end == std::string::npos) return {};
  const char state = text[name_end + 2];
  return {text.substr(name_start, name_end - name_start), state == 'T', state == 't'};
}

}  // namespace millpond::internal
