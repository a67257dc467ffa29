/* Millpond's C API. Each function behaves like the C++ method of the same name, which pool.h
 * documents. All are thread-safe. Structures gain fields only at their end, and a function that
 * fills one takes its size, so a program keeps working with later releases. */
#pragma once

/* NOLINTBEGIN(modernize-*, readability-identifier-naming) */
#include <stddef.h>
#include <stdint.h>

#include "millpond/export.h"

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st; /* The pointee type of cudaStream_t and CUstream. */
typedef struct millpond_pool millpond_pool;
typedef struct millpond_registration millpond_registration;
typedef struct millpond_graph_pool millpond_graph_pool;
typedef struct millpond_private_pool millpond_private_pool;
typedef struct millpond_libraries millpond_libraries;
typedef struct millpond_convolutions millpond_convolutions;

typedef enum millpond_status {
  MILLPOND_OK = 0,
  MILLPOND_OUT_OF_MEMORY = 1,
  MILLPOND_INVALID_ARGUMENT = 2,
  MILLPOND_INVALID_POINTER = 3, /* Not the start of an allocated block of this pool. */
  MILLPOND_NO_DRIVER = 4,
  MILLPOND_DEVICE_FAULT = 5, /* A sticky CUDA error from earlier work. Not a lack of memory. */
  MILLPOND_DRIVER_ERROR = 6,
  MILLPOND_PROCESS_STATE = 7,        /* Called in a forked child, or while the process exits. */
  MILLPOND_NO_LIBRARY = 8,           /* cuBLAS or cuDNN is missing or incompatible. */
  MILLPOND_LIBRARY_ERROR = 9,        /* A guarded call failed, and not for lack of memory. */
  MILLPOND_CAPTURE_IN_PROGRESS = 10, /* The call would have invalidated a graph capture. */
  MILLPOND_HOST_ERROR = -1           /* Host memory ran out, or a callback threw. */
} millpond_status;

/* Returns the message of the calling thread's latest failure, valid until its next failure. Never
 * null. */
MILLPOND_EXPORT const char* millpond_last_error(void);
MILLPOND_EXPORT const char* millpond_version(void);

#define MILLPOND_CURRENT_DEVICE (-1)

/* Pool::Default: the process-wide pool of `device`, which cannot be destroyed. */
MILLPOND_EXPORT millpond_status millpond_default_pool(int device, millpond_pool** pool);
/* `options` is null, or text such as "limit=8GiB" that overrides MILLPOND_OPTIONS. */
MILLPOND_EXPORT millpond_status millpond_create_pool(int device, const char* options,
                                                     millpond_pool** pool);
/* Creates a pool of pinned host memory. MILLPOND_OPTIONS does not apply to it. */
MILLPOND_EXPORT millpond_status millpond_create_pinned_pool(int device, const char* options,
                                                            millpond_pool** pool);
MILLPOND_EXPORT millpond_status millpond_destroy_pool(millpond_pool* pool);
/* Pool::UpdateOptions: atomically changes the options that are named, and keeps the rest. */
MILLPOND_EXPORT millpond_status millpond_set_options(millpond_pool* pool, const char* options);
MILLPOND_EXPORT millpond_status millpond_update_default_options(const char* options);
MILLPOND_EXPORT millpond_status millpond_allow_unrecorded_uses_by_default(millpond_pool* pool);
/* Validates `options` applied after MILLPOND_OPTIONS. Does not initialize CUDA. */
MILLPOND_EXPORT millpond_status millpond_check_options(const char* options);

#define MILLPOND_UNSET SIZE_MAX

typedef struct millpond_options {
  size_t limit; /* limit, max_growth and headroom may be MILLPOND_UNSET. */
  double fraction;
  size_t max_growth;
  size_t preallocate;
  size_t headroom;
  uint64_t debug;
  uint64_t allow_unrecorded_uses;
  char oom_snapshot[4096]; /* Empty for none. */
  double idle_seconds;
  size_t host_overflow;
} millpond_options;

MILLPOND_EXPORT millpond_status millpond_read_options(millpond_pool* pool,
                                                      millpond_options* options, size_t size);

/* Returns the text to apply, or null. It runs under a lock, so it must not call a pool. */
typedef const char* (*millpond_options_updater)(void* context, const millpond_options* current);

MILLPOND_EXPORT millpond_status millpond_update_options(millpond_pool* pool,
                                                        millpond_options_updater updater,
                                                        void* context);

