// From logits and distances to final boxes. The CPU twin is runtime/decode.py. The kernels run in this order:
//
//   select_candidates   a key for each cell and class that passes the threshold
//   keep_best           if there are over `max_candidates` keys, the best of them
//   sort_and_decode     a box for each key, best first
//   finish              NMS, and the boxes in the frame's pixels
//
// Counts live in the job, so no launch depends on them and all four can be captured in a graph.

// A candidate. The larger key has the higher logit, or else the lower cell and class. No two are equal, so the order
// of atomics never shows in a result.
typedef unsigned long long Key;

// mailboxes.py reads these two.
struct __align__(8) Box {
    float x1, y1, x2, y2;
    float logit;
    int class_id;
};

struct Summary {
    int count;
    int truncated;
    int not_finite;
    int overflowed;
};

constexpr unsigned SIGN_BIT = 0x80000000u;
constexpr unsigned EXPONENT_BITS = 0x7f800000u;
constexpr int READ_AHEAD = 16;  // logits that a thread loads at once
constexpr int RADIX = 256;      // keep_best's digits are bytes
constexpr int NMS_CHUNK = 32;   // boxes, so that a set of them is the bits of one unsigned

// `index` is cell * classes + class.
__device__ Key key_of(float logit, unsigned index) {
    unsigned bits = __float_as_uint(logit + 0.0f);  // adding zero turns -0 into +0
    bool is_negative = bits >> 31;
    unsigned sortable = is_negative ? ~bits : bits | SIGN_BIT;  // as integers, these are in the order of the floats
    return ((Key)sortable << 32) | ~index;
}

__device__ bool is_finite(float value) { return (__float_as_uint(value) & EXPONENT_BITS) != EXPONENT_BITS; }

// One thread a cell. `logits` is (classes, cells). `keys` has room for every candidate that there can be.
extern "C" __global__ void select_candidates(Job* job, const void* __restrict__ logits, int is_half, int classes,
                                             int cells, float min_logit, int best_class_only, int is_sparse,
                                             Key* __restrict__ keys) {
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= cells) return;
    if (is_sparse && cell == cells - 1) {  // this cell has no box: it holds the best logit that was left out
        job->overflowed = !(load(logits, is_half, cell) <= min_logit);  // written so, NaN counts as passing
        return;
    }
    float best_logit = min_logit;  // it rises only with `best_class_only`
    int best_class = -1;
    for (int first_class = 0; first_class < classes; first_class += READ_AHEAD) {
        float loaded[READ_AHEAD];  // all are read before any is looked at, so that the loads are under way together
#pragma unroll
        for (int i = 0; i < READ_AHEAD; i++) {
            int class_id = first_class + i;
            loaded[i] = class_id < classes ? load(logits, is_half, (long long)class_id * cells + cell) : min_logit;
        }
#pragma unroll
        for (int i = 0; i < READ_AHEAD; i++) {
            float logit = loaded[i];
            if (logit <= best_logit) continue;  // NaN gets past this, and is reported below
            if (!is_finite(logit)) {
                job->not_finite = 1;
            } else if (best_class_only) {
                best_logit = logit;
                best_class = first_class + i;
            } else {
                Key key = key_of(logit, (unsigned)cell * classes + first_class + i);
                keys[atomicAdd(&job->candidate_count, 1)] = key;
            }
        }
    }
    if (best_class >= 0) {
        Key key = key_of(best_logit, (unsigned)cell * classes + best_class);
        keys[atomicAdd(&job->candidate_count, 1)] = key;
    }
}

// One block. It does nothing unless there are over `max_candidates` keys. Then a radix select finds the smallest key
// to keep, one byte at a time from the top, and the keys from that one up are copied to `best_keys`, unsorted.
extern "C" __global__ void keep_best(const Job* job, const Key* keys, int max_candidates, Key* best_keys) {
    __shared__ int histogram[RADIX];
    __shared__ int wanted;  // how many to keep of the keys that match the cutoff so far
    __shared__ int written;
    __shared__ Key cutoff;
    int count = job->candidate_count;
    if (count <= max_candidates) return;
    if (threadIdx.x == 0) {
        cutoff = 0;
        wanted = max_candidates;
        written = 0;
    }
    Key known_bits = 0;  // of the cutoff
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int digit = threadIdx.x; digit < RADIX; digit += blockDim.x) histogram[digit] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            if ((keys[i] & known_bits) == cutoff) atomicAdd(&histogram[(keys[i] >> shift) & (RADIX - 1)], 1);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            int digit = RADIX - 1;
            while (histogram[digit] < wanted) {
                wanted -= histogram[digit];
                digit--;
            }
            cutoff |= (Key)digit << shift;
        }
        __syncthreads();
        known_bits |= (Key)(RADIX - 1) << shift;
    }
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        if (keys[i] >= cutoff) best_keys[atomicAdd(&written, 1)] = keys[i];
    }
}

