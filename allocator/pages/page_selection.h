#pragma once

#include <cstddef>
#include <vector>

#include "allocator/pages/page_mapper.h"

namespace millpond::internal {

// Selects pages for an alias mapping of `size` bytes. `free_pages` hold at least that many, and are
// in address order, as is the result.
std::vector<Page*> SelectPagesForAlias(std::vector<Page*> free_pages, std::size_t size);

}  // namespace millpond::internal
