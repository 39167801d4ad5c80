"""The native code that shares a step's tasks among threads.

A run takes a *channel* of the job queue, and the workers divide themselves among the channels that
are taken. The run posts each step to a *team*, itself and as many of its workers as the step can
use. Each member has an equal share of the tasks. It works through its own and then takes what is
left of a few others'. If the step drags on, the poster takes what is left of all, so a step never
waits for a worker that has not started.

The tasks of a channel's steps are numbered on from each other, as *tickets*. A share is one word,
the ticket after the last one claimed from it, so a post need not touch it. A thread that is late
finds no ticket of its step left, and a step cannot end while a claimed task is unreported.

Members form groups of `GROUP`. A group has one line that the step is posted in and one that counts
finished tasks, so that no line has more than that many threads waiting for it.
"""

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import I32, I64, U8, Index, Vec
from octavo.runtime import frame as f
from octavo.runtime import table as t

# A thread's further words. `_NUMBER` picks its scratch memory. It is now claiming tickets from
# `_NEXT` to `_STOP`, from the share of the member `_DISTANCE` after itself, whose last known word
# is `_SEEN`. The distance doubles each time, unless `_SWEEPS` is set.
_CHANNEL, _NUMBER, _DISTANCE, _SWEEPS, _SHARE, _SEEN, _NEXT, _STOP = range(f.WANTED_END + 1, 16)
# The tasks that it has claimed in this step, and for a poster, what those and the workers' counts
# of finished tasks will add up to. The counts only grow, so they need no clearing.
_CLAIMED, _EXPECTED = range(16, 18)
_THREAD_WORDS = 18

# A poster waits for some microseconds before it polls every share.
_POLLS_BEFORE_SWEEP = 100
# A waiting thread spins for some tens of microseconds, and then lets others use its core between
# polls. Once no run is active it goes to sleep after about a millisecond.
_SPINS, _POLLS_BEFORE_SLEEP = 2000, 3000
# It prefetches this many cache lines between polls, about as many as memory delivers meanwhile.
_LINES_PER_POLL = 16


def emit_claim(b: Builder) -> None:
    """claim(thread) gives a task, or -1 if none is left."""
    thread = Pointer.at(b.arguments[0], I64)
    with b.when(thread[f.TEAM].equals(1)):
        thread[_NEXT] = task = thread[_NEXT] + 1
        b.ret((task < thread[f.TASKS]).select(task, -1))
    channel, is_poster = Pointer.at(thread[_CHANNEL], I64), thread[_NUMBER].equals(0)
    with b.loop():
        seen, distance = thread[_SEEN], thread[_DISTANCE]
        ticket = seen.at_least(thread[_NEXT])
        further = distance + thread[_SWEEPS].differs(0).select(1, distance.at_least(1))
        with b.branch(ticket < thread[_STOP]) as (some_left, none_left):
            with some_left:
                thread[_SEEN] = Pointer.at(thread[_SHARE], I64).compare_and_swap(seen, ticket + 1)
                with b.when(thread[_SEEN].equals(seen)):
                    thread[_SEEN] = ticket + 1
                    thread[_CLAIMED] += 1
                    with b.when(thread[_SEEN].equals(thread[_STOP]) & ~is_poster):
                        _share(channel, _victim(thread, further)).prefetch()  # It polls that next.
                    b.ret(ticket - (thread[f.END] - thread[f.TASKS]))
            with none_left:
                with b.when(further >= thread[f.TEAM]):
                    b.ret(-1)
                # A poster that is last leaves the workers' shares in their caches.
                with b.when(is_poster & distance.equals(0)), b.when(_is_whole(thread)):
                    b.ret(-1)
                with b.when(distance.equals(0)):
                    _prefetch_further_shares(thread)
                _turn_to(thread, further)