// One cell's column of the distances, which are (rows, cells).
struct Column {
    const void* distances;
    int is_half;
    int cells;
    int cell;
};

__device__ float row_of(const Column& column, int row) {
    return load(column.distances, column.is_half, (long long)row * column.cells + column.cell);
}

// The order of a box's sides in the distances.
constexpr int LEFT = 0, TOP = 1, RIGHT = 2, BOTTOM = 3;

// In strides: the mean of one side's distribution (DFL). A single bin holds the distance itself.
__device__ float distance_to(const Column& column, int side, int bins) {
    int first_row = side * bins;
    float largest = row_of(column, first_row);
    if (bins == 1) return largest;
    for (int bin = 1; bin < bins; bin++) largest = fmaxf(largest, row_of(column, first_row + bin));
    float total = 0.0f;
    float weighted = 0.0f;
    for (int bin = 0; bin < bins; bin++) {
        float weight = expf(row_of(column, first_row + bin) - largest);
        total += weight;
        weighted += weight * (float)bin;
    }
    return weighted / total;
}

// A cell's centre in strides, and its stride.
struct Cell {
    float x, y, stride;
};

// A head that lists its cells has their column, row and stride in three rows of the distances, from `cell_rows_start`
// on. For other heads that is 0, and the cells are in `grid`, which is (3, cells).
__device__ Cell cell_of(const Column& column, int cell_rows_start, const float* grid) {
    if (cell_rows_start == 0) {
        return {grid[column.cell], grid[column.cells + column.cell], grid[2 * column.cells + column.cell]};
    }
    return {row_of(column, cell_rows_start) + 0.5f,
            row_of(column, cell_rows_start + 1) + 0.5f,
            row_of(column, cell_rows_start + 2)};
}

struct Candidate {
    int cell;
    int class_id;
    int rank;  // the number of better keys, and so its index once sorted
};

// Fills in this thread's candidate. False if it has none.
__device__ bool find_candidate(const Job* job, const Key* all_keys, const Key* best_keys, int max_candidates,
                               int classes, Candidate* candidate) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    int count = min(job->candidate_count, max_candidates);
    if (thread >= count) return false;
    const Key* keys = job->candidate_count > max_candidates ? best_keys : all_keys;
    Key key = keys[thread];
    int rank = 0;
    for (int i = 0; i < count; i++) rank += keys[i] > key;
    unsigned index = ~(unsigned)key;
    candidate->cell = (int)(index / classes);
    candidate->class_id = (int)(index % classes);
    candidate->rank = rank;
    return true;
}

// One thread a candidate. The boxes are in input pixels.
extern "C" __global__ void sort_and_decode(Job* job, const Key* __restrict__ all_keys,
                                           const Key* __restrict__ best_keys, int max_candidates,
                                           const void* __restrict__ logits, int logits_are_half,
                                           const void* __restrict__ distances, int distances_are_half, int bins,
                                           int cell_rows_start, const float* __restrict__ grid, int classes, int cells,
                                           Box* __restrict__ sorted) {
    Candidate candidate;
    if (!find_candidate(job, all_keys, best_keys, max_candidates, classes, &candidate)) return;
    Column column = {distances, distances_are_half, cells, candidate.cell};
    Cell cell = cell_of(column, cell_rows_start, grid);
    Box box;
    box.x1 = (cell.x - distance_to(column, LEFT, bins)) * cell.stride;
    box.y1 = (cell.y - distance_to(column, TOP, bins)) * cell.stride;
    box.x2 = (cell.x + distance_to(column, RIGHT, bins)) * cell.stride;
    box.y2 = (cell.y + distance_to(column, BOTTOM, bins)) * cell.stride;
    box.logit = load(logits, logits_are_half, (long long)candidate.class_id * cells + candidate.cell);
    box.class_id = candidate.class_id;
    if (!(is_finite(box.x1) && is_finite(box.y1) && is_finite(box.x2) && is_finite(box.y2))) job->not_finite = 1;
    sorted[candidate.rank] = box;
}

// Whether NMS lets one of these boxes suppress the other.
__device__ bool overlaps(const Box& a, const Box& b, float iou, int class_blind) {
    if (a.class_id != b.class_id && !class_blind) return false;
    float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1);
    float height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
    float intersection = fmaxf(width, 0.0f) * fmaxf(height, 0.0f);
    float both_areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1);
    return intersection > 0.0f && intersection > iou * (both_areas - intersection);
}

