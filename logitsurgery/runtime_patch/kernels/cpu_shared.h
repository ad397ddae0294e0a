/* What the stages share that does not depend on the instruction set: constants, types and memory layout. */
#define INLINE static inline __attribute__((always_inline))

enum {
    TILE = 64,            /* Rows whose bits lie together in the first plane. */
    BLOCK = 2048,         /* Rows that a thread takes at a time. */
    SUMMED = 32,          /* Columns whose table entries are added up in one byte. */
    STATES_AT_ONCE = 4,   /* The most states whose sums fit in AVX2's registers. */
    FETCHED_AHEAD = 8192, /* The prefetch distance in the first plane, in bytes. */
    NEAR = 2,             /* While one row is rescored, the row this far down the list is prefetched. */
    FAR = 12,             /* The prefetch distance in the second plane, in listed rows. */
    LISTED = 192,         /* A search tightens about this many bounds at a time. */
    MOST_LISTED = LISTED + TILE,
    FEW_GROUPS = 32,
    NO_NOISE = -1
};

/* GCC would reorder a run of additions into a tree, whose terms don't fit in the registers. */
#if defined(__x86_64__)
#define KEEP_IN_ORDER(sum) __asm__("" : "+v"(sum))
#else
#define KEEP_IN_ORDER(sum) __asm__("" : "+w"(sum))
#endif

INLINE int64_t take_task(Job *job) { return __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED); }

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t width_of(int64_t dtype) { return dtype == FLOAT32 ? 4 : 2; }

/* A logit after the scale and the soft cap, without rounding. */
static double final_logit(const Job *job, double logit) {
    double scaled = logit * job->logit_scale;
    return job->cap ? tanh(scaled / job->cap) * job->cap : scaled;
}

/* The logit below which a row can't come within `gap` of `kth`, as a final logit, nor tie with a row that does. */
static float threshold_below(const Job *job, float kth, double gap) {
    double final = final_logit(job, kth) - gap;
    double lowered = final - job->rounding * fabs(final);
    if (job->cap) lowered = atanh(fmax(lowered / job->cap, -1)) * job->cap;
    return lowered / job->logit_scale;
}