/* On failure *pointer is null. */
MILLPOND_EXPORT millpond_status millpond_allocate(millpond_pool* pool, size_t bytes,
                                                  struct CUstream_st* stream, void** pointer);
MILLPOND_EXPORT millpond_status millpond_free(millpond_pool* pool, void* pointer,
                                              struct CUstream_st* stream);
MILLPOND_EXPORT millpond_status millpond_record_use(millpond_pool* pool, void* pointer,
                                                    struct CUstream_st* stream);

/* Sets *client to the number of the client `name`. The number 0 means no client. */
MILLPOND_EXPORT millpond_status millpond_name_client(const char* name, unsigned* client);
MILLPOND_EXPORT millpond_status millpond_allocate_for(millpond_pool* pool, size_t bytes,
                                                      struct CUstream_st* stream, unsigned client,
                                                      void** pointer);
MILLPOND_EXPORT millpond_status millpond_allocate_for_any_stream(millpond_pool* pool, size_t bytes,
                                                                 unsigned client, void** pointer);
MILLPOND_EXPORT millpond_status millpond_free_after_device(millpond_pool* pool, void* pointer);
/* Fails with MILLPOND_CAPTURE_IN_PROGRESS, and does not wait, while a capture may be open. */
MILLPOND_EXPORT millpond_status millpond_await_device(millpond_pool* pool);
MILLPOND_EXPORT millpond_status millpond_prepare_for_reset(millpond_pool* pool);
/* Returns the calling thread's previous value. */
MILLPOND_EXPORT int millpond_want_plain_allocations(int is_enabled);

MILLPOND_EXPORT millpond_status millpond_allocate_at(millpond_pool* pool, void* pointer,
                                                     size_t bytes, struct CUstream_st* stream);
MILLPOND_EXPORT millpond_status millpond_bind(millpond_pool* pool, void* pointer,
                                              struct CUstream_st* stream);
/* Pool::Free(pointer), for a bound block or a block of a private pool. */
MILLPOND_EXPORT millpond_status millpond_free_bound(millpond_pool* pool, void* pointer);

/* Returns MILLPOND_OK with a null *pointer where Pool::TryAllocate returns null. */
MILLPOND_EXPORT millpond_status millpond_try_allocate(millpond_pool* pool, size_t bytes,
                                                      struct CUstream_st* stream, void** pointer);

typedef enum millpond_sharing {
  MILLPOND_SHARING_IPC,
  MILLPOND_SHARING_DESCRIPTOR
} millpond_sharing;

MILLPOND_EXPORT millpond_status millpond_allocate_shareable(millpond_pool* pool, size_t bytes,
                                                            struct CUstream_st* stream,
                                                            millpond_sharing sharing,
                                                            void** pointer);
MILLPOND_EXPORT millpond_status millpond_enable_peer_access(millpond_pool* pool, int peer);

#define MILLPOND_TICKET_SIZE 128
/* The prefix of every ticket. */
#define MILLPOND_TICKET_START "mp"

/* Writes a null-terminated string to `ticket`. */
MILLPOND_EXPORT millpond_status millpond_export(millpond_pool* pool, void* pointer,
                                                char ticket[MILLPOND_TICKET_SIZE]);
/* The memory stays mapped until `mapping` is passed to millpond_unregister. */
MILLPOND_EXPORT millpond_status millpond_import(millpond_pool* pool, const char* ticket,
                                                void** pointer, millpond_registration** mapping);
MILLPOND_EXPORT millpond_status millpond_import_unsynchronized(millpond_pool* pool,
                                                               const char* ticket, void** pointer,
                                                               millpond_registration** mapping);

/* `id` may be null. */
MILLPOND_EXPORT millpond_status millpond_create_private_pool(millpond_pool* pool,
                                                             millpond_private_pool** private_pool,
                                                             uint64_t* id);
MILLPOND_EXPORT void millpond_destroy_private_pool(millpond_private_pool* private_pool);
MILLPOND_EXPORT millpond_status millpond_private_allocate(millpond_private_pool* private_pool,
                                                          size_t bytes, struct CUstream_st* stream,
                                                          void** pointer);
MILLPOND_EXPORT millpond_status millpond_private_allocate_at(millpond_private_pool* private_pool,
                                                             void* pointer, size_t bytes,
                                                             struct CUstream_st* stream);
MILLPOND_EXPORT millpond_status millpond_private_cached_bytes(millpond_private_pool* private_pool,
                                                              size_t* bytes);

