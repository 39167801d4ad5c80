#nullable enable
using System;

namespace Octavo;

// Quantizing and dequantizing, which the native library's kernels compute.
public sealed unsafe partial class Tensor
{
    /// <summary>The scales and zero points, or null if the tensor is not quantized.</summary>
    public Quantization? Quantization { get; }

    /// <summary>Whether the elements are integers that stand for real numbers.</summary>
    public bool IsQuantized => Quantization is not null;

    /// <summary>The scale of a tensor that is quantized per tensor.</summary>
    public float QScale => Parameters(perChannel: false).Scales[0];

    /// <summary>The zero point of a tensor that is quantized per tensor.</summary>
    public int QZeroPoint => Parameters(perChannel: false).ZeroPoints[0];

    /// <summary>The scales of a tensor that is quantized per channel.</summary>
    public ReadOnlySpan<float> QPerChannelScales => Parameters(perChannel: true).Scales;

    /// <summary>The zero points of a tensor that is quantized per channel.</summary>
    public ReadOnlySpan<int> QPerChannelZeroPoints => Parameters(perChannel: true).ZeroPoints;

    /// <summary>The axis of a tensor that is quantized per channel.</summary>
    public int QPerChannelAxis => Parameters(perChannel: true).Axis!.Value;

    /// <summary>Copy plain integers into a tensor that has these parameters.</summary>
    public static Tensor FromIntRepr(Tensor integers, Quantization quantization)
    {
        ArgumentNullException.ThrowIfNull(integers);
        ArgumentNullException.ThrowIfNull(quantization);
        // The library checks the parameters. It needs only the channels, and none of the elements.
        long[] empty = [.. integers.shape, 0];
        if (quantization.Axis >= integers.shape.Length)
            throw new ArgumentException($"{integers} has no axis {quantization.Axis}.");
        using (var probe = new Tensor(Allocate(integers.Type.Storage(), empty), quantization))
            probe.Convert(integers.Memory.Library, quantization, null).Dispose();
        return integers.CopyAs(quantization);
    }

    /// <summary>Quantize float32 with one scale and zero point.</summary>
    public Tensor QuantizePerTensor(float scale, int zeroPoint, ScalarType type) =>
        Quantize(new Quantization(scale, zeroPoint), type);

    /// <summary>Quantize float32 with a scale and a zero point for each position along an axis.</summary>
    public Tensor QuantizePerChannel(ReadOnlySpan<float> scales, ReadOnlySpan<int> zeroPoints,
        int axis, ScalarType type) =>
        Quantize(new Quantization(scales, zeroPoints, axis < 0 ? axis + shape.Length : axis), type);

    /// <summary>Compute clamp(round_half_even(x / scale) + zero point) of float32.</summary>
    public Tensor Quantize(Quantization quantization, ScalarType type)
    {
        ArgumentNullException.ThrowIfNull(quantization);
        return Convert(Library.Any, quantization, type);
    }

    /// <summary>Quantize float32 as one of a model's inputs is quantized.</summary>
    public Tensor Quantize(Port input)
    {
        ArgumentNullException.ThrowIfNull(input);
        Quantization quantization = input.Quantization
            ?? throw new ArgumentException($"The model does not quantize \"{input.Name}\".");
        return Convert(input.Library, quantization, input.Type);
    }

    /// <summary>Compute (q - zero point) * scale in float32.</summary>
    public Tensor Dequantize() => Convert(Memory.Library, Parameters(perChannel: null), null);

    /// <summary>Copy a quantized tensor's integers into a plain tensor.</summary>
    public Tensor IntRepr()
    {
        Parameters(perChannel: null);
        return CopyAs(null);
    }

    private Quantization Parameters(bool? perChannel)
    {
        if (Quantization is null)
            throw new InvalidOperationException($"The tensor holds {Type}, which is not quantized.");
        if (perChannel == !Quantization.Axis.HasValue)
            throw new InvalidOperationException(
                $"The tensor is quantized per {(Quantization.Axis.HasValue ? "channel" : "tensor")}.");
        return Quantization;
    }

    private Tensor CopyAs(Quantization? quantization)
    {
        var copy = new Tensor(Allocate(Type.Storage(), shape), quantization);
        CopyTo(copy.DenseData(), Count * ElementSize);
        return copy;
    }

    /// <summary>Quantize to a type, or with none, dequantize.</summary>
    private Tensor Convert(Library library, Quantization quantization, ScalarType? type)
    {
        NativeTensor* native = Memory.Borrow();
        try
        {
            fixed (float* scales = quantization.Scales)
            fixed (int* zeroPoints = quantization.ZeroPoints)
            {
                var parameters = new NativeQuantization
                {
                    Axis = quantization.Axis ?? -1,
                    Count = quantization.Scales.Length,
                    Scales = scales,
                    ZeroPoints = zeroPoints,
                };
                NativeTensor result;
                NativeError error;
                Status status = type is { } integers
                    ? library.Quantize(native, &parameters, (long)integers, &result, &error)
                    : library.Dequantize(native, &parameters, &result, &error);
                NativeError.Check(status, &error);
                return Adopt(library, &result, type is null ? null : quantization);
            }
        }
        finally
        {
            Memory.DangerousRelease();
        }
    }
}
