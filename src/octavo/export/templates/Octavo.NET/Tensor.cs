#nullable enable
using System;
using System.Collections.Generic;

namespace Octavo;

/// <summary>Elements in row-major order, outside the managed heap. Dispose frees them at once.</summary>
public sealed unsafe partial class Tensor : IDisposable
{
    private readonly long[] shape;
    private readonly bool isDense;

    private Tensor(TensorMemory memory, Quantization? quantization)
    {
        NativeTensor* native = memory.Borrow();
        (Memory, Quantization, isDense) = (memory, quantization, native->SpareRows == 0);
        Type = quantization is null ? (ScalarType)native->Type : ((ScalarType)native->Type).Quantized();
        shape = new ReadOnlySpan<long>(native->Shape, (int)native->Rank).ToArray();
        Count = CountOf(shape);
        memory.DangerousRelease();
    }

    /// <summary>The type of the elements.</summary>
    public ScalarType Type { get; }

    /// <summary>The length of each axis.</summary>
    public IReadOnlyList<long> Shape => Array.AsReadOnly(shape);

    /// <summary>The number of elements.</summary>
    public long Count { get; }

    /// <summary>The bytes of one element.</summary>
    public int ElementSize => Type.ElementSize();

    internal TensorMemory Memory { get; }

    /// <summary>Make a tensor of zeros, to be filled through <see cref="AsSpan"/>.</summary>
    public static Tensor Zeros(ScalarType type, params long[] shape)
    {
        if (type.IsQuantized())
            throw new ArgumentException($"{type} needs a scale; use Quantize or FromIntRepr.");
        return new(Allocate(type, shape), null);
    }

    /// <summary>Copy values into a new tensor. With no shape, it is a scalar.</summary>
    public static Tensor From<T>(ReadOnlySpan<T> values, params long[] shape) where T : unmanaged
    {
        CheckCount(values.Length, shape);
        Tensor tensor = Zeros(ScalarTypes.Of<T>(), shape);
        values.CopyTo(tensor.AsSpan<T>());
        return tensor;
    }

    /// <summary>Make a tensor of your own memory, which stays pinned until it is disposed of.</summary>
    public static Tensor Wrap<T>(Memory<T> values, params long[] shape) where T : unmanaged
    {
        CheckCount(values.Length, shape);
        long bytes = (long)values.Length * sizeof(T);
        return new(new TensorMemory(ScalarTypes.Of<T>(), shape, bytes, values.Pin()), null);
    }

    /// <summary>The elements, or a quantized tensor's integers. Keep the tensor while you use them.</summary>
    public Span<T> AsSpan<T>() where T : unmanaged
    {
        CheckType<T>();
        return new Span<T>(DenseData(), checked((int)Count));
    }

    /// <summary>The elements' bytes. Keep the tensor while you use them.</summary>
    public Span<byte> AsBytes() => new(DenseData(), checked((int)(Count * ElementSize)));

    /// <summary>Copy the elements, or a quantized tensor's integers.</summary>
    public void CopyTo<T>(Span<T> destination) where T : unmanaged
    {
        CheckType<T>();
        fixed (T* start = destination)
            CopyTo(start, (long)destination.Length * sizeof(T));
    }

    /// <summary>Copy the elements, or a quantized tensor's integers.</summary>
    public T[] ToArray<T>() where T : unmanaged
    {
        var values = new T[Count];
        CopyTo<T>(values);
        return values;
    }

    /// <summary>Free the memory: now, or when the calls that are reading it return.</summary>
    public void Dispose() => Memory.Dispose();

    /// <inheritdoc/>
    public override string ToString() => $"{Type}[{string.Join(", ", shape)}]";

    internal static Tensor Adopt(Library library, NativeTensor* made, Quantization? quantization) =>
        new(new TensorMemory(library, made), quantization);

    private static TensorMemory Allocate(ScalarType type, long[] shape) =>
        new(type, shape, checked(CountOf(shape) * type.ElementSize()), null);

    private static long CountOf(long[] shape)
    {
        ArgumentNullException.ThrowIfNull(shape);
        long count = 1;
        foreach (long size in shape)
        {
            ArgumentOutOfRangeException.ThrowIfNegative(size, nameof(shape));
            count = checked(count * size);
        }
        return count;
    }

    private static void CheckCount(int count, long[] shape)
    {
        if (CountOf(shape) != count)
            throw new ArgumentException($"{count} values do not fill [{string.Join(", ", shape)}].");
    }

    private void CheckType<T>() where T : unmanaged
    {
        if (ScalarTypes.Of<T>() != Type.Storage())
            throw new InvalidOperationException($"The tensor holds {Type}, not {typeof(T).Name}.");
    }

    private void* DenseData()
    {
        if (!isDense)
            throw new InvalidOperationException("This KV cache has spare rows; use CopyTo or ToArray.");
        void* data = Memory.Borrow()->Data;
        Memory.DangerousRelease();
        return data;
    }

    private void CopyTo(void* destination, long bytes)
    {
        NativeTensor* native = Memory.Borrow();
        try
        {
            NativeError error;
            NativeError.Check(Memory.Library.Copy(native, destination, (nint)bytes, &error), &error);
        }
        finally
        {
            Memory.DangerousRelease();
        }
    }
}
