// A small runtime on Millpond. It trains a CNN to classify the direction of stripes in an image.
//
// Tensors, convolution workspaces, cuBLAS's workspace and the pinned staging buffers all come from
// pools. Guarded library calls reclaim memory and retry before they fail.
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <millpond/millpond.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <span>
#include <vector>

namespace {

using millpond::Buffer;
using millpond::ConvPass;
using millpond::ConvShape;

constexpr int kBatchSize = 64;
constexpr int kImageSize = 16;
constexpr int kClassCount = 4;
constexpr int kStepCount = 200;
constexpr float kLearningRate = 0.05F;
constexpr float kOne = 1;
constexpr float kZero = 0;

// Checks a call that needs no GPU memory. Other calls use Libraries::Guard.
void Check(int status, const char* call) {
  if (status != 0) throw std::runtime_error(call + (" returned " + std::to_string(status)));
}

int CountFloats(const Buffer& floats) { return static_cast<int>(floats.size() / sizeof(float)); }

// One stream, with the pools and the library handles that its work uses.
class Runtime {
 public:
  Runtime() {
    Check(cudnnCreateTensorDescriptor(&matrix_), "cudnnCreateTensorDescriptor");
    Check(cudnnCreateActivationDescriptor(&relu_), "cudnnCreateActivationDescriptor");
    Check(cudnnSetActivationDescriptor(relu_, CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0),
          "cudnnSetActivationDescriptor");
  }
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() {
    cudnnDestroyActivationDescriptor(relu_);
    cudnnDestroyTensorDescriptor(matrix_);
  }

  Buffer Allocate(std::size_t bytes) { return {pool_, bytes, stream()}; }

  Buffer Upload(std::span<const float> values) {
    // The staging block may be freed at once: it is not reused before the copy completes.
    const Buffer staging(pinned_, values.size_bytes(), stream());
    std::ranges::copy(values, staging.data<float>());
    Buffer tensor = Allocate(staging.size());
    Check(cudaMemcpyAsync(tensor.data(), staging.data(), staging.size(), cudaMemcpyHostToDevice,
                          stream()),
          "cudaMemcpyAsync");
    return tensor;
  }

  std::vector<float> Download(const Buffer& tensor) {
    const Buffer staging(pinned_, tensor.size(), stream());
    Check(cudaMemcpyAsync(staging.data(), tensor.data(), tensor.size(), cudaMemcpyDeviceToHost,
                          stream()),
          "cudaMemcpyAsync");
    Check(cudaStreamSynchronize(stream()), "cudaStreamSynchronize");
    return {staging.data<float>(), staging.data<float>() + CountFloats(tensor)};
  }

  void Convolve(ConvPass pass, const ConvShape& shape, const Buffer& input, const Buffer& filter,
                const Buffer& output) {
    convolutions_.Run(pass, shape, {input.data(), filter.data(), output.data()}, stream());
  }

  Buffer Relu(const Buffer& x) {
    Buffer y = Allocate(x.size());
    CallCudnn("cudnnActivationForward", x, [&](cudnnHandle_t handle) {
      return cudnnActivationForward(handle, relu_, &kOne, matrix_, x.data(), &kZero, matrix_,
                                    y.data());
    });
    return y;
  }

  Buffer ReluBackward(const Buffer& x, const Buffer& y, const Buffer& dy) {
    Buffer dx = Allocate(x.size());
    CallCudnn("cudnnActivationBackward", x, [&](cudnnHandle_t handle) {
      return cudnnActivationBackward(handle, relu_, &kOne, matrix_, y.data(), matrix_, dy.data(),
                                     matrix_, x.data(), &kZero, matrix_, dx.data());
    });
    return dx;
  }

  Buffer Softmax(const Buffer& x) {
    Buffer y = Allocate(x.size());
    CallCudnn("cudnnSoftmaxForward", x, [&](cudnnHandle_t handle) {
      return cudnnSoftmaxForward(handle, CUDNN_SOFTMAX_ACCURATE, CUDNN_SOFTMAX_MODE_INSTANCE, &kOne,
                                 matrix_, x.data(), &kZero, matrix_, y.data());
    });
    return y;
  }

