#pragma once

// Includes the C++ API, which requires no CUDA header. The C API is in millpond/c_api.h.
#include "millpond/buffer.h"
#include "millpond/convolutions.h"
#include "millpond/libraries.h"
#include "millpond/pool.h"
#include "millpond/private_pool.h"
#include "millpond/quota.h"
#include "millpond/size.h"
