// Resize, convert, pad and normalise in one pass. The CPU twin is runtime/preprocess.py.
// Blending is in 11-bit fixed point and rounds where OpenCV's bilinear resize does, so that both give the same levels.

constexpr int WEIGHT_ONE = 2048;  // 1.0 as a blending weight
constexpr int MATRIX_BITS = 10;   // the colour matrix is in 1024ths
constexpr int MATRIX_HALF = 512;  // added before the shift, to round

// The two source pixels, along one axis, that a target pixel lies between.
struct Taps {
    int first, second;
    int weight;  // of the second, out of WEIGHT_ONE
};

__device__ Taps taps_at(int position, int source_size, int target_size) {
    // (position + 0.5) * source_size / target_size - 0.5, with only one rounding.
    float centre = (float)((2 * position + 1) * source_size - target_size) / (float)(2 * target_size);
    float below = floorf(centre);
    int first = (int)below;
    Taps taps;
    taps.first = max(first, 0);
    taps.second = min(first + 1, source_size - 1);
    taps.weight = __float2int_rn((centre - below) * (float)WEIGHT_ONE);
    return taps;
}

// The horizontal pass, in 128ths of a level.
// A tap of zero weight is not read: a Jetson does not cache the frame, and 1080p to 640 needs one tap in four.
__device__ int blend_row(const Channel& channel, int row, const Taps& x) {
    const unsigned char* pixels = channel.data + (long long)row * channel.row_step;
    int sum = pixels[(long long)x.first * channel.pixel_step] * (WEIGHT_ONE - x.weight);
    if (x.weight) sum += pixels[(long long)x.second * channel.pixel_step] * x.weight;
    return sum >> 4;
}

// The vertical pass. As in OpenCV, each term is cut to quarters of a level, and their sum is then rounded.
__device__ int sample(const Channel& channel, const Taps& x, const Taps& y) {
    int quarters = (blend_row(channel, y.first, x) * (WEIGHT_ONE - y.weight)) >> 16;
    if (y.weight) quarters += (blend_row(channel, y.second, x) * y.weight) >> 16;
    return (quarters + 2) >> 2;
}

// One thread for each pixel of `images`, which is (3, height, width).
extern "C" __global__ void preprocess(const Job* __restrict__ job, int height, int width, void* __restrict__ images,
                                      int is_half) {
    int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    int plane_size = height * width;
    if (pixel >= plane_size) return;

    int x = pixel % width - job->pad_left;
    int y = pixel / width - job->pad_top;
    if (x < 0 || x >= job->content_w || y < 0 || y >= job->content_h) {
        for (int c = 0; c < 3; c++) store(images, is_half, c * plane_size + pixel, job->pad_value[c]);
        return;
    }

    Taps x_taps = taps_at(x, job->frame_w, job->content_w);
    Taps y_taps = taps_at(y, job->frame_h, job->content_h);
    int r_or_y = sample(job->channels[0], x_taps, y_taps);
    if (job->chroma_w != job->frame_w) x_taps = taps_at(x, job->chroma_w, job->content_w);
    if (job->chroma_h != job->frame_h) y_taps = taps_at(y, job->chroma_h, job->content_h);
    int g_or_u = sample(job->channels[1], x_taps, y_taps);
    int b_or_v = sample(job->channels[2], x_taps, y_taps);

    for (int c = 0; c < 3; c++) {
        const int* row = job->color_matrix[c];
        int converted = (row[0] * r_or_y + row[1] * g_or_u + row[2] * b_or_v + row[3] + MATRIX_HALF) >> MATRIX_BITS;
        int level = min(max(converted, 0), 255);
        store(images, is_half, c * plane_size + pixel, (float)level * job->gain[c] + job->bias[c]);
    }
}
