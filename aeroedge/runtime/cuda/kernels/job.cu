// All that changes from frame to frame. A CUDA graph freezes its kernels' arguments, so they read this instead.
// job.py writes it, and has the same fields by name. The kernels include no header, so NVRTC needs no toolkit.

// One colour channel of a frame, in any packed or planar layout.
struct Channel {
    const unsigned char* data;  // its top left sample
    int row_step;               // in bytes; may be negative
    int pixel_step;             // likewise
};

struct Job {
    Channel channels[3];  // R, G, B or Y, U, V

    // The letterbox: the frame is resized to the content's size, and placed in the input after the padding.
    int frame_h, frame_w;    // of the first channel
    int chroma_h, chroma_w;  // of the second and third channels
    int content_h, content_w;
    int pad_top, pad_left;
    float to_frame_scale_x, to_frame_scale_y;  // frame pixels for each input pixel

    // For each of the network's channels.
    int color_matrix[3][4];  // three weights for the frame's channels, then an offset, in 1024ths
    float gain[3], bias[3];  // input = level * gain + bias
    float pad_value[3];      // the input outside the content

    // Written by the kernels. The upload of the next job resets them.
    int candidate_count;  // all that pass the threshold, which may be more than are decoded
    int not_finite;       // the network gave NaN or infinity
    int overflowed;       // a sparse head left out a cell that passes the threshold
};
