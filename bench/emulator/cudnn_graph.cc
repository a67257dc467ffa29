// The emulated cuDNN graph API, for graphs of one convolution.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>

#include "bench/emulator/cudnn_model.h"

namespace millpond::emulator {
namespace {

using namespace cudnn;  // NOLINT(google-build-using-namespace)

// As in cuDNN, a descriptor does not own the descriptors that it references. Reading a missing
// attribute throws std::out_of_range.
struct Descriptor {
  int type = 0;
  bool is_finalized = false;
  std::map<int, std::vector<std::int64_t>> attributes;

  // Computed by cudnnBackendFinalize.
  Convolution convolution;
  std::array<std::int64_t, 3> tensor_ids{};
  std::array<std::int64_t, 3> alignments{};
  Algorithm algorithm;

  std::int64_t GetValue(int name) const { return attributes.at(name).at(0); }
  const Descriptor& GetDescriptor(int name) const {
    const auto& referenced = *reinterpret_cast<const Descriptor*>(GetValue(name));
    if (!referenced.is_finalized) throw std::out_of_range("descriptor is not finalized");
    return referenced;
  }
  void CopyFinalizedState(const Descriptor& from) {
    convolution = from.convolution;
    tensor_ids = from.tensor_ids;
    alignments = from.alignments;
    algorithm = from.algorithm;
    is_finalized = true;
  }
};

int FinalizeOperation(Descriptor& operation, std::size_t pass) {
  const Operation& names = kOperations.at(pass);
  const Descriptor& window = operation.GetDescriptor(names.convolution);
  operation.convolution = {.pass = pass,
                           .window = {window.attributes.at(ATTR_CONVOLUTION_PRE_PADDINGS),
                                      window.attributes.at(ATTR_CONVOLUTION_FILTER_STRIDES),
                                      window.attributes.at(ATTR_CONVOLUTION_DILATIONS)}};
  for (std::size_t i = 0; i < 3; ++i) {
    const Descriptor& tensor = operation.GetDescriptor(names.tensors.at(i));
    operation.convolution.tensors.at(i) = {static_cast<int>(tensor.GetValue(ATTR_TENSOR_DATA_TYPE)),
                                           tensor.attributes.at(ATTR_TENSOR_DIMENSIONS)};
    operation.tensor_ids.at(i) = tensor.GetValue(ATTR_TENSOR_UNIQUE_ID);
    operation.alignments.at(i) = tensor.GetValue(ATTR_TENSOR_BYTE_ALIGNMENT);
  }
  return operation.convolution.IsConsistent() ? STATUS_SUCCESS : STATUS_BAD_PARAM;
}

int Finalize(Descriptor& descriptor) {
  for (std::size_t pass = 0; pass < kOperations.size(); ++pass) {
    if (descriptor.type == kOperations.at(pass).descriptor)
      return FinalizeOperation(descriptor, pass);
  }
  if (descriptor.type == BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
    const Descriptor& first = descriptor.GetDescriptor(ATTR_OPERATIONGRAPH_OPS);
    if (descriptor.attributes.at(ATTR_OPERATIONGRAPH_OPS).size() > 1 ||
        first.convolution.window.stride.empty()) {
      return STATUS_NOT_SUPPORTED;
    }
    descriptor.CopyFinalizedState(first);
  } else if (descriptor.type == BACKEND_ENGINEHEUR_DESCRIPTOR) {
    descriptor.CopyFinalizedState(descriptor.GetDescriptor(ATTR_ENGINEHEUR_OPERATION_GRAPH));
  } else if (descriptor.type == BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    descriptor.CopyFinalizedState(descriptor.GetDescriptor(ATTR_EXECUTION_PLAN_ENGINE_CONFIG));
    return descriptor.algorithm.build_status;
  }
  return STATUS_SUCCESS;
}

// HEUR_MODE_FALLBACK returns the last algorithm, and the other modes return all the others.
std::int64_t GetHeuristicResults(const Descriptor& heuristic, std::int64_t capacity,
                                 Descriptor** configs) {
  std::vector<Algorithm> list = heuristic.convolution.ListAlgorithms();
  if (heuristic.GetValue(ATTR_ENGINEHEUR_MODE) == HEUR_MODE_FALLBACK) {
    list.erase(list.begin(), list.end() - 1);
  } else {
    list.pop_back();
  }
  for (std::int64_t i = 0; i < std::min(capacity, std::ssize(list)); ++i) {
    configs[i]->CopyFinalizedState(heuristic);
    configs[i]->algorithm = list[i];
  }
  return capacity == 0 ? std::ssize(list) : std::min(capacity, std::ssize(list));
}

int Execute(const CudnnHandle& handle, const Descriptor& plan, const Descriptor& pack) {
  const std::vector<std::int64_t>& ids = pack.attributes.at(ATTR_VARIANT_PACK_UNIQUE_IDS);
  std::array<const void*, 3> data{};
  for (std::size_t i = 0; i < 3; ++i) {
    const std::int64_t address =
        pack.attributes.at(ATTR_VARIANT_PACK_DATA_POINTERS)
            .at(std::ranges::find(ids, plan.tensor_ids.at(i)) - ids.begin());
    if (address % plan.alignments.at(i) != 0) return STATUS_BAD_PARAM;
    data.at(i) = reinterpret_cast<const void*>(address);
  }
  return plan.convolution.RunConvolution(
      handle, plan.algorithm, data,
      reinterpret_cast<const void*>(pack.GetValue(ATTR_VARIANT_PACK_WORKSPACE)));
}

template <typename Body>
int CatchMissingAttribute(const Body& body) {
  try {
    return body();
  } catch (const std::out_of_range&) {
    return STATUS_BAD_PARAM;
  }
}

}  // namespace

extern "C" {

int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return STATUS_INTERNAL_ERROR;
  *descriptor = new Descriptor{type};
  return STATUS_SUCCESS;
}

int cudnnBackendDestroyDescriptor(void* descriptor) {
  delete static_cast<Descriptor*>(descriptor);
  return STATUS_SUCCESS;
}

int cudnnBackendSetAttribute(void* handle, int name, int type, std::int64_t count,
                             const void* values) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return STATUS_INTERNAL_ERROR;
  Descriptor& descriptor = *static_cast<Descriptor*>(handle);
  if (descriptor.is_finalized) return STATUS_NOT_INITIALIZED;
  const bool is_wide = type == TYPE_INT64 || type == TYPE_HANDLE || type == TYPE_VOID_PTR ||
                       type == TYPE_BACKEND_DESCRIPTOR || type == TYPE_DOUBLE;
  const std::size_t width = is_wide ? 8 : type == TYPE_BOOLEAN ? 1 : 4;
  std::vector<std::int64_t>& stored = descriptor.attributes[name] =
      std::vector<std::int64_t>(count);
  for (std::int64_t i = 0; i < count; ++i)
    std::memcpy(&stored[i], static_cast<const char*>(values) + i * width, width);
  return STATUS_SUCCESS;
}