/* A graph pool may be destroyed before its graphs. */
MILLPOND_EXPORT millpond_status millpond_create_graph_pool(millpond_graph_pool** shared);
MILLPOND_EXPORT void millpond_destroy_graph_pool(millpond_graph_pool* shared);

/* `released` may be null. */
MILLPOND_EXPORT millpond_status millpond_trim(millpond_pool* pool, size_t keep_bytes,
                                              size_t* released);
MILLPOND_EXPORT millpond_status millpond_empty_cache(millpond_pool* pool, size_t* released);
MILLPOND_EXPORT millpond_status millpond_make_room(millpond_pool* pool, size_t bytes);
MILLPOND_EXPORT millpond_status millpond_read_obtainable_bytes(millpond_pool* pool, size_t* bytes);
/* Both results are MILLPOND_UNSET if the process has no quota. */
MILLPOND_EXPORT millpond_status millpond_read_quota(int device, size_t* total_bytes,
                                                    size_t* available_bytes);

/* The scope lasts until *registration is passed to millpond_unregister. Here and below, a null or
 * empty tag means the untagged blocks. */
MILLPOND_EXPORT millpond_status millpond_tag_allocations(millpond_pool* pool, const char* tag,
                                                         millpond_registration** registration);

typedef enum millpond_suspend_action {
  MILLPOND_SUSPEND_KEEP,
  MILLPOND_SUSPEND_DISCARD,
  MILLPOND_SUSPEND_LEAVE
} millpond_suspend_action;

typedef struct millpond_tag_action {
  const char* tag;
  millpond_suspend_action action;
} millpond_tag_action;

typedef struct millpond_suspend_result {
  size_t released_bytes;
  size_t copied_bytes;
  size_t shared_bytes;
} millpond_suspend_result;

/* `result` may be null. `size` is sizeof(millpond_suspend_result). */
MILLPOND_EXPORT millpond_status millpond_suspend(millpond_pool* pool,
                                                 const millpond_tag_action* actions,
                                                 size_t action_count,
                                                 millpond_suspend_action default_action,
                                                 millpond_suspend_result* result, size_t size);
/* A null `tags` resumes everything. */
MILLPOND_EXPORT millpond_status millpond_resume(millpond_pool* pool, const char* const* tags,
                                                size_t tag_count, int retain_host_memory);

typedef enum millpond_event_kind {
  MILLPOND_EVENT_ALLOCATE,
  MILLPOND_EVENT_FREE,
  MILLPOND_EVENT_USE,
  MILLPOND_EVENT_GROW,
  MILLPOND_EVENT_RELEASE,
  MILLPOND_EVENT_OUT_OF_MEMORY
} millpond_event_kind;

typedef struct millpond_event {
  millpond_event_kind kind;
  uint64_t sequence;
  uintptr_t address;
  size_t bytes;
  struct CUstream_st* stream; /* Null if there is no associated stream. */
  int is_for_small_blocks;
  int is_segment;
  int is_on_host;
} millpond_event;

typedef void (*millpond_pressure_callback)(void* context, size_t bytes);
/* Returns text that stays valid until its next call on this thread, or null. */
typedef const char* (*millpond_stack_provider)(void* context, const void* block);
typedef void (*millpond_observer)(void* context, const millpond_event* event);

/* Each of these stays in effect until *registration is passed to millpond_unregister. */
MILLPOND_EXPORT millpond_status millpond_attach(millpond_pool* pool, struct CUstream_st* stream,
                                                millpond_registration** registration);
/* `shared` is null for a graph that shares no memory with other graphs. */
MILLPOND_EXPORT millpond_status millpond_announce_capture(millpond_pool* pool,
                                                          struct CUstream_st* stream,
                                                          const millpond_graph_pool* shared,
                                                          millpond_registration** registration);
MILLPOND_EXPORT millpond_status millpond_on_pressure(millpond_pool* pool,
                                                     millpond_pressure_callback callback,
                                                     void* context,
                                                     millpond_registration** registration);
MILLPOND_EXPORT millpond_status millpond_observe(millpond_pool* pool, millpond_observer observer,
                                                 void* context,
                                                 millpond_registration** registration);
/* Pool::Observe with Detail::kMemoryOnly: only grow, release and out-of-memory events. */
MILLPOND_EXPORT millpond_status millpond_observe_memory(millpond_pool* pool,
                                                        millpond_observer observer, void* context,
                                                        millpond_registration** registration);
/* Registers `callback` with every current and future pool. Does not initialize CUDA. */
MILLPOND_EXPORT millpond_status millpond_on_any_pressure(millpond_pressure_callback callback,
                                                         void* context,
                                                         millpond_registration** registration);
