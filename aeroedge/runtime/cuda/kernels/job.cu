// All that changes from frame to frame. A CUDA graph freezes its kernels' arguments, so they read this instead.
// job.py writes it; the two must agree field by field. The kernels include no header, so NVRTC needs no toolkit.

struct Channel {
    const unsigned char* data;
    int row_step, pixel_step;  // in bytes; either may be negative
};

struct Job {
    Channel channels[3];  // R, G, B or Y, U, V
    int frame_h, frame_w;
    int chroma_h, chroma_w;  // of the second and third channels
    int content_h, content_w, top, left;
    float to_frame_x, to_frame_y;
    int matrix[3][4];  // from the channels to the network's, in 1024ths
    float gain[3], bias[3], pad[3];
    int candidates, not_finite, overflowed;  // written by the kernels; the upload of the next job resets them
};