int cudnnBackendFinalize(void* handle) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return STATUS_INTERNAL_ERROR;
  Descriptor& descriptor = *static_cast<Descriptor*>(handle);
  const int status = CatchMissingAttribute([&] { return Finalize(descriptor); });
  descriptor.is_finalized = status == STATUS_SUCCESS;
  return status;
}

int cudnnBackendGetAttribute(void* handle, int name, int /*type*/, std::int64_t capacity,
                             std::int64_t* count, void* values) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return STATUS_INTERNAL_ERROR;
  const Descriptor& descriptor = *static_cast<Descriptor*>(handle);
  if (!descriptor.is_finalized) return STATUS_NOT_INITIALIZED;
  std::int64_t ignored_count = 0;
  if (count == nullptr) count = &ignored_count;
  if (values == nullptr) capacity = 0;
  *count = 1;
  if (name == ATTR_ENGINEHEUR_RESULTS) {
    *count = GetHeuristicResults(descriptor, capacity, static_cast<Descriptor**>(values));
  } else if (name == ATTR_ENGINE_KNOB_INFO || name == ATTR_ENGINECFG_KNOB_CHOICES ||
             name == ATTR_ENGINE_BEHAVIOR_NOTE) {
    *count = 0;
  } else if (name == ATTR_ENGINE_GLOBAL_INDEX) {
    *static_cast<std::int64_t*>(values) = descriptor.algorithm.number;
  } else if (name == ATTR_ENGINECFG_ENGINE || name == ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    (*static_cast<Descriptor**>(values))->CopyFinalizedState(descriptor);
  } else if (name == ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = descriptor.algorithm.is_deterministic ? 0 : 1;
    std::fill_n(static_cast<int*>(values), std::min(capacity, *count),
                NUMERICAL_NOTE_NONDETERMINISTIC);
  } else if (name == ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<std::size_t*>(values) = descriptor.algorithm.workspace_bytes;
  } else {
    return STATUS_NOT_SUPPORTED;
  }
  return STATUS_SUCCESS;
}

int cudnnBackendExecute(CudnnHandle* handle, void* plan, void* pack) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return STATUS_INTERNAL_ERROR;
  const Descriptor& plan_descriptor = *static_cast<Descriptor*>(plan);
  if (!plan_descriptor.is_finalized) return STATUS_BAD_PARAM;
  return CatchMissingAttribute(
      [&] { return Execute(*handle, plan_descriptor, *static_cast<Descriptor*>(pack)); });
}

}  // extern "C"
}  // namespace millpond::emulator
