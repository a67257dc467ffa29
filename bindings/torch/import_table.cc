#include "import_table.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <map>
#include <span>

namespace millpond::torch {
namespace {

struct Redirection {
  std::string_view file_name;
  std::string_view symbol;
  void* replacement;
};

void WriteImportSlot(const dl_phdr_info& module, std::uintptr_t slot, void* value) {
  const std::uintptr_t page_size = getpagesize();
  const std::uintptr_t page = slot / page_size * page_size;
  // The loader write-protects the pages that end within the RELRO segment.
  bool is_read_only = false;
  for (const auto& header : std::span(module.dlpi_phdr, module.dlpi_phnum)) {
    const std::uintptr_t start = module.dlpi_addr + header.p_vaddr;
    is_read_only |= header.p_type == PT_GNU_RELRO && slot >= start &&
                    page + page_size <= start + header.p_memsz;
  }
  void* page_address = reinterpret_cast<void*>(page);
  if (is_read_only && mprotect(page_address, page_size, PROT_READ | PROT_WRITE) != 0) return;
  __atomic_store_n(reinterpret_cast<void**>(slot), value, __ATOMIC_RELEASE);
  if (is_read_only) mprotect(page_address, page_size, PROT_READ);
}

void RedirectInModule(const dl_phdr_info& module, const Redirection& redirection) {
  // glibc has already added the load address to the entries that are addresses.
  std::map<std::int64_t, std::uintptr_t> dynamic;
  for (const auto& header : std::span(module.dlpi_phdr, module.dlpi_phnum)) {
    if (header.p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const Elf64_Dyn*>(module.dlpi_addr + header.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) dynamic[entry->d_tag] = entry->d_un.d_val;
  }
  if (dynamic[DT_JMPREL] < module.dlpi_addr) return;
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(dynamic[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(dynamic[DT_STRTAB]);
  for (const Elf64_Rela& relocation :
       std::span(reinterpret_cast<const Elf64_Rela*>(dynamic[DT_JMPREL]),
                 dynamic[DT_PLTRELSZ] / sizeof(Elf64_Rela))) {
    if (redirection.symbol != names + symbols[ELF64_R_SYM(relocation.r_info)].st_name) continue;
    WriteImportSlot(module, module.dlpi_addr + relocation.r_offset, redirection.replacement);
  }
}

}  // namespace

void RedirectImport(std::string_view file_name, std::string_view symbol, void* replacement) {
  Redirection redirection{file_name, symbol, replacement};
  dl_iterate_phdr(
      [](dl_phdr_info* module, std::size_t /*size*/, void* data) {
        const auto& requested = *static_cast<Redirection*>(data);
        const std::string_view path = module->dlpi_name;
        if (path.substr(path.rfind('/') + 1) == requested.file_name) {
          RedirectInModule(*module, requested);
        }
        return 0;
      },
      &redirection);
}

}  // namespace millpond::torch
