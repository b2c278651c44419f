// The calls of CANN's runtime that matter to us; build.py adds the rest as no-ops. Each stream runs on a thread of its
// own and lags at random, so that whatever forgets to wait reads the wrong thing.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum {
    kNotSubscribed = 107015,
    kSyncInCapture = 107027,
    kCopyInCapture = 107030,
    kNoMemory = 207001,
    kStreamFailed = 507011,
    kExternalEvent = 0x20,
    kPage = 4096,
};

typedef enum { COPY, CALLBACK, KERNEL, WRITE, WAIT, GROUP, UPDATE } Kind;

typedef struct {
    int is_external;
    long recorded, reached;  // an external event is only set (reached is 1) or not
} Event;

typedef struct Task {
    Kind kind;
    void (*function)(void*);
    void *argument, *target;  // the target is a destination, a word to write or wait for, or a group's task
    long number;              // of bytes, or for that word
    struct Task* next;
} Task;

typedef struct {
    Task *first, *last;
} List;

typedef struct {
    List queue;  // a task stays first while it runs
    int is_started, syncing;
    pthread_t subscriber;
    List* capture;
    Task *group, *updated;
} Stream;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Stream streams[256];
static int stream_count = 1, captures, failed;
static Task* report;  // a callback that waits for the subscribed thread
static size_t allocated;
long standin_syncs, standin_replays, standin_callbacks;

#define LOCKED for (int once = !pthread_mutex_lock(&mutex); once; once = pthread_mutex_unlock(&mutex))

static Stream* or_default(Stream* stream) { return stream ? stream : streams; }

static void append(List* list, Task task) {
    Task* copy = memcpy(malloc(sizeof task), &task, sizeof task);
    copy->next = NULL;
    list->last = *(list->first ? &list->last->next : &list->first) = copy;
}

// The host waits for this stream, and no other has anything left that could wake it.
static int is_deadlocked(const Stream* stream) {
    for (int i = 0; i < stream_count; ++i)
        if (streams + i != stream && streams[i].queue.first) return 0;
    return stream->syncing;
}

// Called with the mutex held.
static void run(Stream* stream, Task* task) {
    long* word = task->target;
    if (task->kind == GROUP) task = task->target;
    if (task->kind == COPY || task->kind == KERNEL) {
        const Task copy = *task;
        pthread_mutex_unlock(&mutex);
        if (copy.kind == COPY) memmove(copy.target, copy.argument, copy.number);
        if (copy.kind == KERNEL) copy.function(copy.argument);
        pthread_mutex_lock(&mutex);
    }
    if (task->kind == CALLBACK) {
        report = task;
        pthread_cond_broadcast(&changed);
        while (report) pthread_cond_wait(&changed, &mutex);
    }
    if (task->kind == WRITE) *word = task->number;
    if (task->kind == UPDATE) ((Task*)task->target)->argument = task->argument;
    while (task->kind == WAIT && *word < task->number && !failed) {
        if (is_deadlocked(stream)) {
            failed = fprintf(stderr, "stand-in: a card would hang here, on an event that nobody will record\n");
            break;
        }
        pthread_cond_wait(&changed, &mutex);
    }
}

static void* serve(void* erased) {
    Stream* stream = erased;
    unsigned seed = stream - streams;
    for (int was_idle = 1;;) {
        const int dice = rand_r(&seed);
        if (was_idle || dice % 16 == 0) usleep(dice / 16 % (was_idle ? 1500 : 300));
        LOCKED {
            if ((was_idle = !stream->queue.first))
                while (!stream->queue.first) pthread_cond_wait(&changed, &mutex);
            else {
                Task* task = stream->queue.first;
                run(stream, task);
                stream->queue.first = task->next;
                free(task);
                pthread_cond_broadcast(&changed);
            }
        }
    }
    return NULL;
}

static int push(Stream* stream, Task task) {
    stream = or_default(stream);
    LOCKED {
        pthread_t thread;
        if (!stream->is_started++) pthread_create(&thread, NULL, serve, stream);
        append(stream->capture ? stream->capture : &stream->queue, task);
        pthread_cond_broadcast(&changed);
    }
    return 0;
}

// For kernels.py. Returns whether a graph has kept the call.
int standin_launch(void (*function)(void*), void* argument, Stream* stream) {
    stream = or_default(stream);
    Task task = {KERNEL, function, argument};
    if (stream->group) {
        *stream->group = task;
        task = (Task){GROUP, .target = stream->group};
    } else if (stream->updated) {
        task = (Task){UPDATE, .argument = argument, .target = stream->updated};
    }
    push(stream, task);
    return stream->capture || stream->updated;
}

