"""The 64-bit words that a plan's native entry point shares with its caller and its workers.

`int octavo_run(int64_t *frame)` takes a *frame*, which belongs to one run at a time, and returns a
status. After the words below, a frame has the address of each constant, each input and each output.
A kernel's pointer argument is one of the frame's words plus an offset from the table of sizes.
"""

from typing import Any

# What the caller gives: the plan's table, the address of each of its kernels, room for its sizes,
# and the working memory with its length in bytes.
TABLE, CODE, SIZES, ARENA, ARENA_BYTES = range(5)
# The shapes, or 0 if `SIZES` is as an earlier call left it: each input's rank followed by its
# dimensions, and then the same for the plan's settings.
SHAPES, SHAPE_WORDS = range(5, 7)
# The job queue, and whether this run is long enough to use it. Working out the sizes sets that.
QUEUE, SHARED = range(7, 9)
# The address of a word that cancels the run once it is not zero, or 0.
CANCEL = 9
# The run pauses after about this many cycles, so that its caller can notice a signal.
BUDGET = 10
# Where the threads' scratch memory starts, and how far apart it is. The entry point sets these.
SCRATCH, SCRATCH_STRIDE = range(11, 13)
# One more than the step at which a run has stopped and will resume, or 0 to start one.
RESUME = 13
# What a kernel sets when it meets bad data: one of the causes below, the number, and the length
# of the axis that it should index or the count of the categories. The status is then `BAD_INDEX`.
FAILED, BAD_VALUE, BAD_LIMIT = range(14, 17)
OUT_OF_RANGE, UNKNOWN_CATEGORY, ZERO_DIVISOR = range(1, 4)
FRAME_HEADER = 24

# The statuses. With `NEEDS_MEMORY` the sizes are worked out, and among them are the outputs' shapes
# and the bytes that the arena needs. After `HOST_STEP`, the caller does the step before `RESUME`'s.
DONE, PAUSED, HOST_STEP, BAD_INDEX, CANCELLED = range(5)
NEEDS_MEMORY, SHAPES_DO_NOT_FIT, SIZES_OVERFLOW, STEP_TOO_LONG = range(5, 9)

# The job queue, where runs post their steps; `scheduler` says how. Words that different threads
# write are 128 bytes apart, since caches fetch lines in pairs.
LINE = 16
THREADS, YIELD, CLOSED = range(3)
# How many runs are using the queue, and a bit for each channel that one has taken.
ACTIVE, TAKEN = LINE, LINE + 1
QUEUE_HEADER = 2 * LINE
# The channels follow. Each has these lines for every group of threads, the last for each thread.
CHANNELS, GROUP = 16, 4
POST, FINISHED, SHARES = 0, LINE, 2 * LINE
GROUP_WORDS = SHARES + GROUP * LINE
# A post. Its step's tickets come before `END`, which is 0 while the rest is being written.
END, TASKS, TEAM, STEP, FRAME = range(5)
# A thread's own words start with its copy of the post, and then which member of the team it is.
POST_WORDS = MEMBER = 5
# The start and the end of the weights that it prefetches while it waits.
WANTED, WANTED_END = 6, 7

# With less of a step than this to do, a thread would not repay the moving of its data.
CYCLES_PER_THREAD = 3000


def queue_words(threads: Any) -> Any:
    """Return the length of a job queue. It starts as zeros, but for `THREADS` and `YIELD`."""
    return QUEUE_HEADER + (threads + (GROUP - 1)) // GROUP * (CHANNELS * GROUP_WORDS)