INLINE float from_bfloat16(uint32_t bits) {
    float value;
    bits <<= 16;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A state's workspace holds its summary, its tables, its codes and the first plane's sums, in that order. */
INLINE int64_t eighth_of(int64_t size) { return (size / 8 + 63) / 64 * 64; }

INLINE int64_t workspace_bytes(int64_t padded, int64_t size) {
    return SUMMARY_BYTES + 4 * size + 8 * eighth_of(size) + 2 * padded;
}

INLINE Summary *summary_of(const Job *job, int64_t state) {
    return (Summary *)((char *)job->workspace + state * workspace_bytes(job->padded, job->rest_size));
}

/* [D / 4, 16] */
INLINE uint8_t *tables_of(const Job *job, int64_t state) { return (uint8_t *)summary_of(job, state) + SUMMARY_BYTES; }

/* [8, eighth_of(D)] each eighth of the state's codes, padded with zeros. */
INLINE int8_t *codes_of(const Job *job, int64_t state) { return (int8_t *)tables_of(job, state) + 4 * job->rest_size; }

/* [N] */
INLINE uint16_t *sums_of(const Job *job, int64_t state) {
    return (uint16_t *)(codes_of(job, state) + 8 * eighth_of(job->rest_size));
}

/* What reading the second plane needs of a job and of one state. A loop keeps a copy, which no store can change. */
typedef struct {
    const uint8_t *rows, *end;
    int64_t size, stride; /* The bytes of a row's bits, and the distance between two eighths of the codes. */
    const int8_t *codes;
    const uint16_t *sums;
    float step, middle, half_sum;
} SecondPlane;

INLINE SecondPlane second_plane_of(const Job *job, int64_t state) {
    const Summary *summary = summary_of(job, state);
    int64_t size = job->rest_size / 8;
    return (SecondPlane){job->second_plane, job->second_plane + job->padded * (size + SECOND_TERMS), size,
                         eighth_of(job->rest_size), codes_of(job, state), sums_of(job, state),
                         summary->step, summary->middle, summary->half_sum};
}

INLINE const uint8_t *bytes_of(SecondPlane plane, int64_t row) {
    return plane.rows + row * (plane.size + SECOND_TERMS);
}

INLINE void fetch_row(SecondPlane plane, int64_t row) {
    const uint8_t *bytes = bytes_of(plane, row), *last = bytes + plane.size + SECOND_TERMS - 1;
    for (; bytes < last; bytes += 64) __builtin_prefetch(bytes);
    __builtin_prefetch(last);
}

/* [V], or null if the state has no mask, bias or penalty. */
INLINE const float *probe_of(const Job *job, int64_t state) {
    int64_t row = job->samplings[state].probe_row;
    return row < 0 ? 0 : job->probe + row * job->probe_stride;
}

INLINE int has_spare_threads(const Job *job) { return job->batch < job->threads; }

/* A row's margin is its error in steps, times its scale, times `rest`; plus its lead scale times `lead`. */
typedef struct {
    float rest, lead;
} Margins;

/* The lead's rounding is not random. Its worst case is 2 * lead_scale * |lead|, which six sigmas are made to cover. */
INLINE Margins margins_of(const Job *job, int64_t state) {
    const Summary *summary = summary_of(job, state);
    return (Margins){job->sigmas * summary->length / ERROR_STEPS, job->sigmas * summary->lead_length / 3};
}

/* What the second plane adds to the estimate and to the bound of each row in a list. */
typedef struct {
    float of_estimate[BLOCK], of_bound[BLOCK];
} Changes;

typedef struct {
    float value;
    int32_t row;
} Seed;

/* Insert into a list that is sorted best first, and holds at most `room`. Returns its new length. */
static int64_t insert_seed(Seed *list, int64_t length, int64_t room, Seed seed) {
    int64_t place = length < room ? length++ : length - 1;
    for (; place > 0 && list[place - 1].value < seed.value; place--) list[place] = list[place - 1];
    list[place] = seed;
    return length;
}

/* A token whose logit is exact. */
typedef struct {
    float logit;
    int32_t row;
    float mass; /* Its probability, relative to the best token's. */
} Exact;

/* The rows that a search is after: those whose bound reaches `floor`, and whose key reaches `key`. */
typedef struct {
    float floor, key;
    int is_of_score; /* If not, a row's lift is taken to be 0. */
} Goal;

/* A banned token's bound is -inf, and meets no goal. */
INLINE Goal goal_of(int is_of_score, float least_value) {
    float value = fmaxf(least_value, -FLT_MAX);
    return is_of_score ? (Goal){-FLT_MAX, value, 1} : (Goal){value, -FLT_MAX, 0};
}

INLINE int may_meet(Goal goal, float bound, float lift) { return (bound >= goal.floor) & (bound + lift >= goal.key); }

/* What one stage passes to the next about a state. */
typedef struct Slot {
    float threshold; /* This field and the next two are for `certify`. */
    int is_zero, is_finite;
    int32_t seeds[2]; /* For `draw`. In `seeds` and `goals`, [0] is for the best logit and [1] for the best score. */
    Goal goals[2];
} Slot;

/* What `draw` knows of one state's logits so far. All logits here are after scale, cap, masks and penalties. */
typedef struct {
    const Job *job;
    int64_t state;
    Sampling sampling;
    const float *probe; /* [V], or null. */
    float *bounds;      /* [N] an upper bound on each logit. It is -inf for a token that is banned or in `exact`. */
    float *uncapped;    /* [N] the first plane's bounds before the soft cap, or null if there is no cap. */
    float *highest, *highest_keys; /* [N / TILE, LANES]. `highest_keys` is null if there are no keys. */
    uint64_t *refined;             /* [N / TILE] one bit for each row whose bound is from both planes. */
    Margins margins;
    Exact *exact;
    int64_t count;    /* The length of `exact`. */
    int64_t weighed;  /* The number of entries of `exact` whose mass is set. */
    int64_t rescored; /* Rows rescored. An edited token is exact without rescoring. */
    Seed *top;        /* The best `top_k` of `exact`, best first. */
    int64_t top_count;
    Exact best;
    float depth;   /* Every token whose bound reaches this value is in `exact`. */
    float stride;  /* The amount by which `depth` is lowered next. */
    uint64_t key;  /* The part of the noise's hash that all tokens share. */
    int is_broken; /* Some logit is NaN or +inf. */
} Search;

INLINE int is_edited(const Search *search, int64_t row) { return search->probe && search->probe[row] != PROBE; }

/* Roughly how far the first plane's bound lies above a row's final logit. */
INLINE float first_margin_of(const Search *search, int64_t row) {
    const Job *job = search->job;
    return job->error[row] * from_bfloat16(job->scale[row]) * search->margins.rest * job->logit_scale;
}
