#pragma once

namespace millpond::preload {

// Runs `callback` on another thread before SIGTERM, SIGINT, SIGHUP or SIGABRT ends the process. The
// process still dies of that signal, within a second. Signals that the program handles or ignores
// are not affected. Call it once.
void RunBeforeFatalSignal(void (*callback)());

}  // namespace millpond::preload
