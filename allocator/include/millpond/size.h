#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "millpond/export.h"

namespace millpond {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;
inline constexpr std::size_t kTiB = 1024 * kGiB;

/// The alignment of every block, in bytes. PyTorch's kernels and CUDA textures require it.
inline constexpr std::size_t kAlignment = 512;
/// A larger size throws kInvalidArgument.
inline constexpr std::size_t kLargestRequest = 64 * kTiB;

/// Parses a size such as "4096", "512MiB" or "1.5 GB". KiB to TiB are powers of 1024, and kB to TB
/// powers of 1000. Throws Error (kInvalidArgument) for any other text.
MILLPOND_EXPORT std::size_t ParseSize(std::string_view text);

/// Formats `bytes` with a binary unit, for example "1.50 GiB".
MILLPOND_EXPORT std::string FormatSize(std::size_t bytes);

}  // namespace millpond