// Greedy NMS by one block, a chunk of boxes at a time. The boxes that are kept move to the front of `boxes`. Returns
// how many there are, or some number over `max_detections` as soon as it passes that.
// Each lane of a warp takes one box of the chunk, and the warps share out the boxes that it is compared with.
__device__ int suppress(Box* boxes, int count, float iou, int class_blind, int max_detections) {
    __shared__ Box chunk[NMS_CHUNK];
    // Each has a bit for each box of the chunk.
    __shared__ unsigned suppressed;
    __shared__ unsigned would_suppress[NMS_CHUNK];  // the later boxes that this one overlaps
    int lane = threadIdx.x % NMS_CHUNK;
    int warp = threadIdx.x / NMS_CHUNK;
    int warps = blockDim.x / NMS_CHUNK;
    int kept = 0;
    for (int start = 0; start < count && kept <= max_detections; start += NMS_CHUNK) {
        // Load the chunk. In a short one, the places with no box count as suppressed.
        int size = min(count - start, NMS_CHUNK);
        if (threadIdx.x == 0) suppressed = size < NMS_CHUNK ? ~0u << size : 0u;
        if (warp == 0 && lane < size) {
            chunk[lane] = boxes[start + lane];
            would_suppress[lane] = 0;
        }
        __syncthreads();

        // Compare each box with those that were kept from earlier chunks, and with the better ones of this chunk.
        if (lane < size) {
            Box box = chunk[lane];
            for (int i = warp; i < kept; i += warps) {
                if (overlaps(boxes[i], box, iou, class_blind)) atomicOr(&suppressed, 1u << lane);
            }
            for (int i = warp; i < lane; i += warps) {
                if (overlaps(chunk[i], box, iou, class_blind)) atomicOr(&would_suppress[i], 1u << lane);
            }
        }
        __syncthreads();

        // The greedy step is serial: only a box that is kept suppresses others.
        if (threadIdx.x == 0) {
            unsigned dropped = suppressed;
            for (int i = 0; i < size; i++) {
                bool is_dropped = (dropped >> i) & 1;
                if (!is_dropped) dropped |= would_suppress[i];
            }
            suppressed = dropped;
        }
        __syncthreads();
        unsigned alive = ~suppressed;

        // Append the chunk's survivors to those that are kept, in order.
        if (warp == 0 && (alive >> lane) & 1) {
            unsigned earlier_lanes = (1u << lane) - 1;
            boxes[kept + __popc(alive & earlier_lanes)] = chunk[lane];
        }
        kept += __popc(alive);
        __syncthreads();
    }
    return kept;
}

// One coordinate from input pixels to frame pixels, clipped to the frame.
__device__ float to_frame(float value, int pad, float scale, int frame_side) {
    return fminf(fmaxf((value - (float)pad) * scale, 0.0f), (float)frame_side);
}

__device__ Box box_to_frame(const Box& box, const Job* job) {
    return {to_frame(box.x1, job->pad_left, job->to_frame_scale_x, job->frame_w),
            to_frame(box.y1, job->pad_top, job->to_frame_scale_y, job->frame_h),
            to_frame(box.x2, job->pad_left, job->to_frame_scale_x, job->frame_w),
            to_frame(box.y2, job->pad_top, job->to_frame_scale_y, job->frame_h),
            box.logit,
            box.class_id};
}

// `count` is the number of boxes that NMS left.
__device__ Summary summary_of(const Job* job, int count, int max_candidates, int max_detections) {
    bool truncated = job->overflowed || job->candidate_count > max_candidates || count > max_detections;
    Summary summary;
    summary.count = min(count, max_detections);
    summary.truncated = truncated;
    summary.not_finite = job->not_finite;
    summary.overflowed = job->overflowed;
    return summary;
}

// One block, of a multiple of NMS_CHUNK threads. `summary` and `results` are host memory: written once, never read.
extern "C" __global__ void finish(const Job* job, Box* sorted, int max_candidates, int needs_nms, float iou,
                                  int class_blind, int max_detections, Summary* summary, Box* results) {
    int count = min(job->candidate_count, max_candidates);
    if (needs_nms) count = suppress(sorted, count, iou, class_blind, max_detections);
    for (int i = threadIdx.x; i < min(count, max_detections); i += blockDim.x) {
        results[i] = box_to_frame(sorted[i], job);
    }
    if (threadIdx.x == 0) *summary = summary_of(job, count, max_candidates, max_detections);
}
