#include "allocator/pages/page_selection.h"

#include <algorithm>
#include <span>
#include <utility>

#include "allocator/policy/tuning.h"

namespace millpond::internal {
namespace {

// Keeps the pages with the lowest wait costs, at least `bytes` of them.
void KeepCheapestPages(std::vector<Page*>& pages, std::size_t bytes) {
  std::vector<Page*> by_cost = pages;
  std::ranges::sort(by_cost, {}, &Page::wait_cost);
  WaitCost max_wait_cost = kNoWait;
  for (auto page = by_cost.begin(); page != by_cost.end() && bytes > 0; ++page) {
    max_wait_cost = (*page)->wait_cost;
    bytes = SaturatingSubtract(bytes, (*page)->size);
  }
  std::erase_if(pages, [&](const Page* page) { return page->wait_cost > max_wait_cost; });
}

struct PageRun {
  std::span<Page*> pages;
  std::size_t bytes = 0;
};

std::vector<PageRun> ListRunsLargestFirst(std::span<Page*> pages) {
  std::vector<PageRun> runs;
  for (Page*& page : pages) {
    if (runs.empty() || runs.back().pages.back()->end() != page->address) {
      runs.push_back({{&page, 0}});
    }
    PageRun& run = runs.back();
    run = {{run.pages.data(), run.pages.size() + 1}, run.bytes + page->size};
  }
  std::ranges::stable_sort(runs, std::greater(), &PageRun::bytes);
  return runs;
}

}  // namespace

// Each run that a block takes returns as a separate free block. Taking scattered pages would
// therefore fragment the heap, and cause more alias mappings.
std::vector<Page*> SelectPagesForAlias(std::vector<Page*> free_pages, std::size_t size) {
  KeepCheapestPages(free_pages, kAliasCandidateFactor * size);
  const std::vector<PageRun> runs = ListRunsLargestFirst(free_pages);
  std::vector<Page*> selected;
  for (auto run = runs.begin();; ++run) {
    while (run + 1 != runs.end() && (run + 1)->bytes >= size) ++run;
    const bool is_last = run->bytes >= size;
    for (Page*& page : run->pages) {
      if (page->size >= size) break;
      size -= page->size;
      selected.push_back(std::exchange(page, nullptr));
    }
    if (is_last) break;
  }
  // The rest of the last page is unusable until the block is freed.
  std::erase_if(free_pages, [&](const Page* page) { return page == nullptr || page->size < size; });
  selected.push_back(*std::ranges::min_element(free_pages, {}, &Page::size));
  std::ranges::sort(selected, {}, &Page::address);
  return selected;
}

}  // namespace millpond::internal