MILLPOND_EXPORT millpond_status millpond_register_stack_provider(
    millpond_stack_provider provider, void* context, millpond_registration** registration);
MILLPOND_EXPORT millpond_status millpond_record(millpond_pool* pool, const char* path,
                                                millpond_registration** registration);
MILLPOND_EXPORT void millpond_unregister(millpond_registration* registration);

typedef struct millpond_statistics {
  size_t live_bytes;
  size_t peak_live_bytes;
  size_t held_bytes;
  size_t peak_held_bytes;
  size_t cached_bytes;
  size_t pending_bytes;
  size_t reserved_address_bytes;
  size_t live_blocks;
  uint64_t allocations;
  uint64_t misses;
  uint64_t failures;
  uint64_t memory_calls;
  uint64_t stream_waits;
  uint64_t host_waits;
  uint64_t slow_path_stages[8]; /* In the order of millpond::SlowPathStage. */
  uint64_t uses_plain_segments;
  size_t suspended_bytes;
  size_t host_copy_bytes;
  size_t overflow_bytes;
  size_t peak_overflow_bytes;
  uint64_t overflow_allocations;
} millpond_statistics;

/* Pass sizeof(millpond_statistics) as `size`. */
MILLPOND_EXPORT millpond_status millpond_read_statistics(millpond_pool* pool,
                                                         millpond_statistics* statistics,
                                                         size_t size);
MILLPOND_EXPORT millpond_status millpond_reset_peaks(millpond_pool* pool);

typedef struct millpond_client_usage {
  const char* name;
  size_t live_bytes;
  size_t peak_live_bytes;
  uint64_t allocations;
} millpond_client_usage;

typedef void (*millpond_client_visitor)(void* context, const millpond_client_usage* usage);

MILLPOND_EXPORT millpond_status millpond_visit_clients(millpond_pool* pool,
                                                       millpond_client_visitor visitor,
                                                       void* context);

/* Values for ONNX Runtime's gpu_external_alloc, gpu_external_free and gpu_external_empty_cache
 * options, over a device's default pool. With these set, ONNX Runtime uses the legacy stream. */
typedef struct millpond_onnxruntime_hooks {
  void* (*allocate)(size_t bytes);
  void (*free)(void* pointer);
  void (*empty_cache)(void);
} millpond_onnxruntime_hooks;

MILLPOND_EXPORT millpond_status millpond_read_onnxruntime_hooks(int device,
                                                                millpond_onnxruntime_hooks* hooks);

typedef enum millpond_block_state {
  MILLPOND_BLOCK_LIVE,
  MILLPOND_BLOCK_CACHED,
  MILLPOND_BLOCK_PENDING,
  MILLPOND_BLOCK_REMAPPED
} millpond_block_state;

typedef enum millpond_block_location {
  MILLPOND_LOCATION_DEVICE,
  MILLPOND_LOCATION_HOST,
  MILLPOND_LOCATION_SUSPENDED
} millpond_block_location;

typedef struct millpond_block {
  uintptr_t address;
  size_t size;
  size_t requested;
  millpond_block_state state;
  struct CUstream_st* stream; /* Null if there is no associated stream. */
  uint64_t private_pool;
  int is_among_small_blocks;
  int is_stitched;
  millpond_block_location location;
} millpond_block;

typedef void (*millpond_block_visitor)(void* context, const millpond_block* block);

/* Takes a snapshot, then calls `visitor` for each block in address order. */
MILLPOND_EXPORT millpond_status millpond_visit_blocks(millpond_pool* pool,
                                                      millpond_block_visitor visitor,
                                                      void* context);

/* Fails with MILLPOND_INVALID_POINTER unless an allocated block starts at `pointer`. */
MILLPOND_EXPORT millpond_status millpond_find(millpond_pool* pool, const void* pointer,
                                              millpond_block* block, size_t size);

typedef enum millpond_bound {
  MILLPOND_BOUND_DEVICE,
  MILLPOND_BOUND_LIMIT,
  MILLPOND_BOUND_FRACTION,
  MILLPOND_BOUND_QUOTA
} millpond_bound;

