#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "millpond/c_api.h"

millpond_status AllocateOnNullStream(millpond_pool* pool, void** pointer) {
  return millpond_allocate(pool, 1, NULL, pointer);
}