void standin_fail(void) { failed = 1; }

// Streams

int aclrtCreateStream(Stream** stream) { return *stream = streams + stream_count++, 0; }
int aclrtCreateStreamWithConfig(Stream** stream) { return aclrtCreateStream(stream); }
int aclrtStreamQuery(Stream* stream, int* status) { return *status = or_default(stream)->queue.first != NULL, 0; }

static int drain(Stream* first, Stream* last) {
    if (captures) return kSyncInCapture;
    int code = 0;
    LOCKED {
        ++standin_syncs;
        for (Stream* stream = first; stream <= last; ++stream) {
            ++stream->syncing;
            pthread_cond_broadcast(&changed);
            while (stream->queue.first) pthread_cond_wait(&changed, &mutex);
            --stream->syncing;
        }
        code = failed ? kStreamFailed : 0;
    }
    return code;
}

int aclrtSynchronizeStream(Stream* stream) { return drain(or_default(stream), or_default(stream)); }
int aclrtSynchronizeStreamWithTimeout(Stream* stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDevice(void) { return drain(streams, streams + stream_count - 1); }
int aclrtSynchronizeDeviceWithTimeout(void) { return aclrtSynchronizeDevice(); }

// Events

int aclrtCreateEventWithFlag(Event** event, uint32_t flags) {
    *event = calloc(1, sizeof(Event));
    (*event)->is_external = flags & kExternalEvent;
    return 0;
}
int aclrtCreateEventExWithFlag(Event** event, uint32_t flags) { return aclrtCreateEventWithFlag(event, flags); }
int aclrtValueWrite(long* word, uint64_t value, uint32_t flags, Stream* stream) {
    return push(stream, (Task){WRITE, .target = word, .number = value});
}
int aclrtValueWait(long* word, uint64_t value, uint32_t flags, Stream* stream) {
    return push(stream, (Task){WAIT, .target = word, .number = value});
}
int aclrtRecordEvent(Event* event, Stream* stream) {
    return aclrtValueWrite(&event->reached, event->is_external ? 1 : ++event->recorded, 0, stream);
}
int aclrtStreamWaitEvent(Stream* stream, Event* event) {
    return aclrtValueWait(&event->reached, event->is_external ? 1 : event->recorded, 0, stream);
}
int aclrtResetEvent(Event* event, Stream* stream) { return aclrtValueWrite(&event->reached, 0, 0, stream); }
int aclrtQueryEventStatus(Event* event, int* status) { return *status = event->reached >= event->recorded, 0; }
int aclrtSynchronizeEvent(Event* event) {
    LOCKED {
        ++standin_syncs;
        while (event->reached < event->recorded) pthread_cond_wait(&changed, &mutex);
    }
    return 0;
}

// Callbacks: the stream stops until its subscribed thread has run the function.

int aclrtSubscribeReport(uint64_t thread, Stream* stream) { return or_default(stream)->subscriber = thread, 0; }

int aclrtUnSubscribeReport(uint64_t thread, Stream* stream) { return or_default(stream)->subscriber = 0, 0; }

int aclrtLaunchCallback(void (*function)(void*), void* argument, int blocks, Stream* stream) {
    const pthread_t subscriber = or_default(stream)->subscriber;
    if (!subscriber || !blocks) return kNotSubscribed;
    return push(stream, (Task){CALLBACK, function, argument, .number = subscriber});
}

int aclrtProcessReport(int timeout_ms) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_nsec += timeout_ms * 1000000L;
    end.tv_sec += end.tv_nsec / 1000000000, end.tv_nsec %= 1000000000;
    Task* task = NULL;
    LOCKED {
        do task = report && (pthread_t)report->number == pthread_self() ? report : NULL;
        while (!task && !pthread_cond_timedwait(&changed, &mutex, &end));
    }
    if (!task) return 107012;
    task->function(task->argument);
    LOCKED {
        ++standin_callbacks;
        report = NULL;
        pthread_cond_broadcast(&changed);
    }
    return 0;
}

// Graphs

