#include <millpond/c_api.h>
#include <stdio.h>

int main(void) {
  millpond_pool* pool = NULL;
  void* block = NULL;
  if (millpond_default_pool(MILLPOND_CURRENT_DEVICE, &pool) != MILLPOND_OK ||
      millpond_allocate(pool, 1 << 20, NULL, &block) != MILLPOND_OK) {
    fprintf(stderr, "%s\n", millpond_last_error());
    return 1;
  }
  printf("Millpond %s allocated a block at %p.\n", millpond_version(), block);
  return millpond_free(pool, block, NULL) != MILLPOND_OK;
}
