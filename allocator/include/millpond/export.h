#pragma once

/* Symbols without this attribute have hidden visibility. */
#define MILLPOND_EXPORT __attribute__((visibility("default")))

/* The caller's compile flags make the null stream the legacy or the per-thread default stream. */
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(__CUDA_API_PER_THREAD_DEFAULT_STREAM)
#define MILLPOND_NULL_STREAM_IS_PER_THREAD 1
#else
#define MILLPOND_NULL_STREAM_IS_PER_THREAD 0
#endif
