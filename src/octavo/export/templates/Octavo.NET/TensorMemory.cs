#nullable enable
using System;
using System.Buffers;
using System.Runtime.InteropServices;

namespace Octavo;

/// <summary>
/// A native tensor's struct, and its elements: a library's, an allocation, or pinned memory.
/// </summary>
internal sealed unsafe class TensorMemory : SafeHandle
{
    private readonly Library? owner;
    private readonly MemoryHandle? pinned;
    private long pressure;

    /// <summary>Take over a tensor that a library made.</summary>
    internal TensorMemory(Library owner, NativeTensor* made) : this(0)
    {
        (this.owner, *Native, *made) = (owner, *made, default);
        if (Native->SpareRows == 0) // A KV cache shares its memory with those before it.
            AddPressure();
    }

    /// <summary>Describe pinned memory, or else allocate zeros.</summary>
    internal TensorMemory(ScalarType type, ReadOnlySpan<long> shape, long bytes, MemoryHandle? pinned)
        : this(shape.Length)
    {
        this.pinned = pinned;
        *Native = new() { Type = (long)type, Rank = shape.Length, Shape = (long*)(Native + 1), Bytes = bytes };
        shape.CopyTo(new Span<long>(Native->Shape, shape.Length));
        Native->Data = pinned is { } memory ? memory.Pointer : NativeMemory.AllocZeroed((nuint)bytes);
        if (pinned is null)
            AddPressure();
    }

    private TensorMemory(int rank) : base(0, ownsHandle: true) =>
        SetHandle((nint)NativeMemory.AllocZeroed((nuint)(sizeof(NativeTensor) + rank * sizeof(long))));

    public override bool IsInvalid => handle == 0;

    /// <summary>The library that made the tensor, or else any.</summary>
    internal Library Library => owner ?? Library.Any;

    private NativeTensor* Native => (NativeTensor*)handle;

    /// <summary>Keep the memory until <see cref="SafeHandle.DangerousRelease"/>, even if disposed.</summary>
    internal NativeTensor* Borrow()
    {
        bool added = false;
        DangerousAddRef(ref added);
        return Native;
    }

    protected override bool ReleaseHandle()
    {
        if (owner is not null)
            owner.Free(Native, 1);
        else if (pinned is { } memory)
            memory.Dispose();
        else
            NativeMemory.Free(Native->Data);
        NativeMemory.Free(Native);
        if (pressure > 0)
            GC.RemoveMemoryPressure(pressure);
        return true;
    }

    /// <summary>Let the collector know what a large tensor holds, in case nobody disposes of it.</summary>
    private void AddPressure()
    {
        if (Native->Bytes >= 1 << 16)
            GC.AddMemoryPressure(pressure = Native->Bytes);
    }
}
