// From logits and distances to final boxes, in four kernels. The CPU twin is runtime/decode.py.
// Counts live in the job, so no launch depends on them and all four can be captured in a graph.

// Sorts by logit, then by lower cell and class. No two are equal, so the order of atomics never shows in a result.
typedef unsigned long long Key;

struct __align__(8) Box {
    float x1, y1, x2, y2, logit;
    int class_id;
};

struct Summary {
    int count, truncated, not_finite, overflowed;
};

__device__ Key key_of(float logit, unsigned index) {
    unsigned bits = __float_as_uint(logit + 0.0f);  // adding zero turns -0 into +0
    return (Key)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~index;
}

__device__ bool is_finite(float value) { return (__float_as_uint(value) & 0x7f800000u) != 0x7f800000u; }

// One thread a cell. `keys` has room for every candidate that there can be.
extern "C" __global__ void select_candidates(Job* job, const void* __restrict__ logits, int is_half, int classes,
                                             int cells, float min_logit, int best_class_only, int is_sparse,
                                             Key* __restrict__ keys) {
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= cells) return;
    if (is_sparse && cell == cells - 1) {  // it stands for the cells that were left out
        job->overflowed = !(load(logits, is_half, cell) <= min_logit);
        return;
    }
    float best = min_logit;
    int best_class = -1;
    for (int first = 0; first < classes; first += 16) {
        float ahead[16];  // read before any is looked at, so that the loads are under way together
#pragma unroll
        for (int i = 0; i < 16; i++)
            ahead[i] = first + i < classes ? load(logits, is_half, (long long)(first + i) * cells + cell) : min_logit;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float logit = ahead[i];
            if (logit <= best) continue;
            if (!is_finite(logit)) {
                job->not_finite = 1;
            } else if (best_class_only) {
                best = logit;
                best_class = first + i;
            } else {
                keys[atomicAdd(&job->candidates, 1)] = key_of(logit, (unsigned)cell * classes + first + i);
            }
        }
    }
    if (best_class >= 0) keys[atomicAdd(&job->candidates, 1)] = key_of(best, (unsigned)cell * classes + best_class);
}

// One block. Idle unless there are over `limit` candidates; then it finds the limit-th key a byte at a time.
extern "C" __global__ void keep_best(const Job* job, const Key* keys, int limit, Key* best_keys) {
    __shared__ int histogram[256], wanted, written;
    __shared__ Key cutoff;
    int count = job->candidates;
    if (count <= limit) return;
    if (threadIdx.x == 0) {
        cutoff = 0;
        wanted = limit;
        written = 0;
    }
    Key settled = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) histogram[digit] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x)
            if ((keys[i] & settled) == cutoff) atomicAdd(&histogram[keys[i] >> shift & 255], 1);
        __syncthreads();
        if (threadIdx.x == 0) {
            int digit = 255;
            while (histogram[digit] < wanted) wanted -= histogram[digit--];
            cutoff |= (Key)digit << shift;
        }
        __syncthreads();
        settled |= (Key)255 << shift;
    }
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        if (keys[i] >= cutoff) best_keys[atomicAdd(&written, 1)] = keys[i];
}

// One cell's column of the distances.
struct Column {
    const void* distances;
    int is_half, cells, cell;
};

__device__ float row_of(const Column& column, int row) {
    return load(column.distances, column.is_half, (long long)row * column.cells + column.cell);
}

// The mean of one side's distribution (DFL). A single bin holds the distance itself.
__device__ float distance_to(const Column& column, int side, int bins) {
    int first = side * bins;
    float largest = row_of(column, first);
    if (bins == 1) return largest;
    for (int bin = 1; bin < bins; bin++) largest = fmaxf(largest, row_of(column, first + bin));
    float total = 0.0f, weighted = 0.0f;
    for (int bin = 0; bin < bins; bin++) {
        float weight = expf(row_of(column, first + bin) - largest);
        total += weight;
        weighted += weight * (float)bin;
    }
    return weighted / total;
}

// A cell's centre in strides, and its stride.
struct Cell {
    float x, y, stride;
};

// `grid` is (3, cells). A head that lists its cells has them in three rows of the distances, from `listed_at` on.
__device__ Cell cell_of(const Column& column, int listed_at, const float* grid) {
    if (!listed_at) return {grid[column.cell], grid[column.cells + column.cell], grid[2 * column.cells + column.cell]};
    return {row_of(column, listed_at) + 0.5f, row_of(column, listed_at + 1) + 0.5f, row_of(column, listed_at + 2)};
}

struct Candidate {
    int cell, class_id;
    int place;  // once sorted: the number of better keys
};

// This thread's. False if it has none.
__device__ bool find_candidate(const Job* job, const Key* all_keys, const Key* best_keys, int limit, int classes,
                               Candidate* candidate) {
    int mine = blockIdx.x * blockDim.x + threadIdx.x, count = min(job->candidates, limit);
    if (mine >= count) return false;
    const Key* keys = job->candidates > limit ? best_keys : all_keys;
    Key key = keys[mine];
    int place = 0;
    for (int i = 0; i < count; i++) place += keys[i] > key;
    unsigned index = ~(unsigned)key;
    *candidate = {(int)(index / classes), (int)(index % classes), place};
    return true;
}