  // The m by n product of a and b, each transposed or not. Matrices are column-major.
  Buffer Multiply(const Buffer& a, cublasOperation_t operation_a, const Buffer& b,
                  cublasOperation_t operation_b, int m, int n, int k) {
    Buffer c = Allocate(sizeof(float) * m * n);
    const auto blas = libraries_.Cublas(stream());
    libraries_.Guard({"cublasSgemm", millpond::CublasStatus}, [&] {
      return cublasSgemm(blas, operation_a, operation_b, m, n, k, &kOne, a.data<float>(),
                         operation_a == CUBLAS_OP_N ? m : k, b.data<float>(),
                         operation_b == CUBLAS_OP_N ? k : n, &kZero, c.data<float>(), m);
    });
    return c;
  }

  // y += scale x. It accumulates into y, so a retry is unsafe.
  void AddTo(const Buffer& y, float scale, const Buffer& x) {
    const auto blas = libraries_.Cublas(stream());
    libraries_.Guard({"cublasSaxpy", millpond::CublasStatus, /*may_repeat=*/false}, [&] {
      return cublasSaxpy(blas, CountFloats(x), &scale, x.data<float>(), 1, y.data<float>(), 1);
    });
  }

  void PrintStatistics() const {
    const millpond::Statistics memory = pool_.statistics();
    std::printf("%zu allocations made %zu memory calls. Peak allocated %s, peak reserved %s.\n",
                memory.allocations, memory.memory_calls,
                millpond::FormatSize(memory.peak_live_bytes).c_str(),
                millpond::FormatSize(memory.peak_held_bytes).c_str());
  }

 private:
  using OwnedStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
  static OwnedStream CreateStream() {
    cudaStream_t stream = nullptr;
    Check(cudaSetDevice(0), "cudaSetDevice");
    Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    return {stream, cudaStreamDestroy};
  }
  cudaStream_t stream() const { return stream_.get(); }

  // Makes a cuDNN call on tensors that have one row per image, and the size of `tensor`.
  template <typename Call>
  void CallCudnn(const char* name, const Buffer& tensor, const Call& call) {
    Check(cudnnSetTensor4dDescriptor(matrix_, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, kBatchSize,
                                     CountFloats(tensor) / kBatchSize, 1, 1),
          "cudnnSetTensor4dDescriptor");
    const auto handle = libraries_.Cudnn(stream());
    libraries_.Guard({name, millpond::CudnnStatus}, [&] { return call(handle); });
  }

  // Each member outlives those below it.
  OwnedStream stream_ = CreateStream();
  millpond::Pool pool_{millpond::Device(0)};
  millpond::Pool pinned_{millpond::Device(0), millpond::Memory::kPinnedHost};
  millpond::Registration attached_ = pool_.Attach(stream());
  millpond::Libraries libraries_{pool_};
  millpond::Convolutions convolutions_{libraries_, {.autotune = true}};
  cudnnTensorDescriptor_t matrix_ = nullptr;
  cudnnActivationDescriptor_t relu_ = nullptr;
};

std::vector<float> MakeRandomWeights(std::size_t count, int fan_in, std::mt19937& random) {
  std::normal_distribution<float> normal(0, std::sqrt(2.0F / static_cast<float>(fan_in)));
  std::vector<float> weights(count);
  for (float& weight : weights) weight = normal(random);
  return weights;
}

// A 3 by 3 convolution that halves the image size, and a ReLU.
class ConvLayer {
 public:
  ConvLayer(Runtime& runtime, int inputs, int outputs, int side, std::mt19937& random)
      : runtime_(runtime),
        shape_{.batch = kBatchSize,
               .in_channels = inputs,
               .out_channels = outputs,
               .input = {side, side},
               .filter = {3, 3},
               .padding = {1, 1},
               .stride = {2, 2}},
        filter_(runtime.Upload(
            MakeRandomWeights(shape_.filter_bytes() / sizeof(float), 9 * inputs, random))) {}

