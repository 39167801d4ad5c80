#nullable enable
using System;
using System.Collections.Generic;
using System.Runtime.InteropServices;

namespace Octavo;

/// <summary>An input or an output of a model.</summary>
public sealed class Port
{
    /// <summary>The length of a dynamic axis.</summary>
    public const long AnySize = -1;

    internal unsafe Port(Library library, NativePort* native)
    {
        Library = library;
        Name = Marshal.PtrToStringUTF8(native->Name)!;
        Quantization = Quantization.From(native->Quantization);
        Type = Quantization is null ? (ScalarType)native->Type : ((ScalarType)native->Type).Quantized();
        if (native->Rank == AnySize)
            return;
        Shape = new ReadOnlySpan<long>(native->Shape, (int)native->Rank).ToArray();
        nint[] names = new ReadOnlySpan<nint>(native->DimensionNames, (int)native->Rank).ToArray();
        DimensionNames = Array.ConvertAll(names, name => Marshal.PtrToStringUTF8(name)!);
    }

    /// <summary>Its name in the model.</summary>
    public string Name { get; }

    /// <summary>The type of its elements. A quantized input takes plain integers too.</summary>
    public ScalarType Type { get; }

    /// <summary>The length of each axis, or null if the rank varies.</summary>
    public IReadOnlyList<long>? Shape { get; }

    /// <summary>The name of each axis, which may be empty, or null if the rank varies.</summary>
    public IReadOnlyList<string>? DimensionNames { get; }

    /// <summary>The model's scales and zero points for it, if it holds quantized integers.</summary>
    public Quantization? Quantization { get; }

    internal Library Library { get; }
}
