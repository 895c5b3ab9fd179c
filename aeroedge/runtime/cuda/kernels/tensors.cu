// The network's tensors are FP32 or FP16. The kernels compute in FP32 either way.

__device__ float load(const void* __restrict__ tensor, int is_half, long long index) {
    return is_half ? from_half(((const unsigned short*)tensor)[index]) : ((const float*)tensor)[index];
}

__device__ void store(void* __restrict__ tensor, int is_half, long long index, float value) {
    if (is_half) {
        ((unsigned short*)tensor)[index] = to_half(value);
    } else {
        ((float*)tensor)[index] = value;
    }
}
