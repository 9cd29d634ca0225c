/* Running a job's tasks on the threads of torch's own pool. */
#include <pthread.h>
#include <stdlib.h>

#define CACHE_LINE 64
/* Waking another thread costs about as much as this many multiplications. */
#define MIN_PARALLEL_WORK 32768
/* A waiting thread sleeps after this many turns, or about 50 microseconds. If it spun for longer on
 * a busy machine, it would keep the thread that it waits for from running. */
#define SPINS 2000

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_SEQ_CST)

typedef void (*Task)(const void *job, int64_t index, void *scratch);

/* The weights that a thread's first task of a product begins with: `count` runs of `left` bytes,
 * `gap` apart. */
typedef struct {
    const ts_step *products;
    const char *next;
    int64_t count, gap, left;
} Streams;

TARGET static Streams first_streams(const ts_step *products, int64_t task, int64_t threads);

/* The threads of one call. The first to arrive leads: it runs the call, and offers each job's tasks
 * to the others. It waits only for tasks that have been taken, never for a thread as such. So a
 * thread that the system has put aside holds nothing up, unless it is in the middle of a task. */
typedef struct Team {
    _Alignas(CACHE_LINE) int64_t untaken;
    Task task;
    const void *job;
    int64_t count, scratch_bytes;
    uint64_t claimed;        /* a bit for each of the job's first tasks that has been taken */
    const ts_step *upcoming; /* the next product of a pass, or null */
    _Alignas(CACHE_LINE) Streams leaders_streams;
    _Alignas(CACHE_LINE) int64_t unfinished;
    _Alignas(CACHE_LINE) int64_t threads, arrived, sleepers;
    bool is_over, has_memory;
    ts_scratch *scratch;
    void (*lead)(const void *call, struct Team *team);
    const void *call;
    pthread_mutex_t lock;
    pthread_cond_t news;
} Team;

/* Returns the scratch memory for that `use`, with room for `bytes`, or null if there is none. Its
 * contents are lost if it has to grow. */
TARGET static void *reserve(Team *team, int use, int64_t bytes) {
    ts_scratch *scratch = team->scratch;
    if (bytes >= scratch->sizes[use]) {
        const int64_t size = rounded_up(bytes + 1, CACHE_LINE);
        free(scratch->blocks[use]);
        scratch->blocks[use] = aligned_alloc(CACHE_LINE, size);
        scratch->sizes[use] = scratch->blocks[use] ? size : 0;
    }
    team->has_memory &= scratch->blocks[use] != 0;
    return team->has_memory ? scratch->blocks[use] : 0;
}

INLINE void announce(Team *team) {
    if (!LOAD(team->sleepers)) return;
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&team->news);
    pthread_mutex_unlock(&team->lock);
}

INLINE bool has_news(Team *team, bool leads) {
    return leads ? !LOAD(team->unfinished) : LOAD(team->untaken) || LOAD(team->is_over);
}

/* Memory would be idle while threads wait, so they read a little of the next product's weights into
 * their caches. Loads proved faster for this than prefetches. Returns whether any were left. */
INLINE bool read_ahead(Team *team, int64_t thread, Streams *streams) {
    const ts_step *upcoming = LOAD(team->upcoming);
    if (!upcoming) return false;
    if (upcoming != streams->products) *streams = first_streams(upcoming, thread, team->threads);
    if (streams->left < 2 * CACHE_LINE) return false;
    for (int line = 0; line < 2; line++, streams->next += CACHE_LINE, streams->left -= CACHE_LINE)
        for (int64_t c = 0; c < streams->count; c++)
            (void)*(const volatile char *)(streams->next + c * streams->gap);
    return true;
}

TARGET static void await_news(Team *team, int64_t thread, Streams *streams) {
    const bool leads = thread == 0;
    for (int turn = 0; turn < SPINS; turn++) {
        if (has_news(team, leads)) return;
        if (!read_ahead(team, thread, streams)) _mm_pause();
    }
    pthread_mutex_lock(&team->lock);
    ADD(team->sleepers, 1);
    while (!has_news(team, leads)) pthread_cond_wait(&team->news, &team->lock);
    ADD(team->sleepers, -1);
    pthread_mutex_unlock(&team->lock);
}

/* Returns the index of the `turn`-th task to be taken. The first few go to the threads of the same
 * index where they can, since those have read ahead for them. */
INLINE int64_t claim(Team *team, int64_t turn, int64_t thread) {
    const int64_t first = MIN(64, MIN(team->threads, team->count));
    if (turn >= first) return turn;
    for (int64_t index = thread < first ? thread : 0;; index = (index + 1) % first)
        if (!(__sync_fetch_and_or(&team->claimed, 1ull << index) >> index & 1)) return index;
}

/* A job's description is read only after one of its tasks is taken, as it cannot change then. */
TARGET static void take_tasks(Team *team, int64_t thread) {
    for (int64_t left = LOAD(team->untaken); left; left = LOAD(team->untaken)) {
        if (!__sync_bool_compare_and_swap(&team->untaken, left, left - 1)) continue;
        char *scratch = team->scratch->blocks[TS_FOR_TASKS] + thread * team->scratch_bytes;
        team->task(team->job, claim(team, team->count - left, thread), scratch);
        if (ADD(team->unfinished, -1) == 1 && thread) announce(team);
    }
}

/* Runs `count` tasks, with `scratch_bytes` of scratch memory for each thread. */
TARGET static void run_tasks(Team *team, Task task, const void *job, int64_t count,
                             int64_t scratch_bytes, double multiplications) {
    const bool is_shared = count > 1 && team->threads > 1 && multiplications >= MIN_PARALLEL_WORK;
    scratch_bytes = rounded_up(scratch_bytes, CACHE_LINE);
    void *scratch = reserve(team, TS_FOR_TASKS, (is_shared ? team->threads : 1) * scratch_bytes);
    if (!scratch) return;
    if (!is_shared) {
        for (int64_t index = 0; index < count; index++) task(job, index, scratch);
        return;
    }
    team->task = task, team->job = job, team->scratch_bytes = scratch_bytes;
    team->count = team->unfinished = count;
    team->claimed = 0;
    STORE(team->untaken, count);
    announce(team);
    take_tasks(team, 0);
    await_news(team, 0, &team->leaders_streams);
}

TARGET static void join_team(void *shared) {
    Team *team = shared;
    const int64_t thread = ADD(team->arrived, 1);
    if (thread == 0) {
        team->lead(team->call, team);
        STORE(team->is_over, true);
        announce(team);
    }
    Streams streams = {0};
    while (!LOAD(team->is_over)) {
        take_tasks(team, thread);
        await_news(team, thread, &streams);
    }
}

/* Runs `lead` in one parallel region. Returns false if it ran out of memory. Without `scratch`, the
 * memory is allocated for this call alone. */
TARGET static bool run_team(void (*lead)(const void *, Team *), const void *call,
                            ts_threads threads, ts_scratch *scratch, double multiplications) {
    ts_scratch own = {0};
    Team team = {.has_memory = true, .scratch = scratch ? scratch : &own, .lead = lead,
                 .call = call, .lock = PTHREAD_MUTEX_INITIALIZER, .news = PTHREAD_COND_INITIALIZER};
    team.threads = threads.parallel && multiplications >= MIN_PARALLEL_WORK ? threads.count : 1;
    if (team.threads > 1) threads.parallel(join_team, &team, (unsigned)team.threads, 0);
    else lead(call, &team);
    ts_free_scratch(&own);
    return team.has_memory;
}
