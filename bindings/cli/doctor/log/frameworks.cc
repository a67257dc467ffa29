#include "bindings/cli/doctor/log/frameworks.h"

#include <algorithm>

namespace millpond::doctor {
namespace {

using enum Cause;

constexpr Text kTensorFlowGrowthAdvice =
    "Set TF_FORCE_GPU_ALLOW_GROWTH=true, or call tf.config.experimental.set_memory_growth before "
    "the GPU is first used.";
constexpr Text kJaxGrowthAdvice = "Set XLA_PYTHON_CLIENT_PREALLOCATE=false.";

std::vector<Framework> MakeInferenceEngines() {
  return {
      // SGLang imports parts of vLLM.
      {.name = "SGLang",
       .base = "PyTorch",
       .has_kv_cache = true,
       .phrases = {{"sglang/srt"},
                   {"sglang.launch_server"},
                   {"mem-fraction-static"},
                   {"mem_fraction_static"},
                   {"the memory capacity is unbalanced"},
                   {"out of memory. try to lower your batch size"}},
       .advice = {{kJobTooLarge,
                   "Lower --chunked-prefill-size, --max-running-requests or --context-length. If "
                   "the weights do not fit, raise --tp-size or use a quantized model."},
                  {kFractionTooHigh,
                   "Lower --mem-fraction-static, or capture CUDA graphs for smaller batches only."},
                  {kLimitTooLow,
                   "Raise --mem-fraction-static, which covers the weights and the KV cache."},
                  {kOtherProcessesUseMemory,
                   "Select idle GPUs with CUDA_VISIBLE_DEVICES or --base-gpu-id."},
                  {kHostMemory,
                   "With a hierarchical cache, lower --hicache-ratio or --hicache-size."},
                  {kPinnedMemory, "Lower --hicache-ratio, --hicache-size or --cpu-offload-gb."}}},
      {.name = "vLLM",
       .base = "PyTorch",
       .has_kv_cache = true,
       .phrases = {{"/vllm/v1/"},
                   {"/vllm/engine/"},
                   {"/vllm/worker/"},
                   {"/vllm/model_executor/"},
                   {"/vllm/entrypoints/"},
                   {"/vllm/device_allocator/"},
                   {"vllm serve"},
                   {"vllm api server"},
                   {"(enginecore"},
                   {"llm engine", {"initializing"}},
                   {"gpu_memory_utilization"},
                   {"desired gpu memory utilization"}},
       .advice =
           {{kJobTooLarge,
             "Lower --max-model-len, --max-num-seqs or --max-num-batched-tokens. If the weights do "
             "not fit, raise --tensor-parallel-size or use a quantized model."},
            {kFractionTooHigh,
             "Lower --gpu-memory-utilization or --max-num-seqs. --enforce-eager saves the memory "
             "of CUDA graphs."},
            {kLimitTooLow,
             "Raise --gpu-memory-utilization, which covers the weights and the KV cache."},
            {kOtherProcessesUseMemory,
             "To share the GPU, set --gpu-memory-utilization below the fraction that is free."},
            {kPinnedMemory, "Lower --swap-space or --cpu-offload-gb."}}},
      {.name = "llama.cpp",
       .phrases = {{"ggml_backend"},
                   {"ggml_cuda"},
                   {"ggml-cuda"},
                   {"ggml_gallocr"},
                   {"llama_model_load"},
                   {"llama_init_from"}},
       .advice =
           {{kJobTooLarge,
             "Lower --n-gpu-layers, --ctx-size or --ubatch-size, or quantize the KV cache with "
             "--cache-type-k. With several GPUs, adjust --tensor-split."},
            {kHostMemory,
             "Remove --no-mmap and --mlock, lower --ctx-size, or use a smaller quantization."},
            {kPinnedMemory, "Set GGML_CUDA_NO_PINNED=1."},
            {kArchitectureMismatch, "Rebuild with CMAKE_CUDA_ARCHITECTURES set for this GPU."}}},
      {.name = "ONNX Runtime",
       .phrases = {{"[onnxruntimeerror]"}, {"onnxruntime::"}, {"[e:onnxruntime"}, {"bfc_arena.cc"}},
       .advice = {{kJobTooLarge,
                   "In the CUDA provider's options, set arena_extend_strategy=kSameAsRequested and "
                   "cudnn_conv_use_max_workspace=0."},
                  {kMemoryRetained,
                   "Reuse one session. If input shapes vary, set the run option "
                   "memory.enable_memory_arena_shrinkage."},
                  {kLimitTooLow, "Raise gpu_mem_limit in the CUDA provider's options."},
                  {kLibraryOutOfMemory,
                   "Set cudnn_conv_algo_search=HEURISTIC in the CUDA provider's options."}}},
      // The word "TensorRT" is not sufficient: TensorFlow prints it on import.
      {.name = "TensorRT",
       .phrases = {{"[trt] [e]"},
                   {"[trt] [w]"},
                   {"[tensorrt] error"},
                   {"tensorrt.trtexec"},
                   {"error code 1: cuda"},
                   {"error code 2: outofmemory"},
                   {"requested amount of gpu memory"},
                   {"could not find any implementation for node"}},
       .advice = {{kJobTooLarge,
                   "Lower the optimization profile's maximum shapes (trtexec --maxShapes), build "
                   "in a 16-bit type, or create fewer execution contexts."},
                  {kLimitTooLow,
                   "Raise the workspace limit: set_memory_pool_limit, or trtexec "
                   "--memPoolSize=workspace:SIZE."}}},
  };
}

// XGBoost can allocate through RMM, and RMM can serve CuPy.
std::vector<Framework> MakeDataLibraries() {
  return {
      {.name = "XGBoost",
       .raises_memory_error = true,
       .phrases = {{"xgboosterror"}, {"libxgboost"}, {"memory allocation error on worker"}},
       .advice = {{kJobTooLarge,
                   "Use QuantileDMatrix or ExtMemQuantileDMatrix instead of DMatrix, or lower "
                   "max_bin or max_depth."},
                  {kMemoryRetained, "Delete each Booster and DMatrix before training the next."}}},
      {.name = "RMM",
       .raises_memory_error = true,
       .phrases = {{"rmm failure"},
                   {"/rmm/mr/"},
                   {"rmm/_lib"},
                   {"rmm._lib"},
                   {"pylibrmm"},
                   {"rmm::out_of_memory"},
                   {"rmm::bad_alloc"},
                   {"packages/cudf/"},
                   {"packages/cuml/"},
                   {"cudf/_lib"},
                   {"pylibcudf"}},
       .advice = {{kJobTooLarge,
                   "Process smaller partitions, set CUDF_SPILL=on for cuDF, or call "
                   "rmm.reinitialize(managed_memory=True)."},
                  {kLimitTooLow, "Raise or omit maximum_pool_size in rmm.reinitialize."},
                  {kFragmentation, "Use rmm.mr.CudaAsyncMemoryResource instead of a pool."},
                  {kOtherProcessesUseMemory,
                   "Lower initial_pool_size in each process that shares the GPU."}}},
      {.name = "CuPy",
       .phrases = {{"cupy.cuda.memory"}, {"cupy/cuda/"}, {"cupy_backends"}},
       .advice =
           {{kJobTooLarge,
             "Process the arrays in chunks, use float32, and pass out= to avoid temporaries."},
            {kMemoryRetained,
             "Delete the arrays, then call cupy.get_default_memory_pool().free_all_blocks(). The "
             "FFT plan cache also retains memory."},
            {kLimitTooLow, "Raise CUPY_GPU_MEMORY_LIMIT, or the pool's set_limit."},
            {kPinnedMemory, "Call cupy.get_default_pinned_memory_pool().free_all_blocks()."}}},
  };
}

// JAX's messages contain TensorFlow's file names, and PyTorch's contain Caffe's.
std::vector<Framework> MakeTrainingFrameworks() {
  return {
      {.name = "DeepSpeed",
       .base = "PyTorch",
       .phrases = {{"deepspeed/runtime/"},
                   {"deepspeed/accelerator/"},
                   {"deepspeed/ops/"},
                   {"deepspeed info: version"},
                   {":sigkill_handler]"}},
       .advice = {{kJobTooLarge,
                   "Lower train_micro_batch_size_per_gpu, raise zero_optimization.stage, or set "
                   "offload_optimizer."},
                  {kHostMemory,
                   "offload_optimizer and offload_param use host memory: offload to nvme, or "
                   "disable them."},
                  {kPinnedMemory,
                   "Set pin_memory to false in offload_optimizer and offload_param."}}},
      {.name = "JAX",
       .preallocates = true,
       .phrases = {{"jaxlib.xla"},
                   {"jaxlib/cu"},
                   {"external/xla/"},
                   {"external/org_tensorflow/"},
                   {"jax/_src"},
                   {"jax._src"},
                   {"jax.errors"},
                   {"xla_python_client"}},
       .advice = {{kJobTooLarge,
                   "JAX uses at most 75% of device memory unless XLA_PYTHON_CLIENT_MEM_FRACTION is "
                   "higher."},
                  {kOtherProcessesUseMemory,
                   "Every JAX process reserves 75% of device memory until it exits, unless "
                   "XLA_PYTHON_CLIENT_PREALLOCATE=false."},
                  {kPoolPreallocated, kJaxGrowthAdvice},
                  {kFractionTooHigh, kJaxGrowthAdvice},
                  {kLimitTooLow, "See XLA_PYTHON_CLIENT_MEM_FRACTION."},
                  {kFragmentation, "Set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async."},
                  {kLibraryOutOfMemory, "Lower XLA_PYTHON_CLIENT_MEM_FRACTION."}}},
      {.name = "PyTorch",
       .phrases = {{"packages/torch/"},
                   {"packages\\torch\\"},
                   {"pytorch/"},
                   {"by pytorch"},
                   {"torch.cuda"},
                   {"torch.outofmemory"},
                   {"runtimeerror: cuda"},
                   {"runtimeerror: cudnn error"},
                   {"dataloader worker"}},
       .advice =
           {{kJobTooLarge,
             "Run inference under torch.no_grad(), and use a 16-bit type. In training, try "
             "gradient checkpointing."},
            {kMemoryRetained,
             "Keep loss.item() or tensor.detach().cpu() instead of tensors, and run inference "
             "under torch.no_grad()."},
            {kOtherProcessesUseMemory,
             "A notebook keeps its memory until its kernel is shut down. CUDA_VISIBLE_DEVICES "
             "selects another GPU."},
            {kLimitTooLow, "See torch.cuda.set_per_process_memory_fraction."},
            {kFragmentation,
             "Run under `millpond run`, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."},
            {kLibraryOutOfMemory,
             "Set torch.backends.cudnn.benchmark = False, and call torch.cuda.empty_cache() "
             "before the failing call."},
            {kPinnedMemory, "Pass pin_memory=False to the DataLoader, or to the call that failed."},
            {kWrongDevice,
             "Call torch.cuda.set_device(local_rank) first, and pass map_location to torch.load."},
            {kCudnnVersion, "PyTorch's wheels include cuDNN, so try with LD_LIBRARY_PATH unset."},
            {kArchitectureMismatch,
             "See torch.cuda.get_arch_list(); extensions follow TORCH_CUDA_ARCH_LIST."}}},
      {.name = "TensorFlow or Keras",
       .preallocates = true,
       .phrases = {{"tensorflow"},
                   {"cuda_dnn.cc"},
                   {"cuda_blas.cc"},
                   {"packages/keras"},
                   {"failed to get convolution algorithm"}},
       .advice = {{kJobTooLarge, "Lower batch_size in fit and predict, and try mixed precision."},
                  {kMemoryRetained,
                   "Build the model once, or call keras.backend.clear_session() between models."},
                  {kOtherProcessesUseMemory,
                   "Every TensorFlow process reserves nearly all device memory until it exits, "
                   "unless TF_FORCE_GPU_ALLOW_GROWTH=true."},
                  {kPoolPreallocated, kTensorFlowGrowthAdvice},
                  {kFractionTooHigh, kTensorFlowGrowthAdvice},
                  {kLimitTooLow, "See memory_limit and per_process_gpu_memory_fraction."},
                  {kFragmentation, "Set TF_GPU_ALLOCATOR=cuda_malloc_async."},
                  {kLibraryOutOfMemory,
                   "Set TF_FORCE_GPU_ALLOW_GROWTH=true, and lower TF_CUDNN_WORKSPACE_LIMIT_IN_MB."},
                  {kMissingLibrary,
                   "On Linux, pip install 'tensorflow[and-cuda]' installs a matching set."}}},
      {.name = "MXNet",
       .phrases = {{"mxneterror"}, {"libmxnet"}, {"packages/mxnet"}},
       .advice =
           {{kJobTooLarge,
             "Wait for each step with mx.nd.waitall(), so that queued batches do not accumulate."},
            {kLibraryOutOfMemory,
             "Set MXNET_CUDNN_AUTOTUNE_DEFAULT=0, and raise MXNET_GPU_MEM_POOL_RESERVE."}}},
      {.name = "Caffe",
       .phrases = {{"caffe::net"},
                   {"caffe.cpp:"},
                   {"syncedmem.cpp"},
                   {"solver.cpp:"},
                   {"_layer.cpp:"},
                   {"_layer.cu:"}},
       .advice = {{kJobTooLarge,
                   "Lower batch_size in both the TRAIN and TEST phases, and raise iter_size."},
                  {kArchitectureMismatch, "Set CUDA_ARCH in Makefile.config."}}},
      {.name = "Darknet",
       .phrases = {{"darknet:"}, {"/darknet"}, {"dark_cuda.c"}, {"subdivisions"}},
       .advice = {{kJobTooLarge, "Raise subdivisions in the .cfg file, or lower width and height."},
                  {kLibraryOutOfMemory, "Raise subdivisions in the .cfg file."},
                  {kArchitectureMismatch, "Set ARCH in the Makefile, and run make clean."}}},
  };
}

std::vector<Framework> MakeLaunchers() {
  return {
      {.name = "Ray",
       .is_launcher = true,
       .phrases =
           {{"ray.exceptions"}, {"(raylet)"}, {"ray/_private/"}, {"node running low on memory"}},
       .advice = {{kHostMemory,
                   "In Ray, raise num_cpus or memory per task, so that fewer run at once. If the "
                   "object store is full, raise object_store_memory."},
                  {kOtherProcessesUseMemory,
                   "Ray does not enforce a fractional num_gpus: raise it, so that fewer workers "
                   "share a GPU."},
                  {kNoDevice,
                   "Ray hides the GPUs from a task or actor that does not set num_gpus."}}},
      {.name = "Slurm",
       .is_launcher = true,
       .phrases = {{"slurmstepd"}, {"srun: error"}, {"in stepid="}, {"/slurm_script"}},
       .advice = {{kHostMemory,
                   "In Slurm, raise --mem or --mem-per-cpu. `sacct -j JOB -o State,ReqMem,MaxRSS` "
                   "shows the usage."},
                  {kKilled, "In Slurm, raise --time, or save checkpoints and use --requeue."},
                  {kNoDevice, "In Slurm, request a GPU with --gpus or --gres=gpu:1."}}},
      {.name = "Kubernetes",
       .is_launcher = true,
       .phrases = {{"oomkilled", {}, {"\"oomkilled\"", "oomkilled\":"}},
                   {"the node was low on resource"},
                   {"kubepods"},
                   {"kubectl "},
                   {"crashloopbackoff"},
                   {"failed liveness probe"},
                   {"failed startup probe"}},
       .advice = {{kHostMemory,
                   "In Kubernetes, raise the container's resources.limits.memory and "
                   "resources.requests.memory."},
                  {kSharedMemory,
                   "In Kubernetes, mount an emptyDir with medium: Memory at /dev/shm."},
                  {kKilled, "In Kubernetes, allow for the model's loading time in a startupProbe."},
                  {kNoDevice, "In Kubernetes, set resources.limits.nvidia.com/gpu."}}},
  };
}

}  // namespace

const std::vector<Framework>& GetFrameworks() {
  static const std::vector<Framework> frameworks = [] {
    std::vector<Framework> all_frameworks;
    for (const auto make_frameworks :
         {MakeInferenceEngines, MakeDataLibraries, MakeTrainingFrameworks, MakeLaunchers}) {
      for (Framework& framework : make_frameworks()) all_frameworks.push_back(std::move(framework));
    }
    return all_frameworks;
  }();
  return frameworks;
}

Text GetFrameworkAdvice(const Framework& framework, Cause cause) {
  for (const Text name : {framework.name, framework.base}) {
    const auto found = std::ranges::find(GetFrameworks(), name, &Framework::name);
    if (found == GetFrameworks().end()) continue;
    for (const auto& [advice_cause, advice] : found->advice) {
      if (advice_cause == cause) return advice;
    }
  }
  return {};
}

}  // namespace millpond::doctor
