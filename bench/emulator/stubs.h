#pragma once

#include <cstdio>

// Defines a function that programs link to and the emulator does not model. It prints its name and
// returns `kNotSupported`. The translation unit must not include the real prototype.
#define MILLPOND_STUB(name)                                                \
  extern "C" int name() {                                                  \
    std::fputs("Millpond's emulator does not model " #name ".\n", stderr); \
    return kNotSupported;                                                  \
  }
