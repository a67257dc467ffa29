#include "allocator/base/causes.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

namespace millpond::internal {
namespace {

using enum Cause;

constexpr absl::string_view kRerunOnCpuTest =
    "Run the same batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1: the error then names the "
    "operation.";
constexpr absl::string_view kCheckMachineTest =
    "Run `millpond doctor` with no log, in the job's environment.";

constexpr auto kCauses = std::to_array<CauseInfo>({
    {.cause = kJobTooLarge,
     .id = "job-too-large",
     .is_gpu_memory = true,
     .summary = "The batch or the model is too large for device memory",
     .advice = "Use a smaller batch or model, or free allocations that are no longer needed.",
     .test = "Run with the smallest batch or input on an idle device: it succeeds, or fails before "
             "the first iteration ends."},
    {.cause = kMemoryRetained,
     .id = "memory-retained",
     .is_gpu_memory = true,
     .summary = "Each iteration or request retains device memory, so usage grows until it runs out",
     .advice = "Find what keeps references to earlier results, such as a list, a cache or a "
               "history. A smaller batch only delays the failure.",
     .test = "Repeat one input, and print the allocated bytes after each iteration: they keep "
             "growing."},
    {.cause = kOtherProcessesUseMemory,
     .id = "others-hold-memory",
     .is_gpu_memory = true,
     .summary = "Other processes, such as an idle notebook, are using the device memory",
     .advice = "List the processes with nvidia-smi, then stop them or limit their memory.",
     .test = "Run `millpond doctor` with no log before the job starts: it lists the processes that "
             "use device memory."},
    {.cause = kPoolPreallocated,
     .id = "pool-took-the-card",
     .is_gpu_memory = true,
     .summary = "The framework preallocated all device memory at startup, and left none for cuDNN "
                "or cuBLAS",
     .advice = "Make its pool grow on demand. A smaller batch will not help.",
     .test = "Watch nvidia-smi as the job starts: memory usage reaches the maximum immediately, at "
             "any batch size."},
    {.cause = kFractionTooHigh,
     .id = "fraction-too-high",
     .is_gpu_memory = true,
     .summary = "The pool's memory fraction leaves too little device memory for other allocations",
     .advice = "Lower the fraction until 1 GiB or more stays free.",
     .test = "Run with a fraction of 0.7."},
    {.cause = kLimitTooLow,
     .id = "cap-too-low",
     .is_gpu_memory = true,
     .summary = "The process has reached its own memory limit, although the device has free memory",
     .advice = "Raise the memory limit or fraction.",
     .test = "Run without the limit."},
    {.cause = kFragmentation,
     .id = "fragmentation",
     .is_gpu_memory = true,
     .summary = "Enough memory is cached, but no free block is large enough for the request",
     .advice = "Allocate long-lived blocks first, or free some of them.",
     .test = "Run the same batch under an allocator that defragments."},
    {.cause = kRequestExceedsDevice,
     .id = "request-beyond-card",
     .is_gpu_memory = true,
     .summary = "The request alone exceeds the device's total memory",
     .advice = "Check how its size is computed.",
     .test = "Print the shapes at the failing line. Look for a broadcast, a long sequence or a "
             "whole data set in one batch."},
    {.cause = kLibraryOutOfMemory,
     .id = "library-starved",
     .is_gpu_memory = true,
     .summary = "Memory ran out inside a library, which allocates outside the pool",
     .advice =
         "Leave the library more headroom, limit its workspaces, or use a smaller batch or model.",
     .test = "Watch nvidia-smi: device memory is nearly full at the failure, and the job runs with "
             "half the batch size."},
    {.cause = kHeldByGraphs,
     .id = "held-by-graphs",
     .is_gpu_memory = true,
     .summary = "CUDA graphs retain freed memory",
     .advice = "Destroy the graphs that are no longer needed.",
     .test = "Run without CUDA graphs."},
    {.cause = kCapture,
     .id = "out-of-reach-in-capture",
     .is_gpu_memory = true,
     .summary = "During a graph capture, memory that other graphs or streams may still use cannot "
                "be reused",
     .advice = "Synchronize and call MakeRoom before the capture begins, or share a GraphPool.",
     .test = "Run without CUDA graphs."},
    {.cause = kHostMemory,
     .id = "host-memory",
     .summary = "Host memory (RAM) ran out, not device memory",
     .advice =
         "Load less data at a time, run fewer worker processes, or give the job more RAM or swap.",
     .test = "Watch `free -h` during the run, and look for the OOM killer in `dmesg`."},
    {.cause = kPinnedMemory,
     .id = "pinned-memory",
     .summary = "Pinned host memory ran out, not device memory",
     .advice = "Pin less memory at a time, or free host memory.",
     .test = "Run without pinned memory."},
    {.cause = kSharedMemory,
     .id = "shared-memory",
     .summary = "Host shared memory (/dev/shm), which data loaders and NCCL use, ran out",
     .advice = "Enlarge /dev/shm (in Docker, --shm-size or --ipc=host), or use fewer workers.",
     .test = "Watch `df -h /dev/shm` during the run."},
    {.cause = kWorkerDied,
     .id = "worker-died",
     .summary = "A data loader's worker process died",
     .advice =
         "Use fewer workers, or start them with spawn, from under `if __name__ == \"__main__\"`.",
     .test = "Run with no workers (num_workers=0): the worker's own error is then reported."},
    {.cause = kKilled,
     .id = "killed-externally",
     .summary = "A scheduler, a supervisor or a user killed the process",
     .advice = "Check the job's time limit, preemption and health checks.",
     .test = "Read the scheduler's record of the job. `dmesg` has no line from the OOM killer."},
    {.cause = kForked,
     .id = "forked-after-cuda",
     .summary = "A process that was forked after CUDA was initialized made a CUDA call",
     .advice = "Start workers with spawn, or do not call CUDA in them.",
     .test = "Run with no workers."},
    {.cause = kBadIndex,
     .id = "index-out-of-range",
     .summary = "An index is out of range, as in an embedding smaller than its vocabulary",
     .advice = "Compare the largest and smallest index, and the sequence's length, with the "
               "table's size. A smaller batch will not help. Rerun on the CPU or with "
               "CUDA_LAUNCH_BLOCKING=1 to find the line.",
     .test = kRerunOnCpuTest},
    {.cause = kBadLabel,
     .id = "label-out-of-range",
     .summary = "A label is outside the range of classes",
     .advice = "Compare the labels with the last layer: they must be at least 0 and less than its "
               "output count. A smaller batch will not help.",
     .test = "Print the smallest and largest label, or run the same batch on the CPU."},
    {.cause = kBadValue,
     .id = "value-out-of-range",
     .summary = "A probability is NaN, or outside 0 to 1",
     .advice = "Look for NaN in the model's output, for a missing sigmoid, and for unscaled "
               "targets. A smaller batch will not help.",
     .test = kRerunOnCpuTest},
    {.cause = kKernelAssertion,
     .id = "kernel-assertion",
     .summary = "A kernel's assertion failed, most often on an index or a label out of range",
     .advice = "A smaller batch will not help. Rerun on the CPU or with CUDA_LAUNCH_BLOCKING=1 to "
               "find the line.",
     .test = kRerunOnCpuTest},
    {.cause = kBadShape,
     .id = "shape-mismatch",
     .summary = "A layer's size does not match its input",
     .advice =
         "Check the shapes against the input. A layer after a flatten fits one resolution only.",
     .test = "Run one batch on the CPU, which reports the shapes."},
    {.cause = kBadArgument,
     .id = "bad-argument",
     .summary = "An argument is invalid or not supported",
     .advice = "Check the call's sizes, types and strides, and look for an empty or huge tensor.",
     .test = "Print the arguments of the failing call, and run it on the CPU."},
    {.cause = kWrongDevice,
     .id = "wrong-device",
     .summary = "The work is bound to the wrong GPU, or to one that does not exist",
     .advice = "Select each rank's device explicitly, before any other CUDA call. "
               "CUDA_VISIBLE_DEVICES renumbers the devices from 0.",
     .test = "Run on one GPU, chosen with CUDA_VISIBLE_DEVICES."},
    {.cause = kFaultyKernel,
     .id = "faulty-kernel",
     .summary = "A kernel faulted",
     .advice = "Find the kernel with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer, and check its "
               "inputs or run that operation on the CPU.",
     .test = "Rerun with CUDA_LAUNCH_BLOCKING=1: a faulty kernel fails in the same operation on "
             "every run."},
    {.cause = kCudnnVersion,
     .id = "cudnn-version",
     .summary = "The cuDNN that was loaded is incompatible with the framework",
     .advice = "Install the cuDNN that the framework was built for, and remove other versions from "
               "LD_LIBRARY_PATH.",
     .test =
         "Compare the versions that `millpond doctor` lists with those of the framework's build."},
    {.cause = kMixedLibraries,
     .id = "mixed-libraries",
     .summary =
         "The CUDA libraries are incompatible with one another or with the framework's build",
     .advice = "Install one matching set in a clean environment, and remove other copies from "
               "LD_LIBRARY_PATH.",
     .test = "Run with LD_LIBRARY_PATH unset. `millpond doctor` with no log lists every copy."},
    {.cause = kMissingLibrary,
     .id = "missing-library",
     .summary = "cuDNN or another CUDA library is missing or corrupt",
     .advice = "Reinstall the version that the program requires, and add its directory to "
               "LD_LIBRARY_PATH (on Windows, PATH).",
     .test = kCheckMachineTest},
    {.cause = kNoDriver,
     .id = "no-driver",
     .summary = "There is no NVIDIA driver",
     .advice = "Install the driver or, in a container, enable GPU access (docker run --gpus all).",
     .test = "Run nvidia-smi where the job runs."},
    {.cause = kOldDriver,
     .id = "old-driver",
     .summary = "The NVIDIA driver is too old for this CUDA",
     .advice = "Update the driver, or install builds for the CUDA version that nvidia-smi shows.",
     .test = kCheckMachineTest},
    {.cause = kBrokenDriver,
     .id = "broken-driver",
     .summary = "The NVIDIA driver fails to initialize, or its components have different versions",
     .advice = "Reboot if it was updated or the machine was suspended. Remove stubs and compat "
               "directories from LD_LIBRARY_PATH. If nvidia-smi still fails, reinstall the driver.",
     .test = "Run nvidia-smi, and `millpond doctor` with no log."},
    {.cause = kNoDevice,
     .id = "no-device",
     .summary = "No GPU is visible to the process",
     .advice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the container or the scheduler "
               "has given the job a GPU.",
     .test = kCheckMachineTest},
    {.cause = kBusyDevice,
     .id = "busy-device",
     .summary = "The GPU's compute mode does not allow another process",
     .advice = "Stop the process that uses it, select another GPU, or have the compute mode set to "
               "default.",
     .test = "See `nvidia-smi -q -d COMPUTE,PIDS`."},
    {.cause = kOldDevice,
     .id = "old-card",
     .summary = "The device's compute capability is too low for this build",
     .advice = "Install an older release of the framework and its libraries, or use a newer GPU.",
     .test = "Compare the capability that `millpond doctor` prints with the lowest that the build "
             "supports."},
    {.cause = kArchitectureMismatch,
     .id = "built-for-other-card",
     .summary = "The program was not built for this GPU's architecture",
     .advice = "Install a build, and a CUDA, that support this GPU, or rebuild with its compute "
               "capability.",
     .test = "Compare the capability that `millpond doctor` prints with the build's list."},
    {.cause = kWrongHeaders,
     .id = "wrong-headers",
     .summary = "The source does not compile against these CUDA or cuDNN headers",
     .advice = "Rebuild against the cuDNN and CUDA that the source was written for, with their "
               "directories first on the include and link paths.",
     .test = "Build without cuDNN."},
    {.cause = kWatchdog,
     .id = "watchdog",
     .summary = "The display's watchdog terminated a long-running kernel",
     .advice = "Use shorter kernels or a GPU with no display, or on Windows raise TdrDelay.",
     .test = "`millpond doctor` with no log says whether a watchdog is on."},
    {.cause = kHardware,
     .id = "hardware",
     .summary = "The GPU or its driver has a fault",
     .advice = "Look for Xid lines in `dmesg`, check power, cooling and overclocking, and try "
               "another GPU.",
     .test = "Run the same job on another GPU. A hardware fault occurs in a different operation on "
             "each run."},
});

static_assert(kCauses.back().cause == kHardware &&
                  kCauses.size() == static_cast<std::size_t>(kHardware) + 1 &&
                  std::ranges::is_sorted(kCauses, {}, &CauseInfo::cause),
              "The table is indexed by Cause.");

}  // namespace

std::span<const CauseInfo> GetAllCauses() { return kCauses; }

const CauseInfo& GetCauseInfo(Cause cause) { return kCauses.at(static_cast<std::size_t>(cause)); }

std::string FormatCauseTag(Cause cause) {
  return absl::StrCat("[millpond:", GetCauseInfo(cause).id, "]");
}

std::string FormatAdvice(Cause cause) { return FormatAdvice(GetCauseInfo(cause).summary, cause); }

std::string FormatAdvice(absl::string_view observation, Cause cause) {
  return absl::StrCat(observation, ". ", GetCauseInfo(cause).advice, " ", FormatCauseTag(cause));
}

// The codes are numeric because CUDA 12's headers do not define all of them.
std::optional<Cause> GetStickyErrorCause(int error) {
  switch (error) {
    case 214:  // ECC uncorrectable
    case 220:  // NVLink uncorrectable
    case 911:  // external device
      return kHardware;
    case 702:  // launch timeout
      return kWatchdog;
    case 710:  // assert
      return kKernelAssertion;
    case 226:  // contained
    case 700:  // illegal address
    case 714:  // hardware stack
    case 715:  // illegal instruction
    case 716:  // misaligned address
    case 717:  // invalid address space
    case 718:  // invalid program counter
    case 719:  // launch failed
    case 721:  // tensor memory leak
    case 810:  // MPS client terminated
      return kFaultyKernel;
    default:
      return std::nullopt;
  }
}

Cause GetInitErrorCause(int error) {
  switch (error) {
    case 100:  // no device
    case 101:  // invalid device
      return kNoDevice;
    case 46:  // device unavailable
      return kBusyDevice;
    default:
      return kBrokenDriver;
  }
}

std::string FormatCudaVersion(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

}  // namespace millpond::internal