class Team:
    """Runs steps on the calling thread, with its part of the workers if the run is shared."""

    def __init__(self, b: Builder, claim: Builder, words: Pointer) -> None:
        self._b, self._claim = b, claim
        self._queue = queue = Pointer.at(words[f.QUEUE], I64)
        self._thread = thread = b.stack(I64, _THREAD_WORDS)
        thread[f.FRAME], thread[_NUMBER], thread[f.MEMBER] = words.address, 0, 0
        thread[f.WANTED] = thread[f.WANTED_END] = 0
        self._is_active = words[f.SHARED].differs(0) & queue[f.CLOSED].equals(0)
        self._bit = b.variable(0)  # The run's channel, among those that are `TAKEN`.
        with b.when(self._is_active):
            (queue + f.ACTIVE).atomic("add", b.index(1))
            for number in b.range(f.CHANNELS):
                bit = b.index(1) << number
                with b.when(self._bit.value.equals(0)):
                    self._bit.value = ~(queue + f.TAKEN).atomic("or", bit) & bit
                    thread[_CHANNEL] = _channel(queue, number).address

    def run(self, step: Pointer, tasks: Vec, cycles: Vec) -> None:
        b, thread = self._b, self._thread
        thread[f.STEP], thread[f.TASKS], thread[f.TEAM] = step.address, tasks, 1
        useful = tasks.at_most(cycles // f.CYCLES_PER_THREAD)
        with b.when((useful > 1) & self._bit.value.differs(0)):
            thread[f.TEAM] = useful.at_most(1 + self._own_workers())
        with b.when(tasks > 0), b.branch(thread[f.TEAM].equals(1)) as (alone, shared):
            with alone:
                thread[_NEXT] = 0
                _call_kernel(b, self._claim, thread, 0)
            with shared:
                self._run_shared()

    def dismiss(self) -> None:
        self._b.target.release_registers(self._b)
        with self._b.when(self._is_active):
            (self._queue + f.TAKEN).atomic("and", ~self._bit.value)
            (self._queue + f.ACTIVE).atomic("sub", self._b.index(1))

    def _own_workers(self) -> Vec:
        """Every caller has a core of its own. The other cores go to the channels in turn."""
        queue, taken = self._queue, (self._queue + f.TAKEN).acquire()
        workers = (queue[f.THREADS] - (queue + f.ACTIVE).acquire()).at_least(0)
        channels, earlier = _count_bits(taken), _count_bits(taken & self._bit.value - 1)
        return (workers - earlier + channels - 1) // channels

    def _run_shared(self) -> None:
        b, thread = self._b, self._thread
        channel = Pointer.at(thread[_CHANNEL], I64)
        _share(channel, 0).prefetch(to_write=True)
        thread[f.END] = channel[f.POST + f.END] + thread[f.TASKS]
        thread[_EXPECTED], thread[_CLAIMED] = _finished(thread) + thread[f.TASKS], 0
        for member in b.range(0, thread[f.TEAM], f.GROUP, nonempty=True):
            post = _group(channel, member) + f.POST
            (post + f.END).release(b.index(0))
            for word in reversed(range(f.POST_WORDS)):
                (post + word).release(thread[word])
        polls = b.variable(0)
        with b.loop() as proceed_if:
            with b.when(polls.value.equals(0) | polls.value.equals(_POLLS_BEFORE_SWEEP)):
                thread[_SWEEPS] = polls.value
                _take_part(b, self._claim, thread)
            proceed_if(~_is_whole(thread))
            _wait(b, self._queue, thread, polls)


def emit_work(b: Builder, claim: Builder) -> None:
    """work(queue, number) helps with posted steps. It returns to sleep, when there is no run or
    callers need its core, or to end."""
    queue = Pointer.at(b.arguments[0], I64)
    thread = b.stack(I64, _THREAD_WORDS)
    thread[_NUMBER] = number = b.arguments[1].cast(I32).cast(I64)  # It is a C int.
    thread[f.WANTED] = thread[f.WANTED_END] = 0
    known, seen, polls = b.variable(0), b.variable(0), b.variable(0)
    with b.loop() as proceed_if:
        active = (queue + f.ACTIVE).acquire()
        proceed_if((queue + f.CLOSED).acquire().equals(0) & (number + active <= queue[f.THREADS]))
        proceed_if((polls.value < _POLLS_BEFORE_SLEEP) | (active > 0))
        taken = (queue + f.TAKEN).acquire().at_least(1)  # The next run will take the first channel.
        with b.when(taken.differs(known.value), rarely=True):
            known.value, seen.value = taken, 0
            _choose_channel(b, queue, thread, taken)
        channel = Pointer.at(thread[_CHANNEL], I64)
        group = _group(channel, thread[f.MEMBER])
        end = (group + f.POST + f.END).acquire()
        with b.branch(end.differs(seen.value) & (end > 0)) as (posted, idle):
            with posted:
                for word in reversed(range(f.POST_WORDS)):
                    thread[word] = (group + f.POST + word).acquire()
                with b.when(thread[f.END].equals(end)):  # Otherwise parts may be of the next post.
                    seen.value, polls.value = end, 0
                    with b.when(thread[f.MEMBER] < thread[f.TEAM]):
                        thread[_SWEEPS], thread[_CLAIMED] = 0, 0
                        _take_part(b, claim, thread)
                        with b.when(thread[_CLAIMED] > 0):
                            (group + f.FINISHED).atomic("add", thread[_CLAIMED])
            with idle:
                # Take the share's line back from those that polled it, ready for the next claim.
                _share(channel, thread[f.MEMBER]).prefetch(to_write=True)
                _wait(b, queue, thread, polls)
    b.target.release_registers(b)
    b.ret(0)


def _choose_channel(b: Builder, queue: Pointer, thread: Pointer, taken: Vec) -> None:
    """Workers go to the channels in turn. While runs come and go, two may be the same member, and
    then they both claim from its share."""
    turn, channels = thread[_NUMBER] - 1, _count_bits(taken)
    later = b.variable(taken)
    for _ in b.range(turn % channels):
        later.value &= later.value - 1
    thread[_CHANNEL] = _channel(queue, _count_bits(~later.value & later.value - 1)).address
    thread[f.MEMBER] = 1 + turn // channels


def _count_bits(x: Vec) -> Vec:
    return x.apply("ctpop")


def _channel(queue: Pointer, number: Index) -> Pointer:
    return queue + (f.QUEUE_HEADER + number * ceil_div(queue[f.THREADS], f.GROUP) * f.GROUP_WORDS)


def _group(channel: Pointer, member: Index) -> Pointer:
    return channel + member // f.GROUP * f.GROUP_WORDS


def _share(channel: Pointer, member: Index) -> Pointer:
    return _group(channel, member) + (f.SHARES + member % f.GROUP * f.LINE)


def _victim(thread: Pointer, distance: Index) -> Vec:
    member, team = thread[f.MEMBER] + distance, thread[f.TEAM]
    return (member < team).select(member, member - team)


def _prefetch_further_shares(thread: Pointer) -> None:
    distance = thread.b.variable(2)
    with thread.b.loop() as proceed_if:
        proceed_if(distance.value < thread[f.TEAM])
        _share(Pointer.at(thread[_CHANNEL], I64), _victim(thread, distance.value)).prefetch()
        distance.value *= 2


def _turn_to(thread: Pointer, distance: Index) -> None:
    member, tasks, team = _victim(thread, distance), thread[f.TASKS], thread[f.TEAM]
    share = _share(Pointer.at(thread[_CHANNEL], I64), member)
    thread[_DISTANCE], thread[_SHARE], thread[_SEEN] = distance, share.address, share.acquire()
    thread[_NEXT], thread[_STOP] = (
        thread[f.END] - tasks + ceil_div(tasks * i, team) for i in (member, member + 1)
    )


def _finished(thread: Pointer) -> Vec:
    b, channel = thread.b, Pointer.at(thread[_CHANNEL], I64)
    total = b.variable(0)
    for member in b.range(0, thread[f.TEAM], f.GROUP, nonempty=True):
        total.value += (_group(channel, member) + f.FINISHED).acquire()
    return total.value


def _is_whole(poster: Pointer) -> Vec:
    """Whether the workers have finished every task that the poster did not claim."""
    return _finished(poster) + poster[_CLAIMED] >= poster[_EXPECTED]


def _take_part(b: Builder, claim: Builder, thread: Pointer) -> None:
    """Work until no task is found."""
    _turn_to(thread, 0)
    task = b.call(claim, thread.address)
    with b.when(task >= 0):
        _call_kernel(b, claim, thread, task)


def _call_kernel(b: Builder, claim: Builder, thread: Pointer, task: Index) -> None:
    words, step = Pointer.at(thread[f.FRAME], I64), Pointer.at(thread[f.STEP], I32)
    scratch = words[f.SCRATCH] + thread[_NUMBER] * words[f.SCRATCH_STRIDE]
    table = Pointer.at(words[f.TABLE], I32)
    slots = table + table[t.SLOTS] + step[t.STEP_SLOTS]
    code = Pointer.at(words[f.CODE], I64)[step[t.STEP_CODE]]
    b.call(code, slots.address, words.address, scratch, task, b.address_of(claim), thread.address)


def _wait(b: Builder, queue: Pointer, thread: Pointer, polls: Variable) -> None:
    polls.value += 1
    with b.when(thread[f.WANTED] < thread[f.WANTED_END]):
        for line in range(_LINES_PER_POLL):
            (Pointer.at(thread[f.WANTED], U8) + 64 * line).prefetch()
        thread[f.WANTED] += 64 * _LINES_PER_POLL
    b.target.pause(b)
    with b.when(polls.value > _SPINS):
        b.call(queue[f.YIELD])