int aclmdlRICaptureBegin(Stream* stream) { return stream->capture = calloc(1, sizeof(List)), ++captures, 0; }
int aclmdlRICaptureEnd(Stream* stream, List** graph) {
    return *graph = stream->capture, stream->capture = NULL, --captures, 0;
}
int aclmdlRICaptureGetInfo(Stream* stream, int* status, List** graph) {
    if (graph) *graph = or_default(stream)->capture;
    return *status = or_default(stream)->capture != NULL, 0;
}
int aclmdlRIGetId(List* graph, uint32_t* id) { return *id = (uintptr_t)graph >> 4, 0; }
int aclmdlRICaptureTaskGrpBegin(Stream* stream) { return stream->group = calloc(1, sizeof(Task)), 0; }
int aclmdlRICaptureTaskGrpEnd(Stream* stream, Task** group) { return *group = stream->group, stream->group = NULL, 0; }
int aclmdlRICaptureTaskUpdateBegin(Stream* stream, Task* group) { return stream->updated = group, 0; }
int aclmdlRICaptureTaskUpdateEnd(Stream* stream) { return stream->updated = NULL, 0; }
int aclmdlRIExecuteAsync(List* graph, Stream* stream) {
    ++standin_replays;
    for (Task* task = graph->first; task; task = task->next) push(stream, *task);
    return 0;
}

// Memory. Each allocation has its size in a page before it.

static size_t card_bytes(void) { return (getenv("STANDIN_GB") ? atof(getenv("STANDIN_GB")) : 64) * 1e9; }

static int map(void** memory, size_t bytes, int is_device) {
    if (is_device && allocated + bytes > card_bytes()) return kNoMemory;
    size_t* base =
        mmap(NULL, bytes + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return kNoMemory;
    *base = bytes;
    *memory = (char*)base + kPage;
    allocated += is_device * bytes;
    if (bytes <= 32 << 20) memset(*memory, 0xff, bytes);  // NaN, for whoever reads before writing
    return 0;
}

static size_t unmap(void* memory) {
    size_t *base = (size_t*)((char*)memory - kPage), bytes = *base;
    return munmap(base, bytes + kPage), bytes;
}

int aclrtMalloc(void** memory, size_t bytes) { return map(memory, bytes, 1); }
int aclrtMallocAlign32(void** memory, size_t bytes) { return map(memory, bytes, 1); }
int aclrtMallocHost(void** memory, size_t bytes) { return captures ? kSyncInCapture : map(memory, bytes, 0); }
int aclrtMallocHostWithCfg(void** memory, size_t bytes) { return aclrtMallocHost(memory, bytes); }
int aclrtFree(void* memory) { return allocated -= unmap(memory), 0; }
int aclrtFreeHost(void* memory) { return unmap(memory), 0; }

// Expandable segments: addresses are reserved first, and handles of memory are mapped there later.
int aclrtReserveMemAddress(void** memory, size_t bytes) {
    *memory = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *memory == MAP_FAILED ? kNoMemory : 0;
}
int aclrtMallocPhysical(size_t** handle, size_t bytes) {
    if (allocated + bytes > card_bytes()) return kNoMemory;
    *handle = malloc(sizeof(size_t));
    return allocated += **handle = bytes, 0;
}
int aclrtFreePhysical(size_t* handle) { return allocated -= *handle, free(handle), 0; }
int aclrtMapMem(void* memory, size_t bytes) {
    mprotect(memory, bytes, PROT_READ | PROT_WRITE);
    if (allocated < 256 << 20) memset(memory, 0xff, bytes);
    return 0;
}

int aclrtGetMemInfo(int kind, size_t* spare, size_t* total) { return *spare = (*total = card_bytes()) - allocated, 0; }

int aclrtMemset(void* memory, size_t room, int value, size_t bytes) { return memset(memory, value, bytes), 0; }
int aclrtMemcpy(void* to, size_t room, void* from, size_t bytes) {
    return captures ? kCopyInCapture : (memmove(to, from, bytes), 0);
}
int aclrtMemcpyAsync(void* to, size_t room, void* from, size_t bytes, int kind, Stream* stream) {
    return push(stream, (Task){COPY, .argument = from, .target = to, .number = bytes});
}

// What the machine says of itself

static const char* setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

const char* aclrtGetSocName(void) { return setting("STANDIN_SOC", "Ascend910B4"); }
const char* aclGetRecentErrMsg(void) { return ""; }
int aclrtGetDeviceCount(uint32_t* count) { return *count = atoi(setting("STANDIN_CARDS", "1")), 0; }
static int card;
int aclrtSetDevice(int device) { return card = device, 0; }
int aclrtGetDevice(int* device) { return *device = card, 0; }
int aclrtGetCurrentContext(void** context) { return *context = streams, 0; }
int aclsysGetCANNVersion(int package, char* version) { return strcpy(version, setting("STANDIN_CANN", "8.5.0")), 0; }
int aclsysGetVersionStr(char* package, char* version) {
    return strcpy(version, strcmp(package, "driver") ? setting("STANDIN_CANN", "8.5.0") : "25.5.0"), 0;
}
int aclGetCompileoptSize(void) { return 8; }
int aclGetCompileopt(int option, char* value) { return strcpy(value, "disable"), 0; }