  const Buffer& Forward(const Buffer& x) {
    sum_ = runtime_.Allocate(shape_.output_bytes());
    runtime_.Convolve(ConvPass::kForward, shape_, x, filter_, sum_);
    return y_ = runtime_.Relu(sum_);
  }

  // Updates the filter, and returns the gradient of the input.
  Buffer Backward(const Buffer& x, const Buffer& dy) {
    const Buffer d_sum = runtime_.ReluBackward(sum_, y_, dy);
    const Buffer d_filter = runtime_.Allocate(filter_.size());
    Buffer dx = runtime_.Allocate(x.size());
    runtime_.Convolve(ConvPass::kBackwardFilter, shape_, x, d_filter, d_sum);
    runtime_.Convolve(ConvPass::kBackwardData, shape_, dx, filter_, d_sum);
    runtime_.AddTo(filter_, -kLearningRate / kBatchSize, d_filter);
    return dx;
  }

 private:
  Runtime& runtime_;
  ConvShape shape_;
  Buffer filter_;
  Buffer sum_;
  Buffer y_;
};

struct Batch {
  std::vector<float> images;
  std::vector<float> labels;  // One-hot.
};

// Noisy horizontal, vertical or diagonal stripes.
Batch MakeBatch(std::mt19937& random) {
  std::normal_distribution<float> noise(0, 0.3F);
  Batch batch{{}, std::vector<float>(std::size_t{kBatchSize} * kClassCount)};
  for (int image = 0; image < kBatchSize; ++image) {
    const auto label = random() % kClassCount;
    const int phase = static_cast<int>(random() % 6);
    batch.labels[image * kClassCount + label] = 1;
    for (int y = 0; y < kImageSize; ++y) {
      for (int x = 0; x < kImageSize; ++x) {
        const int position = label == 0 ? y : label == 1 ? x : label == 2 ? x + y : x - y;
        batch.images.push_back(std::sin(static_cast<float>(position + phase)) + noise(random));
      }
    }
  }
  return batch;
}

float CrossEntropy(const std::vector<float>& probabilities, const std::vector<float>& labels) {
  float sum = 0;
  for (std::size_t i = 0; i < labels.size(); ++i)
    sum -= labels[i] * std::log(std::max(probabilities[i], 1e-9F));
  return sum / kBatchSize;
}

void Train(Runtime& runtime) {
  constexpr int kFeatureCount = 16 * (kImageSize / 4) * (kImageSize / 4);
  std::mt19937 random(1);
  ConvLayer first(runtime, 1, 8, kImageSize, random);
  ConvLayer second(runtime, 8, 16, kImageSize / 2, random);
  const Buffer dense = runtime.Upload(
      MakeRandomWeights(std::size_t{kClassCount} * kFeatureCount, kFeatureCount, random));

  for (int step = 0; step <= kStepCount; ++step) {
    const Batch batch = MakeBatch(random);
    const Buffer images = runtime.Upload(batch.images);
    const Buffer& edges = first.Forward(images);
    const Buffer& features = second.Forward(edges);
    const Buffer error = runtime.Softmax(runtime.Multiply(dense, CUBLAS_OP_N, features, CUBLAS_OP_N,
                                                          kClassCount, kBatchSize, kFeatureCount));
    if (step % 50 == 0)
      std::printf("step %d: loss %.4f\n", step,
                  CrossEntropy(runtime.Download(error), batch.labels));

    // The gradient of the loss is the probabilities minus the labels.
    runtime.AddTo(error, -1, runtime.Upload(batch.labels));
    const Buffer d_features = runtime.Multiply(dense, CUBLAS_OP_T, error, CUBLAS_OP_N,
                                               kFeatureCount, kBatchSize, kClassCount);
    runtime.AddTo(dense, -kLearningRate / kBatchSize,
                  runtime.Multiply(error, CUBLAS_OP_N, features, CUBLAS_OP_T, kClassCount,
                                   kFeatureCount, kBatchSize));
    first.Backward(images, second.Backward(edges, d_features));
  }
}

}  // namespace

int main() {
  try {
    Runtime runtime;
    Train(runtime);
    runtime.PrintStatistics();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
