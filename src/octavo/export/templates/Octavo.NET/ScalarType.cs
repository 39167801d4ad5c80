#nullable enable
using System;

namespace Octavo;

/// <summary>The type of a tensor's elements. The codes are PyTorch's.</summary>
public enum ScalarType
{
@dotnet_types@
}

/// <summary>Facts about each <see cref="ScalarType"/>.</summary>
public static class ScalarTypes
{
    /// <summary>The bytes of one element.</summary>
    public static int ElementSize(this ScalarType type)
    {
        switch (type)
        {
@dotnet_sizes@
            default:
                throw new ArgumentOutOfRangeException(nameof(type), type, "There is no such type.");
        }
    }

    /// <summary>Whether it is QInt8, QUInt8 or QInt32.</summary>
    public static bool IsQuantized(this ScalarType type) => type.Storage() != type;

    /// <summary>The plain integers that hold a quantized type, or else the type itself.</summary>
    public static ScalarType Storage(this ScalarType type) => type switch
    {
        ScalarType.QInt8 => ScalarType.Int8,
        ScalarType.QUInt8 => ScalarType.Byte,
        ScalarType.QInt32 => ScalarType.Int32,
        _ => type,
    };

    /// <summary>PyTorch has no quantized types of 16 bits, so those keep their plain names.</summary>
    internal static ScalarType Quantized(this ScalarType type) => type switch
    {
        ScalarType.Int8 => ScalarType.QInt8,
        ScalarType.Byte => ScalarType.QUInt8,
        ScalarType.Int32 => ScalarType.QInt32,
        _ => type,
    };

    internal static ScalarType Of<T>() where T : unmanaged => default(T) switch
    {
        byte => ScalarType.Byte,
        sbyte => ScalarType.Int8,
        short => ScalarType.Int16,
        int => ScalarType.Int32,
        long => ScalarType.Int64,
        ushort => ScalarType.UInt16,
        uint => ScalarType.UInt32,
        ulong => ScalarType.UInt64,
        Half => ScalarType.Float16,
        float => ScalarType.Float32,
        double => ScalarType.Float64,
        bool => ScalarType.Bool,
        _ => throw new ArgumentException($"No tensor holds {typeof(T)}; use Zeros and AsBytes."),
    };
}
