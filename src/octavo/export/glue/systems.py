"""What a library asks of the operating system: files, threads, and the processor's features."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.export.glue.language import Glue, Status, Word
from octavo.export.glue.records import MappedFile
from octavo.jit.memory import Pointer
from octavo.jit.targets.amx import PERMISSION_REQUEST
from octavo.jit.values import I32, I64, U8, U16, Index, Vec

# More than a mutex or a condition variable takes on any of these systems.
LOCK_WORDS = 16

_UNREADABLE = Status.UNREADABLE_FILE


class System(ABC):
    public_linkage = "external"
    # The functions that take a lock, that release it, and that wake all who wait for an alarm.
    acquire: str
    release: str
    wake_all: str
    # The functions that take nothing.
    yield_core: str
    process_id: str

    @abstractmethod
    def open_file(self, b: Glue, path: Vec, mapping: MappedFile) -> None:
        """Set the mapping's `file` and `is_open`, or refuse."""

    @abstractmethod
    def file_size(self, b: Glue, mapping: MappedFile) -> Vec: ...

    @abstractmethod
    def map_file(self, b: Glue, path: Vec, mapping: MappedFile) -> None:
        """Set the mapping's `start`, or refuse."""

    @abstractmethod
    def unmap_file(self, b: Glue, mapping: MappedFile) -> None: ...

    @abstractmethod
    def close_file(self, b: Glue, mapping: MappedFile) -> None: ...

    @abstractmethod
    def wait(self, b: Glue, alarm: Vec, lock: Vec) -> None: ...

    @abstractmethod
    def start_thread(self, b: Glue, thread: Pointer, function: Vec, argument: Word) -> Vec:
        """Return whether it started."""

    @abstractmethod
    def join_thread(self, b: Glue, thread: Vec) -> None: ...

    @abstractmethod
    def core_count(self, b: Glue) -> Vec: ...

    @abstractmethod
    def has_arm_feature(self, b: Glue, feature: str) -> Vec:
        """Raise KeyError for a feature that this system has no test for."""

    def allows_tiles(self, b: Glue) -> Index:
        """Ask for the use of AMX's registers, which the processor has and the system saves."""
        return 1

    def cache_bytes(self, b: Glue) -> Index:
        """Return one thread's part of the second-level cache, or 0 if that is not known."""
        return 0

    def keep_freed_memory(self, b: Glue, size: Vec) -> None:  # noqa: B027
        """Ask `free` not to hand this much back to the system, since the next run needs it."""

    def create_locks(self, b: Glue, lock: Vec, alarm: Vec) -> None:  # noqa: B027
        """Prepare memory that is all zeros."""

    def destroy_locks(self, b: Glue, lock: Vec, alarm: Vec) -> None:  # noqa: B027
        pass

    def prefer_huge_pages(self, b: Glue, start: Vec, size: Vec) -> None:  # noqa: B027
        pass


class _Posix(System):
    acquire, release = "pthread_mutex_lock", "pthread_mutex_unlock"
    wake_all, yield_core, process_id = "pthread_cond_broadcast", "sched_yield", "getpid"
    errno: str
    open_flags: int
    map_flags: int

    def open_file(self, b: Glue, path: Vec, mapping: MappedFile) -> None:
        mapping.file = file = b.c_variadic("open", 2, path, self.open_flags)
        with b.when(file < 0):
            b.refuse(_UNREADABLE, '"%s" cannot be opened: %s', path, self._last_error(b))
        mapping.is_open = 1

    def file_size(self, b: Glue, mapping: MappedFile) -> Vec:
        seek_end = 2
        return b.c("lseek", mapping.file, 0, seek_end)

    def map_file(self, b: Glue, path: Vec, mapping: MappedFile) -> None:
        readable = 1
        start = b.c("mmap", 0, mapping.size, readable, self.map_flags, mapping.file, 0)
        with b.when(start.equals(-1)):
            b.refuse(_UNREADABLE, '"%s" cannot be mapped: %s', path, self._last_error(b))
        mapping.start = start

    def unmap_file(self, b: Glue, mapping: MappedFile) -> None:
        b.c("munmap", mapping.start, mapping.size)

    def close_file(self, b: Glue, mapping: MappedFile) -> None:
        b.c("close", mapping.file)

    def create_locks(self, b: Glue, lock: Vec, alarm: Vec) -> None:
        b.c("pthread_mutex_init", lock, 0)
        b.c("pthread_cond_init", alarm, 0)

    def destroy_locks(self, b: Glue, lock: Vec, alarm: Vec) -> None:
        b.c("pthread_cond_destroy", alarm)
        b.c("pthread_mutex_destroy", lock)

    def wait(self, b: Glue, alarm: Vec, lock: Vec) -> None:
        b.c("pthread_cond_wait", alarm, lock)

    def start_thread(self, b: Glue, thread: Pointer, function: Vec, argument: Word) -> Vec:
        return b.c_int("pthread_create", thread, 0, function, argument).equals(0)

    def join_thread(self, b: Glue, thread: Vec) -> None:
        b.c("pthread_join", thread, 0)

    def _last_error(self, b: Glue) -> Vec:
        return b.c("strerror", Pointer.at(b.c(self.errno), I32)[0])


