#nullable enable
using System;
using System.Runtime.InteropServices;

namespace Octavo;

/// <summary>The functions of one exported library. Its C header says what each does.</summary>
internal abstract unsafe class Library
{
    private static Library[] registered = [];

    /// <summary>Every library has the kernels that quantize and dequantize.</summary>
    internal static Library Any => registered.Length == 1
        ? registered[0]
        : Array.Find(registered, library => library.Target() != 0) ?? registered[0];

    internal static void Register(Library library) => registered = [.. registered, library];

    internal abstract Status Open(byte* path, int threads, nint* model, NativeError* error);

    internal abstract void Close(nint model);

    internal abstract nint Target();

    internal abstract NativePort* Inputs(nint* count);

    internal abstract NativePort* Outputs(nint* count);

    internal abstract Status Run(SafeHandle model, NativeTensor* inputs, nint inputCount,
        NativeTensor* outputs, nint outputCount, NativeError* error);

    internal abstract void Free(NativeTensor* tensors, nint count);

    internal abstract Status Copy(NativeTensor* tensor, void* destination, nint bytes,
        NativeError* error);

    internal abstract Status Quantize(NativeTensor* tensor, NativeQuantization* parameters,
        long type, NativeTensor* result, NativeError* error);

    internal abstract Status Dequantize(NativeTensor* tensor, NativeQuantization* parameters,
        NativeTensor* result, NativeError* error);
}

#pragma warning disable CS0649 // Native code sets these fields.

internal unsafe struct NativeError
{
    public fixed byte Message[@message_bytes@];

    public static void Check(Status status, NativeError* error)
    {
        if (status != Status.Ok)
            throw new OctavoException(status, Marshal.PtrToStringUTF8((nint)error)!);
    }
}

internal unsafe struct NativeTensor
{
    public long Type, Rank;
    public long* Shape;
    public void* Data;
    public long Bytes, SpareRows;
    public void* Owner;
}

internal unsafe struct NativeQuantization
{
    public long Axis, Count;
    public float* Scales;
    public int* ZeroPoints;
}

internal unsafe struct NativePort
{
    public nint Name;
    public long Type, Rank;
    public long* Shape;
    public nint* DimensionNames;
    public NativeQuantization* Quantization;
}
