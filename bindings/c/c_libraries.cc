#include <array>

#include "bindings/c/conversions.h"
#include "millpond/libraries.h"

namespace millpond::internal {
namespace {

StatusReader GetStatusReader(millpond_library library) {
  static constexpr std::array<StatusReader, 6> kReaders = {CublasStatus, CublasStatus, CudnnStatus,
                                                           CudaStatus,   CufftStatus,  NcclStatus};
  if (static_cast<std::size_t>(library) < kReaders.size()) return kReaders.at(library);
  throw Error(ErrorCode::kInvalidArgument,
              "The argument 'library' is not a millpond_library value.");
}

}  // namespace
}  // namespace millpond::internal

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

millpond_status millpond_create_libraries(millpond_pool* pool, millpond_libraries** libraries) {
  return TranslateExceptions([&] {
    RequireNonNull(libraries, "libraries") = nullptr;
    *libraries = reinterpret_cast<millpond_libraries*>(new Libraries(ToPool(pool)));
  });
}

void millpond_destroy_libraries(millpond_libraries* libraries) {
  delete reinterpret_cast<Libraries*>(libraries);
}

millpond_status millpond_with_handle(millpond_libraries* libraries, millpond_library library,
                                     CUstream_st* stream, millpond_lease_visitor visitor,
                                     void* context) {
  const auto visit = [&](const auto& lease) {
    const millpond_lease c_struct{lease.get(), lease.workspace().data(), lease.workspace().size()};
    visitor(context, &c_struct);
  };
  return TranslateExceptions([&] {
    RequireNonNull(visitor, "visitor");
    if (library == MILLPOND_CUBLAS) return visit(ToLibraries(libraries).Cublas(stream));
    if (library == MILLPOND_CUBLAS_LT) return visit(ToLibraries(libraries).CublasLt(stream));
    if (library == MILLPOND_CUDNN) return visit(ToLibraries(libraries).Cudnn(stream));
    throw Error(ErrorCode::kInvalidArgument, "Only cuBLAS, cuBLASLt and cuDNN have handles.");
  });
}

millpond_status millpond_guard(millpond_libraries* libraries, millpond_library library,
                               const char* name, int may_repeat, int (*call)(void* context),
                               void* context) {
  return TranslateExceptions([&] {
    RequireNonNull(call, "call");
    ToLibraries(libraries).Guard(
        {&RequireNonNull(name, "name"), GetStatusReader(library), may_repeat != 0},
        [&] { return call(context); });
  });
}
