/* The CPU backend: the default without a GPU, and the reference for every GPU kernel.
 *
 * Activations and the KV cache are f32, and weights stay in their stored type. An operation has finished when
 * its call returns. Each output element is summed in one fixed order, so for a given rank count and set of
 * kernels the results do not depend on batching, chunking or the number of threads. */
#pragma once

#include "tpd/device.h"

extern const Backend cpu_backend;