// One thread a candidate.
extern "C" __global__ void sort_and_decode(Job* job, const Key* __restrict__ all_keys,
                                           const Key* __restrict__ best_keys, int limit,
                                           const void* __restrict__ logits, int logits_are_half,
                                           const void* __restrict__ distances, int distances_are_half, int bins,
                                           int listed_at, const float* __restrict__ grid, int classes, int cells,
                                           Box* __restrict__ sorted) {
    Candidate candidate;
    if (!find_candidate(job, all_keys, best_keys, limit, classes, &candidate)) return;
    Column column = {distances, distances_are_half, cells, candidate.cell};
    Cell cell = cell_of(column, listed_at, grid);
    Box box = {(cell.x - distance_to(column, 0, bins)) * cell.stride,
               (cell.y - distance_to(column, 1, bins)) * cell.stride,
               (cell.x + distance_to(column, 2, bins)) * cell.stride,
               (cell.y + distance_to(column, 3, bins)) * cell.stride,
               load(logits, logits_are_half, (long long)candidate.class_id * cells + candidate.cell),
               candidate.class_id};
    if (!(is_finite(box.x1) && is_finite(box.y1) && is_finite(box.x2) && is_finite(box.y2))) job->not_finite = 1;
    sorted[candidate.place] = box;
}

__device__ bool overlaps(const Box& a, const Box& b, float iou, int class_blind) {
    if (a.class_id != b.class_id && !class_blind) return false;
    float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
    float shared = fmaxf(width, 0.0f) * fmaxf(height, 0.0f);
    float areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1);
    return shared > 0.0f && shared > iou * (areas - shared);
}

// Greedy NMS by one block, 32 boxes at a time. Survivors move to the front of `boxes`; returns how many there are,
// or some number over `limit` as soon as it passes that.
__device__ int suppress(Box* boxes, int count, float iou, int class_blind, int limit) {
    __shared__ Box chunk[32];
    __shared__ unsigned beaten, beats[32];  // a bit for each box of the chunk
    int mine = threadIdx.x % 32, team = threadIdx.x / 32, teams = blockDim.x / 32, kept = 0;
    for (int start = 0; start < count && kept <= limit; start += 32) {
        int size = min(count - start, 32);
        if (threadIdx.x == 0) beaten = size < 32 ? ~0u << size : 0u;
        if (team == 0 && mine < size) {
            chunk[mine] = boxes[start + mine];
            beats[mine] = 0;
        }
        __syncthreads();
        if (mine < size) {
            Box box = chunk[mine];
            for (int i = team; i < kept; i += teams)
                if (overlaps(boxes[i], box, iou, class_blind)) atomicOr(&beaten, 1u << mine);
            for (int i = team; i < mine; i += teams)
                if (overlaps(chunk[i], box, iou, class_blind)) atomicOr(&beats[i], 1u << mine);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            unsigned dropped = beaten;
            for (int i = 0; i < size; i++)
                if (!(dropped >> i & 1)) dropped |= beats[i];
            beaten = dropped;
        }
        __syncthreads();
        unsigned alive = ~beaten;
        if (team == 0 && alive >> mine & 1) boxes[kept + __popc(alive & ((1u << mine) - 1))] = chunk[mine];
        kept += __popc(alive);
        __syncthreads();
    }
    return kept;
}

__device__ float to_frame(float value, int pad, float scale, int size) {
    return fminf(fmaxf((value - (float)pad) * scale, 0.0f), (float)size);
}

__device__ Box in_frame(const Box& box, const Job* job) {
    return {to_frame(box.x1, job->left, job->to_frame_x, job->frame_w),
            to_frame(box.y1, job->top, job->to_frame_y, job->frame_h),
            to_frame(box.x2, job->left, job->to_frame_x, job->frame_w),
            to_frame(box.y2, job->top, job->to_frame_y, job->frame_h),
            box.logit,
            box.class_id};
}

// `count` boxes are left of the best `limit` candidates.
__device__ Summary summary_of(const Job* job, int count, int limit, int max_detections) {
    bool truncated = job->overflowed || job->candidates > limit || count > max_detections;
    return {min(count, max_detections), truncated, job->not_finite, job->overflowed};
}

// One block, of a multiple of 32 threads. `summary` and `results` are host memory: written once, never read.
extern "C" __global__ void finish(const Job* job, Box* sorted, int limit, int needs_nms, float iou, int class_blind,
                                  int max_detections, Summary* summary, Box* results) {
    int count = min(job->candidates, limit);
    if (needs_nms) count = suppress(sorted, count, iou, class_blind, max_detections);
    for (int i = threadIdx.x; i < min(count, max_detections); i += blockDim.x) results[i] = in_frame(sorted[i], job);
    if (threadIdx.x == 0) *summary = summary_of(job, count, limit, max_detections);
}
