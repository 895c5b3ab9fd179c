// Oriented boxes. These three kernels take the place of decode.cu's last two. The CPU twin is runtime/decode.py.

// mailboxes.py reads it.
struct OrientedBox {
    Box bounds;           // the upright box that encloses the corners
    float corners[4][2];  // x and y. Before the rotation: bottom right, top right, top left, bottom left.
};

constexpr float PI = 3.14159265f;

// One thread a candidate. The boxes are in input pixels.
extern "C" __global__ void sort_and_decode_oriented(Job* job, const Key* __restrict__ all_keys,
                                                    const Key* __restrict__ best_keys, int max_candidates,
                                                    const void* __restrict__ logits, int logits_are_half,
                                                    const void* __restrict__ distances, int distances_are_half,
                                                    int bins, int cell_rows_start, const float* __restrict__ grid,
                                                    int classes, int cells, OrientedBox* __restrict__ sorted,
                                                    int angle_is_logit) {
    Candidate candidate;
    if (!find_candidate(job, all_keys, best_keys, max_candidates, classes, &candidate)) return;
    Column column = {distances, distances_are_half, cells, candidate.cell};
    Cell cell = cell_of(column, cell_rows_start, grid);

    float angle = row_of(column, 4 * bins);  // the row after those of the four sides
    if (angle_is_logit) {
        float sigmoid = 1.0f / (1.0f + expf(-angle));
        angle = (sigmoid - 0.25f) * PI;  // half a turn, from -45 degrees
    }
    float cosine = cosf(angle);
    float sine = sinf(angle);
    float left = distance_to(column, LEFT, bins);
    float top = distance_to(column, TOP, bins);
    float right = distance_to(column, RIGHT, bins);
    float bottom = distance_to(column, BOTTOM, bins);
    // Each corner's offset from the cell's centre, on the box's own axes.
    float along[4] = {right, right, -left, -left};
    float across[4] = {bottom, -top, -top, bottom};

    OrientedBox box;
    Box& bounds = box.bounds;
    for (int i = 0; i < 4; i++) {
        float x = (cell.x + (along[i] * cosine - across[i] * sine)) * cell.stride;
        box.corners[i][0] = x;
        float y = (cell.y + (along[i] * sine + across[i] * cosine)) * cell.stride;
        box.corners[i][1] = y;
        if (!(is_finite(x) && is_finite(y))) job->not_finite = 1;
        bounds.x1 = i == 0 ? x : fminf(bounds.x1, x);
        bounds.y1 = i == 0 ? y : fminf(bounds.y1, y);
        bounds.x2 = i == 0 ? x : fmaxf(bounds.x2, x);
        bounds.y2 = i == 0 ? y : fmaxf(bounds.y2, y);
    }
    bounds.logit = load(logits, logits_are_half, (long long)candidate.class_id * cells + candidate.cell);
    bounds.class_id = candidate.class_id;
    sorted[candidate.rank] = box;
}

// A box's centre and covariance.
struct Gaussian {
    float x, y;
    float xx, yy, xy;
};

__device__ Gaussian gaussian_of(const OrientedBox& box) {
    // Two adjacent sides, as vectors.
    float along_x = box.corners[0][0] - box.corners[3][0];
    float along_y = box.corners[0][1] - box.corners[3][1];
    float across_x = box.corners[0][0] - box.corners[1][0];
    float across_y = box.corners[0][1] - box.corners[1][1];
    Gaussian gaussian;
    gaussian.x = (box.corners[0][0] + box.corners[2][0]) / 2.0f;
    gaussian.y = (box.corners[0][1] + box.corners[2][1]) / 2.0f;
    // A uniform distribution over a length has that length squared, over 12, as its variance.
    gaussian.xx = (along_x * along_x + across_x * across_x) / 12.0f;
    gaussian.yy = (along_y * along_y + across_y * across_y) / 12.0f;
    gaussian.xy = (along_x * along_y + across_x * across_y) / 12.0f;
    return gaussian;
}

// ProbIoU: one minus the Hellinger distance between two Gaussians. The CPU twin is in core/oriented.py.
__device__ float probiou(const Gaussian& a, const Gaussian& b) {
    float dx = a.x - b.x;
    float dy = a.y - b.y;
    float xx = a.xx + b.xx;
    float yy = a.yy + b.yy;
    float xy = a.xy + b.xy;
    float determinant = fmaxf(xx * yy - xy * xy, 1e-7f);  // above zero, to divide by
    float a_determinant = fmaxf(a.xx * a.yy - a.xy * a.xy, 0.0f);
    float b_determinant = fmaxf(b.xx * b.yy - b.xy * b.xy, 0.0f);
    // The two factors of the Bhattacharyya coefficient.
    float shape_factor = sqrtf(4.0f * sqrtf(a_determinant * b_determinant) / determinant);
    float centre_factor = expf(-0.25f * fmaxf(yy * dx * dx + xx * dy * dy - 2.0f * xy * dx * dy, 0.0f) / determinant);
    return 1.0f - sqrtf(fmaxf(1.0f - shape_factor * centre_factor, 0.0f));
}

// One thread a candidate. Any better box that overlaps it suppresses it, so no thread waits for another's answer.
extern "C" __global__ void suppress_oriented(const Job* job, const OrientedBox* __restrict__ sorted, int max_candidates,
                                             int needs_nms, float iou, int class_blind, int* __restrict__ is_kept) {
    int rank = blockIdx.x * blockDim.x + threadIdx.x;
    if (rank >= min(job->candidate_count, max_candidates)) return;
    Box own = sorted[rank].bounds;
    Gaussian gaussian = gaussian_of(sorted[rank]);
    bool is_suppressed = false;
    for (int i = 0; needs_nms && i < rank && !is_suppressed; i++) {
        Box better = sorted[i].bounds;
        bool bounds_overlap = better.x1 < own.x2 && own.x1 < better.x2 && better.y1 < own.y2 && own.y1 < better.y2;
        if (bounds_overlap && (class_blind || better.class_id == own.class_id)) {
            is_suppressed = probiou(gaussian_of(sorted[i]), gaussian) > iou;
        }
    }
    is_kept[rank] = !is_suppressed;
}

// One thread a candidate, and one more, which writes the summary. `summary` and `results` are host memory.
extern "C" __global__ void finish_oriented(const Job* job, const OrientedBox* __restrict__ sorted, int max_candidates,
                                           const int* __restrict__ is_kept, int max_detections, Summary* summary,
                                           OrientedBox* results) {
    int rank = blockIdx.x * blockDim.x + threadIdx.x;
    int count = min(job->candidate_count, max_candidates);
    if (rank > count) return;
    if (rank < count && !is_kept[rank]) return;
    int kept_before = 0;
    for (int i = 0; i < rank; i++) kept_before += is_kept[i];
    if (rank == count) {
        *summary = summary_of(job, kept_before, max_candidates, max_detections);
    } else if (kept_before < max_detections) {
        OrientedBox box = sorted[rank];
        box.bounds = box_to_frame(box.bounds, job);
        for (int i = 0; i < 4; i++) {  // unlike the bounds, the corners are not clipped
            box.corners[i][0] = (box.corners[i][0] - (float)job->pad_left) * job->to_frame_scale_x;
            box.corners[i][1] = (box.corners[i][1] - (float)job->pad_top) * job->to_frame_scale_y;
        }
        results[kept_before] = box;
    }
}
