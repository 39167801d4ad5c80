#nullable enable
using System;
using System.Linq;

namespace Octavo;

/// <summary>Scales and zero points. An integer q stands for (q - zero point) * scale.</summary>
public sealed class Quantization : IEquatable<Quantization>
{
    private readonly float[] scales;
    private readonly int[] zeroPoints;

    /// <summary>One scale and zero point for a whole tensor.</summary>
    public Quantization(float scale, int zeroPoint) => (scales, zeroPoints) = ([scale], [zeroPoint]);

    /// <summary>A scale and a zero point for each position along an axis.</summary>
    public Quantization(ReadOnlySpan<float> scales, ReadOnlySpan<int> zeroPoints, int axis)
    {
        ArgumentOutOfRangeException.ThrowIfNegative(axis);
        if (scales.Length != zeroPoints.Length)
            throw new ArgumentException(
                $"There are {scales.Length} scales, but {zeroPoints.Length} zero points.");
        (this.scales, this.zeroPoints, Axis) = (scales.ToArray(), zeroPoints.ToArray(), axis);
    }

    /// <summary>The axis of the channels, or null if one scale covers the tensor.</summary>
    public int? Axis { get; }

    /// <summary>One, or one for each channel.</summary>
    public ReadOnlySpan<float> Scales => scales;

    /// <summary>One, or one for each channel.</summary>
    public ReadOnlySpan<int> ZeroPoints => zeroPoints;

    /// <inheritdoc/>
    public bool Equals(Quantization? other) => other is not null && Axis == other.Axis
        && scales.SequenceEqual(other.scales) && zeroPoints.SequenceEqual(other.zeroPoints);

    /// <inheritdoc/>
    public override bool Equals(object? other) => Equals(other as Quantization);

    /// <inheritdoc/>
    public override int GetHashCode() => HashCode.Combine(Axis, scales.FirstOrDefault());

    internal static unsafe Quantization? From(NativeQuantization* native) => native == null
        ? null
        : native->Axis < 0
            ? new Quantization(*native->Scales, *native->ZeroPoints)
            : new Quantization(new ReadOnlySpan<float>(native->Scales, (int)native->Count),
                new ReadOnlySpan<int>(native->ZeroPoints, (int)native->Count), (int)native->Axis);
}
