// Pages can be registered for RDMA and exported wherever the driver grants that.
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDevicePageCapabilitiesTest = AnyDevice;
using PageCapabilitiesTest = Emulated;

constexpr unsigned kDescriptorType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr unsigned kFabricType = 8;

std::uint64_t ReadPointerAttribute(const void* pointer, CUpointer_attribute attribute) {
  std::uint64_t value = 0;
  MILLPOND_CUDA(PointerGetAttribute, &value, attribute, AddressOf(pointer));
  return value;
}

bool IsRdmaCapable(const void* pointer) {
  return ReadPointerAttribute(pointer, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE) != 0;
}

TEST_F(AnyDevicePageCapabilitiesTest, BlocksAreRdmaCapableIfDeviceIs) {
  int is_supported = 0;
  MILLPOND_CUDA(DeviceGetAttribute, &is_supported,
                CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0);
  for (const std::size_t bytes : {kKiB, 100 * kMiB}) {
    const Block block = AllocateBlock(bytes, nullptr);
    EXPECT_EQ(IsRdmaCapable(block.pointer), is_supported != 0);
    FreeBlock(block, nullptr);
  }
}

TEST_F(PageCapabilitiesTest, AllocationSucceedsIfRdmaIsUnsupportedOrFailsAtSetAccess) {
  using enum emulator::GpuDirectRdma;
  for (const auto support : {kUnsupported, kFailsAtSetAccess}) {
    for (const bool is_shareable : {false, true}) {
      Start({.gpu_direct_rdma = support});
      void* first = is_shareable
                        ? pool().AllocateShareable(kGiB, Stream::Legacy(), Sharing::kDescriptor)
                        : pool().Allocate(kGiB, nullptr);
      EXPECT_FALSE(IsRdmaCapable(first));
      EXPECT_EQ(ReadPointerAttribute(first, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES),
                kDescriptorType);
      FreeBlock(AllocateBlock(kGiB, nullptr), nullptr);
      EXPECT_EQ(usage().held_bytes, statistics().held_bytes);
      EXPECT_EQ(statistics().backing, Backing::kVirtualMemory);
    }
  }
}

TEST_F(PageCapabilitiesTest, PagesHaveFabricHandlesOnlyWithImexChannel) {
  using enum emulator::FabricHandles;
  for (const auto support : {kUnsupported, kSupported, kNoImexChannel}) {
    Start({.fabric_handles = support});
    const void* pointer = pool().Allocate(100 * kMiB, nullptr);
    EXPECT_EQ(ReadPointerAttribute(pointer, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES),
              kDescriptorType | (support == kSupported ? kFabricType : 0));
    EXPECT_TRUE(IsRdmaCapable(pointer));
  }
}

}  // namespace
}  // namespace millpond::test
