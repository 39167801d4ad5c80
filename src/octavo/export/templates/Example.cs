// Run the model once on made-up inputs, and quantize a tensor. In this folder: dotnet run
using System;
using System.Linq;
using Octavo;

// The shape of each input, and the integer that fills it.
(long[] Shape, long Fill)[] samples =
[
@dotnet_samples@
];

using var model = new @Class@();
Tensor[] inputs = [.. model.Inputs.Zip(samples, (port, x) => Filled(port, x.Shape, x.Fill))];
using (Results outputs = model.Run(inputs))
{
    for (int i = 0; i < outputs.Count; i++)
    {
        Console.Write($"output {i}: [{string.Join(", ", outputs[i].Shape)}]");
        if (outputs[i].Type == ScalarType.Float32 && outputs[i].Count > 0)
            Console.Write($", starting with {outputs[i].AsSpan<float>()[0]}");
        Console.WriteLine();
    }
}
foreach (Tensor input in inputs)
    input.Dispose();

using Tensor floats = Tensor.From<float>([-1.0f, 0.0f, 0.26f, 99.0f], 2, 2);
using Tensor quantized = floats.QuantizePerTensor(0.25f, 10, ScalarType.QUInt8);
using Tensor integers = quantized.IntRepr();
using Tensor restored = quantized.Dequantize();
Console.WriteLine($"integers: {string.Join(" ", integers.ToArray<byte>())}");
Console.WriteLine($"restored: {string.Join(" ", restored.ToArray<float>())}");

static Tensor Filled(Port port, long[] shape, long fill)
{
    Tensor tensor = Tensor.Zeros(port.Type.Storage(), shape);
    Span<byte> element = BitConverter.GetBytes(fill).AsSpan(0, tensor.ElementSize);
    for (Span<byte> rest = tensor.AsBytes(); !rest.IsEmpty; rest = rest[element.Length..])
        element.CopyTo(rest);
    return tensor;
}
