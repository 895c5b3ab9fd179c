// Resize, convert, pad and normalise in one pass. The CPU twin is runtime/preprocess.py.
// Blending is in 11-bit fixed point and rounds where OpenCV's bilinear resize does, so that both give the same levels.

struct Taps {
    int first, second;
    int weight;  // of the second, in 2048ths
};

__device__ Taps taps_at(int position, int source_size, int target_size) {
    float centre = (float)((2 * position + 1) * source_size - target_size) / (float)(2 * target_size);
    float below = floorf(centre);
    int first = (int)below;
    return {max(first, 0), min(first + 1, source_size - 1), __float2int_rn((centre - below) * 2048.0f)};
}

// A tap of zero weight is not read: a Jetson does not cache the frame, and 1080p to 640 needs one tap in four.
__device__ int blend_row(const Channel& channel, int row, const Taps& x) {
    const unsigned char* pixels = channel.data + (long long)row * channel.row_step;
    int sum = pixels[(long long)x.first * channel.pixel_step] * (2048 - x.weight);
    if (x.weight) sum += pixels[(long long)x.second * channel.pixel_step] * x.weight;
    return sum >> 4;
}

__device__ int sample(const Channel& channel, const Taps& x, const Taps& y) {
    int sum = (blend_row(channel, y.first, x) * (2048 - y.weight)) >> 16;
    if (y.weight) sum += (blend_row(channel, y.second, x) * y.weight) >> 16;
    return (sum + 2) >> 2;
}

// One thread for each pixel of `images`, (3, height, width).
extern "C" __global__ void preprocess(const Job* __restrict__ job, int height, int width, void* __restrict__ images,
                                      int is_half) {
    int pixel = blockIdx.x * blockDim.x + threadIdx.x, plane = height * width;
    if (pixel >= plane) return;
    int x = pixel % width - job->left, y = pixel / width - job->top;
    if (x < 0 || x >= job->content_w || y < 0 || y >= job->content_h) {
        for (int c = 0; c < 3; c++) store(images, is_half, c * plane + pixel, job->pad[c]);
        return;
    }
    Taps along = taps_at(x, job->frame_w, job->content_w), down = taps_at(y, job->frame_h, job->content_h);
    int first = sample(job->channels[0], along, down);
    if (job->chroma_w != job->frame_w) along = taps_at(x, job->chroma_w, job->content_w);
    if (job->chroma_h != job->frame_h) down = taps_at(y, job->chroma_h, job->content_h);
    int second = sample(job->channels[1], along, down), third = sample(job->channels[2], along, down);
    for (int c = 0; c < 3; c++) {
        const int* row = job->matrix[c];
        int level = min(max((row[0] * first + row[1] * second + row[2] * third + row[3] + 512) >> 10, 0), 255);
        store(images, is_half, c * plane + pixel, (float)level * job->gain[c] + job->bias[c]);
    }
}