/* Shortage, which error.h documents. */
typedef struct millpond_shortage {
  int device;
  size_t requested_bytes;
  const char* failed_call; /* Never null. Valid until the thread's next failure. */
  int was_retried;
  int is_host_memory;
  size_t live_bytes; /* This and the next three are the pool's statistics. */
  size_t held_bytes;
  size_t cached_bytes;
  size_t pending_bytes;
  size_t card_total_bytes;
  size_t card_free_bytes;
  size_t other_pools_bytes;
  size_t outside_pools_bytes; /* May be MILLPOND_UNSET. */
  size_t others_bytes;
  millpond_bound bound;
  size_t bound_bytes;
  size_t quota_used_bytes;
  int in_capture;
  uint64_t tried_stages; /* Bit i is set if the SlowPathStage with value i ran. */
  size_t sufficient_overflow_bytes;
} millpond_shortage;

/* If the calling thread's latest failure was an OutOfMemory exception, fills *shortage and returns
 * 1. Otherwise, or if `shortage` is null, returns 0. */
MILLPOND_EXPORT int millpond_read_last_shortage(millpond_shortage* shortage, size_t size);
/* Visits that failure's lists, if it has any. Each visitor may be null. */
MILLPOND_EXPORT millpond_status millpond_visit_last_shortage(millpond_block_visitor largest_blocks,
                                                             millpond_block_visitor pinning_blocks,
                                                             millpond_client_visitor clients,
                                                             void* context);

/* `pool` must outlive *libraries, which must outlive its leases. */
MILLPOND_EXPORT millpond_status millpond_create_libraries(millpond_pool* pool,
                                                          millpond_libraries** libraries);
MILLPOND_EXPORT void millpond_destroy_libraries(millpond_libraries* libraries);

typedef enum millpond_library {
  MILLPOND_CUBLAS,
  MILLPOND_CUBLAS_LT,
  MILLPOND_CUDNN,
  MILLPOND_CUDA, /* This and the following are valid only for millpond_guard. */
  MILLPOND_CUFFT,
  MILLPOND_NCCL
} millpond_library;

/* Valid until the visitor returns. */
typedef struct millpond_lease {
  void* handle;
  void* workspace;
  size_t workspace_bytes;
} millpond_lease;

typedef void (*millpond_lease_visitor)(void* context, const millpond_lease* lease);

/* Leases a handle that is bound to `stream`, and calls `visitor` with it. */
MILLPOND_EXPORT millpond_status millpond_with_handle(millpond_libraries* libraries,
                                                     millpond_library library,
                                                     struct CUstream_st* stream,
                                                     millpond_lease_visitor visitor, void* context);

/* Libraries::Guard. `call` returns the library's status code. If `may_repeat` is nonzero, an
 * out-of-memory status reclaims memory and retries the call. */
MILLPOND_EXPORT millpond_status millpond_guard(millpond_libraries* libraries,
                                               millpond_library library, const char* name,
                                               int may_repeat, int (*call)(void* context),
                                               void* context);

/* Convolutions, which convolutions.h documents. */
typedef enum millpond_data_type {
  MILLPOND_FLOAT,
  MILLPOND_HALF,
  MILLPOND_BFLOAT16
} millpond_data_type;
typedef enum millpond_layout { MILLPOND_CHANNELS_FIRST, MILLPOND_CHANNELS_LAST } millpond_layout;
typedef enum millpond_conv_pass {
  MILLPOND_CONV_FORWARD,
  MILLPOND_CONV_BACKWARD_DATA,
  MILLPOND_CONV_BACKWARD_FILTER
} millpond_conv_pass;

typedef struct millpond_conv_shape {
  size_t struct_size; /* Set by millpond_init_conv_shape. */
  int batch;
  int in_channels;
  int out_channels;
  int input[3];
  int filter[3];
  int padding[3];
  int stride[3];
  int dilation[3];
  int groups;
  int rank;
  millpond_data_type type;
  millpond_layout layout;
} millpond_conv_shape;

typedef struct millpond_conv_options {
  size_t struct_size;   /* Set by millpond_init_conv_options. */
  size_t workspace_cap; /* May be MILLPOND_UNSET. */
  int autotune;
  int deterministic;
  size_t cached_shapes;
} millpond_conv_options;

typedef struct millpond_conv_sizes {
  int output[3];
  size_t input_bytes;
  size_t filter_bytes;
  size_t output_bytes;
} millpond_conv_sizes;

typedef struct millpond_conv_tensors {
  void* input;
  void* filter;
  void* output;
} millpond_conv_tensors;

typedef struct millpond_conv_statistics {
  uint64_t calls;
  uint64_t fallbacks;
  uint64_t capped;
  uint64_t plans_built;
  uint64_t shapes_tuned;
  size_t cached_shapes;
} millpond_conv_statistics;

