#pragma once

#include <span>

#include "bindings/cli/report/block_groups.h"

namespace millpond::bench {

// Sets each group's label to the shortest description that distinguishes it from the others.
void AssignLabels(std::span<BlockGroup> groups, Grouping grouping);

}  // namespace millpond::bench
