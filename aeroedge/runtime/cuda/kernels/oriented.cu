// Oriented boxes. These three kernels take the place of decode.cu's last two. The CPU twin is runtime/decode.py.

struct OrientedBox {
    Box bounds;
    float corners[4][2];
};

// One thread a candidate.
extern "C" __global__ void sort_and_turn(Job* job, const Key* __restrict__ all_keys, const Key* __restrict__ best_keys,
                                         int limit, const void* __restrict__ logits, int logits_are_half,
                                         const void* __restrict__ distances, int distances_are_half, int bins,
                                         int listed_at, const float* __restrict__ grid, int classes, int cells,
                                         OrientedBox* __restrict__ sorted, int angle_is_logit) {
    Candidate candidate;
    if (!find_candidate(job, all_keys, best_keys, limit, classes, &candidate)) return;
    Column column = {distances, distances_are_half, cells, candidate.cell};
    Cell cell = cell_of(column, listed_at, grid);

    float angle = row_of(column, 4 * bins);
    if (angle_is_logit) angle = (1.0f / (1.0f + expf(-angle)) - 0.25f) * 3.14159265f;
    float cosine = cosf(angle), sine = sinf(angle);
    float left = distance_to(column, 0, bins), top = distance_to(column, 1, bins);
    float right = distance_to(column, 2, bins), bottom = distance_to(column, 3, bins);
    float along[4] = {right, right, -left, -left}, across[4] = {bottom, -top, -top, bottom};

    OrientedBox box;
    Box& bounds = box.bounds;
    for (int i = 0; i < 4; i++) {
        float x = box.corners[i][0] = (cell.x + (along[i] * cosine - across[i] * sine)) * cell.stride;
        float y = box.corners[i][1] = (cell.y + (along[i] * sine + across[i] * cosine)) * cell.stride;
        if (!(is_finite(x) && is_finite(y))) job->not_finite = 1;
        bounds.x1 = i ? fminf(bounds.x1, x) : x;
        bounds.y1 = i ? fminf(bounds.y1, y) : y;
        bounds.x2 = i ? fmaxf(bounds.x2, x) : x;
        bounds.y2 = i ? fmaxf(bounds.y2, y) : y;
    }
    bounds.logit = load(logits, logits_are_half, (long long)candidate.class_id * cells + candidate.cell);
    bounds.class_id = candidate.class_id;
    sorted[candidate.place] = box;
}

// A box's centre and covariance.
struct Gaussian {
    float x, y, xx, yy, xy;
};

__device__ Gaussian gaussian_of(const OrientedBox& box) {
    float along_x = box.corners[0][0] - box.corners[3][0], along_y = box.corners[0][1] - box.corners[3][1];
    float across_x = box.corners[0][0] - box.corners[1][0], across_y = box.corners[0][1] - box.corners[1][1];
    return {(box.corners[0][0] + box.corners[2][0]) / 2.0f,
            (box.corners[0][1] + box.corners[2][1]) / 2.0f,
            (along_x * along_x + across_x * across_x) / 12.0f,
            (along_y * along_y + across_y * across_y) / 12.0f,
            (along_x * along_y + across_x * across_y) / 12.0f};
}

// core/oriented.py explains it.
__device__ float probiou(const Gaussian& a, const Gaussian& b) {
    float x = a.x - b.x, y = a.y - b.y;
    float xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy;
    float determinant = fmaxf(xx * yy - xy * xy, 1e-7f);
    float own_determinants = fmaxf(a.xx * a.yy - a.xy * a.xy, 0.0f) * fmaxf(b.xx * b.yy - b.xy * b.xy, 0.0f);
    float by_shape = sqrtf(4.0f * sqrtf(own_determinants) / determinant);
    float by_place = expf(-0.25f * fmaxf(yy * x * x + xx * y * y - 2.0f * xy * x * y, 0.0f) / determinant);
    return 1.0f - sqrtf(fmaxf(1.0f - by_shape * by_place, 0.0f));
}

// One thread a candidate. It goes if any better one overlaps it, so no thread waits for another's answer.
extern "C" __global__ void suppress_oriented(const Job* job, const OrientedBox* __restrict__ sorted, int limit,
                                             int needs_nms, float iou, int class_blind, int* __restrict__ is_kept) {
    int mine = blockIdx.x * blockDim.x + threadIdx.x;
    if (mine >= min(job->candidates, limit)) return;
    Box own = sorted[mine].bounds;
    Gaussian gaussian = gaussian_of(sorted[mine]);
    bool is_beaten = false;
    for (int i = 0; needs_nms && i < mine && !is_beaten; i++) {
        Box rival = sorted[i].bounds;
        bool is_near = rival.x1 < own.x2 && own.x1 < rival.x2 && rival.y1 < own.y2 && own.y1 < rival.y2;
        if (is_near && (class_blind || rival.class_id == own.class_id))
            is_beaten = probiou(gaussian_of(sorted[i]), gaussian) > iou;
    }
    is_kept[mine] = !is_beaten;
}

// One thread a candidate, and one more for the summary. `summary` and `results` are host memory.
extern "C" __global__ void finish_oriented(const Job* job, const OrientedBox* __restrict__ sorted, int limit,
                                           const int* __restrict__ is_kept, int max_detections, Summary* summary,
                                           OrientedBox* results) {
    int mine = blockIdx.x * blockDim.x + threadIdx.x, count = min(job->candidates, limit);
    if (mine > count || (mine < count && !is_kept[mine])) return;
    int kept_before = 0;
    for (int i = 0; i < mine; i++) kept_before += is_kept[i];
    if (mine == count) {
        *summary = summary_of(job, kept_before, limit, max_detections);
    } else if (kept_before < max_detections) {
        OrientedBox box = sorted[mine];
        box.bounds = in_frame(box.bounds, job);
        for (int i = 0; i < 4; i++) {
            box.corners[i][0] = (box.corners[i][0] - (float)job->left) * job->to_frame_x;
            box.corners[i][1] = (box.corners[i][1] - (float)job->top) * job->to_frame_y;
        }
        results[kept_before] = box;
    }
}