/* Valid until the visitor returns. */
typedef struct millpond_legacy_choice {
  int algorithm;
  int math_type;
  void* workspace;
  size_t workspace_bytes;
} millpond_legacy_choice;

typedef void (*millpond_choice_visitor)(void* context, const millpond_legacy_choice* choice);

/* These two set every field to its default. Call them before setting any field. */
MILLPOND_EXPORT millpond_status millpond_init_conv_shape(millpond_conv_shape* shape, size_t size);
MILLPOND_EXPORT millpond_status millpond_init_conv_options(millpond_conv_options* options,
                                                           size_t size);
MILLPOND_EXPORT millpond_status millpond_compute_conv_sizes(const millpond_conv_shape* shape,
                                                            millpond_conv_sizes* sizes,
                                                            size_t size);

/* `options` may be null. `libraries` must outlive *convolutions. */
MILLPOND_EXPORT millpond_status millpond_create_convolutions(millpond_libraries* libraries,
                                                             const millpond_conv_options* options,
                                                             millpond_convolutions** convolutions);
MILLPOND_EXPORT void millpond_destroy_convolutions(millpond_convolutions* convolutions);
MILLPOND_EXPORT millpond_status millpond_run_convolution(millpond_convolutions* convolutions,
                                                         millpond_conv_pass pass,
                                                         const millpond_conv_shape* shape,
                                                         const millpond_conv_tensors* tensors,
                                                         struct CUstream_st* stream);
/* Convolutions::Choose. `visitor` enqueues the pass on `stream` through cuDNN's legacy API. */
MILLPOND_EXPORT millpond_status millpond_choose_convolution(
    millpond_convolutions* convolutions, millpond_conv_pass pass, const millpond_conv_shape* shape,
    const millpond_conv_tensors* tensors, struct CUstream_st* stream,
    millpond_choice_visitor visitor, void* context);
MILLPOND_EXPORT millpond_status millpond_read_conv_statistics(millpond_convolutions* convolutions,
                                                              millpond_conv_statistics* statistics,
                                                              size_t size);

/* The functions above treat a null stream as the legacy default stream. Like CUDA's headers, these
 * macros make it the per-thread stream in a source file compiled with per-thread default streams.
 * */
#if MILLPOND_NULL_STREAM_IS_PER_THREAD
static inline struct CUstream_st* millpond_or_per_thread(struct CUstream_st* stream) {
  return stream ? stream : (struct CUstream_st*)2;
}
#define millpond_allocate(p, b, s, out) millpond_allocate(p, b, millpond_or_per_thread(s), out)
#define millpond_allocate_for(p, b, s, client, out) \
  millpond_allocate_for(p, b, millpond_or_per_thread(s), client, out)
#define millpond_free(p, ptr, s) millpond_free(p, ptr, millpond_or_per_thread(s))
#define millpond_record_use(p, ptr, s) millpond_record_use(p, ptr, millpond_or_per_thread(s))
#define millpond_attach(p, s, out) millpond_attach(p, millpond_or_per_thread(s), out)
#define millpond_announce_capture(p, s, shared, out) \
  millpond_announce_capture(p, millpond_or_per_thread(s), shared, out)
#define millpond_try_allocate(p, b, s, out) \
  millpond_try_allocate(p, b, millpond_or_per_thread(s), out)
#define millpond_allocate_shareable(p, b, s, sharing, out) \
  millpond_allocate_shareable(p, b, millpond_or_per_thread(s), sharing, out)
#define millpond_allocate_at(p, ptr, b, s) \
  millpond_allocate_at(p, ptr, b, millpond_or_per_thread(s))
#define millpond_bind(p, ptr, s) millpond_bind(p, ptr, millpond_or_per_thread(s))
#define millpond_private_allocate(p, b, s, out) \
  millpond_private_allocate(p, b, millpond_or_per_thread(s), out)
#define millpond_private_allocate_at(p, ptr, b, s) \
  millpond_private_allocate_at(p, ptr, b, millpond_or_per_thread(s))
#define millpond_run_convolution(c, pass, shape, tensors, s) \
  millpond_run_convolution(c, pass, shape, tensors, millpond_or_per_thread(s))
#define millpond_choose_convolution(c, pass, shape, tensors, s, visitor, context) \
  millpond_choose_convolution(c, pass, shape, tensors, millpond_or_per_thread(s), visitor, context)
#define millpond_with_handle(l, library, s, visitor, context) \
  millpond_with_handle(l, library, millpond_or_per_thread(s), visitor, context)
#endif

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */
