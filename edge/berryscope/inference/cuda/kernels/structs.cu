// Structs shared by the host and the kernels. structs.py has the same layouts.
// The constants that no file here defines come from the model's manifest, through compiler.py.

struct Tile {
    int x, y, width, height;
    float valid_left, valid_top, valid_right, valid_bottom;
    float min_size, max_size;
    float factor;
    unsigned first_anchor;  // index over the whole image, to rank boxes of equal logit
};

struct Batch {
    Tile tiles[MAX_BATCH];
};

struct alignas(16) Tables {
    float luminance[3][256];  // each channel's contribution to linear luminance, after white balance
    unsigned char balanced[3][256];
};

struct alignas(16) Box {
    float left, top, right, bottom;
};

struct Candidate {
    Box box;
    float logit;
    unsigned order;  // the anchor's index; after NMS, the box's rank
    int label;
    float score;
};

struct Counters {
    unsigned candidates, tickets, detections;
};