class Linux(_Posix):
    errno = "__errno_location"
    open_flags = 0x80000 | 0x800  # O_CLOEXEC, and O_NONBLOCK in case it is a pipe.
    map_flags = 0x2 | 0x8000  # MAP_PRIVATE, and MAP_POPULATE since the checksum reads it all.

    def core_count(self, b: Glue) -> Vec:
        """Go by the affinity, and by the quota of the container that this may be in."""
        words = 128
        mask, cores = b.stack(I64, words), b.variable(0)
        mask.fill(b.index(0), words)
        b.c("sched_getaffinity", 0, 8 * words, mask)
        for word in b.range(words):
            cores.value += mask[word].apply("ctpop")
        numbers = b.stack(I64, 2)
        numbers[0] = numbers[1] = 0
        for name, template, first in (
            ("cpu.max", "%lld %lld", 0),
            ("cpu/cpu.cfs_quota_us", "%lld", 0),
            ("cpu/cpu.cfs_period_us", "%lld", 1),
        ):
            with _reading(b, f"/sys/fs/cgroup/{name}") as file:
                b.c_variadic("fscanf", 2, file, template, numbers + first, numbers + 1)
        quota, period = numbers[0], numbers[1]
        with b.when((quota > 0) & (period > 0)):
            cores.value = cores.value.at_most((quota + period - 1) // period)
        return cores.value

    def cache_bytes(self, b: Glue) -> Index:
        folder, word = "/sys/devices/system/cpu/cpu0/cache/index2", b.stack(I64, 1)
        sharers, word[0] = b.variable(0), 0
        with _reading(b, f"{folder}/shared_cpu_map") as file, b.loop() as proceed_if:
            proceed_if(b.c_variadic("fscanf", 2, file, "%llx,", word).equals(1))
            sharers.value += word[0].apply("ctpop")
        word[0] = 0
        with _reading(b, f"{folder}/size") as file:
            b.c_variadic("fscanf", 2, file, "%lldK", word)
        return 1024 * word[0] // sharers.value.at_least(1)

    def keep_freed_memory(self, b: Glue, size: Vec) -> None:
        """glibc keeps twice the largest block that was ever freed, if that was under 32 MB.
        Otherwise a decoder's many small outputs would fault their pages in on every run."""
        b.c("free", b.c("malloc", size.at_most(31 << 20)))

    def has_arm_feature(self, b: Glue, feature: str) -> Vec:
        hwcap, hwcap2 = 16, 26
        entry, bit = {"neon": (hwcap, 1), "dotprod": (hwcap, 20), "i8mm": (hwcap2, 13)}[feature]
        return (b.c("getauxval", entry) >> bit & 1).differs(0)

    def allows_tiles(self, b: Glue) -> Index:
        return b.c_variadic("syscall", 1, *PERMISSION_REQUEST).equals(0)

    def prefer_huge_pages(self, b: Glue, start: Vec, size: Vec) -> None:
        """NumPy gives a session's large arrays the same advice."""
        page, madv_hugepage = 1 << 16, 14
        with b.when(size >= 1 << 22):
            first = start + (page - 1) & -page
            b.c("madvise", first, start + size - first, madv_hugepage)


@contextmanager
def _reading(b: Glue, path: str) -> Iterator[Vec]:
    """The block runs only if the file can be opened."""
    with b.when((file := b.c("fopen", path, "re")).differs(0)):
        yield file
        b.c("fclose", file)


class MacOS(_Posix):
    errno = "__error"
    open_flags = 0x1000000 | 0x4  # O_CLOEXEC and O_NONBLOCK.
    map_flags = 0x2

    def core_count(self, b: Glue) -> Vec:
        return self._setting(b, "hw.activecpu")

    def has_arm_feature(self, b: Glue, feature: str) -> Vec:
        name = {"neon": "neon", "dotprod": "arm.FEAT_DotProd", "i8mm": "arm.FEAT_I8MM"}[feature]
        return self._setting(b, f"hw.optional.{name}").differs(0)

    def _setting(self, b: Glue, name: str) -> Vec:
        value, size = b.stack(I32, 1), b.stack(I64, 1)
        value[0], size[0] = 0, I32.itemsize
        b.c("sysctlbyname", name, value, size, 0, 0)
        return b.index(value[0])


class Windows(System):
    public_linkage = "dllexport"
    acquire, release = "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"
    wake_all, yield_core = "WakeAllConditionVariable", "SwitchToThread"
    process_id = "GetCurrentProcessId"
    _FOREVER = 0xFFFFFFFF

    def open_file(self, b: Glue, path: Vec, mapping: MappedFile) -> None:
        utf8, generic_read, share_read_and_delete, open_existing = 65001, 0x80000000, 5, 3
        length = b.c("strlen", path) + 1
        wide = b.c("calloc", length, U16.itemsize)
        b.refuse_if(wide.equals(0), Status.OUT_OF_MEMORY, "there is no memory for the path")
        b.c("MultiByteToWideChar", utf8, 0, path, -1, wide, length)
        file = b.c("CreateFileW", wide, generic_read, share_read_and_delete, 0, open_existing, 0, 0)
        cause = self._last_error(b)
        b.c("free", wide)
        b.refuse_if(file.equals(-1), _UNREADABLE, '"%s" cannot be opened: %s', path, cause)
        mapping.file, mapping.is_open = file, 1

    def file_size(self, b: Glue, mapping: MappedFile) -> Vec:
        size = b.stack(I64, 1)
        size[0] = -1
        b.c("GetFileSizeEx", mapping.file, size)
        return size[0]

    def map_file(self, b: Glue, path: Vec, mapping: MappedFile) -> None:
        page_readonly, file_map_read = 2, 4
        section = b.c("CreateFileMappingW", mapping.file, 0, page_readonly, 0, 0, 0)
        mapping.start = start = b.c("MapViewOfFile", section, file_map_read, 0, 0, 0)
        cause = self._last_error(b)
        b.c("CloseHandle", section)
        b.refuse_if(start.equals(0), _UNREADABLE, '"%s" cannot be mapped: %s', path, cause)

    def unmap_file(self, b: Glue, mapping: MappedFile) -> None:
        b.c("UnmapViewOfFile", mapping.start)

    def close_file(self, b: Glue, mapping: MappedFile) -> None:
        b.c("CloseHandle", mapping.file)

    def wait(self, b: Glue, alarm: Vec, lock: Vec) -> None:
        b.c("SleepConditionVariableSRW", alarm, lock, self._FOREVER, 0)

    def start_thread(self, b: Glue, thread: Pointer, function: Vec, argument: Word) -> Vec:
        thread[0] = handle = b.c("CreateThread", 0, 0, function, argument, 0, 0)
        return handle.differs(0)

    def join_thread(self, b: Glue, thread: Vec) -> None:
        b.c("WaitForSingleObject", thread, self._FOREVER)
        b.c("CloseHandle", thread)

    def core_count(self, b: Glue) -> Vec:
        all_groups = 0xFFFF
        return b.c_int("GetActiveProcessorCount", all_groups)

    def has_arm_feature(self, b: Glue, feature: str) -> Vec:
        number = {"neon": 19, "dotprod": 43, "i8mm": 66}[feature]
        return b.c_int("IsProcessorFeaturePresent", number).differs(0)

    def _last_error(self, b: Glue) -> Pointer:
        text = b.stack(U8, 32)
        b.print(text, 32, "Windows error %lld", b.c_int("GetLastError"))
        return text
