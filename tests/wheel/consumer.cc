// Uses the standard types and exceptions that cross the library's interface.
#include <millpond/millpond.h>

#include <exception>
#include <iostream>

int main() {
  millpond::Pool pool(millpond::Device(0), millpond::Options().With("limit=64MiB"));
  const millpond::Stream stream = millpond::Stream::Legacy();
  try {
    pool.Allocate(millpond::kGiB, stream);
  } catch (const millpond::OutOfMemory& error) {
    std::cout << "requested " << millpond::FormatSize(error.shortage().requested_bytes) << '\n';
  }
  try {
    millpond::ParseSize("no size");
  } catch (const std::runtime_error&) {
    std::cout << "caught runtime_error\n";
  }
  // With a second C++ runtime in the library, the throws would unbalance this count.
  std::cout << "uncaught " << std::uncaught_exceptions() << '\n';
}
