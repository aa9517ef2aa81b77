#pragma once

#include <cstdint>

namespace fake_cuda {

// The device of the calling thread's context, or -1.
int current_device();

// Copies as a GPU would. False if a byte is out of its reach; a copy engine also reaches pageable memory.
bool copy(uint64_t destination, uint64_t source, uint64_t length, bool reaches_pageable);

}  // namespace fake_cuda
