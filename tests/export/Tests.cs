// The C# classes, on the libraries that test_dotnet.py exports.
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.IO;
using System.Linq;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading.Tasks;
using Octavo;

ScalarTypeCodes();
PerTensor();
PerChannel();
AgreementWithPython();
BadArguments();
Models();
KvCache();
PromptRelease();
Console.WriteLine("passed");

static void ScalarTypeCodes()
{
    ScalarType[] types = [ScalarType.QInt8, ScalarType.QUInt8, ScalarType.QInt32,
        ScalarType.UInt16, ScalarType.UInt32, ScalarType.UInt64];
    Check(types.Select(type => (int)type).SequenceEqual([12, 13, 14, 27, 28, 29]));
    Check(types.Select(type => type.ElementSize()).SequenceEqual([1, 1, 4, 2, 4, 8]));
    Check(types.Select(type => type.IsQuantized()).SequenceEqual([true, true, true, false, false, false]));
    using Tensor wide = Tensor.From<ulong>([ulong.MaxValue]);
    Check(wide.Type == ScalarType.UInt64 && wide.Shape.Count == 0 && wide.ToArray<ulong>()[0] == ulong.MaxValue);
}

static void PerTensor()
{
    using Tensor x = Tensor.From<float>([0.25f, 0.75f, -100, float.PositiveInfinity, float.NaN], 5);
    using Tensor q = x.QuantizePerTensor(0.5f, 3, ScalarType.QInt8);
    Check(q.IsQuantized && !x.IsQuantized && q.Type == ScalarType.QInt8 && q.ElementSize == 1);
    Check(q.QScale == 0.5f && q.QZeroPoint == 3);
    using Tensor integers = q.IntRepr(), restored = q.Dequantize();
    Check(!integers.IsQuantized && integers.Type == ScalarType.Int8);
    Check(integers.ToArray<sbyte>() is [3, 5, -128, 127, -128]);
    Check(restored.ToArray<float>() is [0, 1, -65.5f, 62, -65.5f]);
    integers.AsSpan<sbyte>()[0] = 5;
    using Tensor again = Tensor.FromIntRepr(integers, q.Quantization), real = again.Dequantize();
    Check(q.AsSpan<sbyte>()[0] == 3 && again.Type == ScalarType.QInt8 && real.AsSpan<float>()[0] == 1);
    Throws<InvalidOperationException>(() => _ = q.QPerChannelAxis);
    using Tensor none = Tensor.Zeros(ScalarType.Float32, 0, 3);
    Check(none.QuantizePerTensor(1, 0, ScalarType.QUInt8).Dequantize().Shape.SequenceEqual([0L, 3]));
}

static void PerChannel()
{
    using Tensor x = Tensor.From<float>([1, 2, 3, 4, 5, 6], 2, 3);
    using Tensor q = x.QuantizePerChannel([1, 0.5f, 2], [0, 100, 255], -1, ScalarType.QUInt8);
    Check(q.QPerChannelAxis == 1 && q.QPerChannelScales is [1, 0.5f, 2]);
    Check(q.QPerChannelZeroPoints is [0, 100, 255] && q.ToArray<byte>() is [1, 104, 255, 4, 110, 255]);
    Throws<InvalidOperationException>(() => _ = q.QScale);
}

// Each file has the bytes of what octavo's own tensors give.
static void AgreementWithPython()
{
    using Tensor x = Tensor.From<float>(MemoryMarshal.Cast<byte, float>(File.ReadAllBytes("x")), 5, 37, 19);
    foreach (ScalarType type in new[] { ScalarType.QInt8, ScalarType.QUInt8, ScalarType.QInt32 })
    {
        for (int axis = -1; axis < 3; axis++)
        {
            int[] points = [.. Enumerable.Range(1, axis < 0 ? 1 : (int)x.Shape[axis])];
            float[] scales = [.. points.Select(n => n / 10f)];
            using Tensor q = axis < 0
                ? x.QuantizePerTensor(scales[0], points[0], type)
                : x.QuantizePerChannel(scales, points, axis, type);
            using Tensor real = q.Dequantize();
            byte[] expected = File.ReadAllBytes($"{type}{axis}".ToLowerInvariant());
            Check(q.Type == type && expected.SequenceEqual([.. q.AsBytes(), .. real.AsBytes()]));
        }
    }
}

static void BadArguments()
{
    Tensor x = Tensor.From<float>([1, 2], 2), bytes = Tensor.From<byte>([1, 2], 2);
    Fails(Status.InvalidArgument, () => x.QuantizePerTensor(-1, 0, ScalarType.QInt8));
    Fails(Status.InvalidArgument, () => x.QuantizePerTensor(1, -1, ScalarType.QUInt8));
    Fails(Status.WrongDtype, () => x.QuantizePerTensor(1, 0, ScalarType.Float64));
    Fails(Status.WrongDtype, () => bytes.QuantizePerTensor(1, 0, ScalarType.QInt8));
    Fails(Status.WrongShape, () => x.QuantizePerChannel([1], [0], 0, ScalarType.QInt8));
    Fails(Status.WrongShape, () => x.QuantizePerChannel([1], [0], 1, ScalarType.QInt8));
    Fails(Status.InvalidArgument, () => Tensor.FromIntRepr(bytes, new Quantization(1, 256)));
    Fails(Status.WrongDtype, () => Tensor.FromIntRepr(x, new Quantization(1, 0)));
    Fails(Status.InvalidArgument, () => x.CopyTo<float>(new float[1]));
    Throws<ArgumentException>(() => x.QuantizePerChannel([1, 1], [0], 0, ScalarType.QInt8));
    Throws<ArgumentException>(() => Tensor.From<float>([1, 2], 3));
    Throws<ArgumentException>(() => Tensor.Zeros(ScalarType.Float32, -1));
    Throws<OverflowException>(() => Tensor.Zeros(ScalarType.Float32, long.MaxValue));
    Throws<InvalidOperationException>(() => x.Dequantize());
    Throws<InvalidOperationException>(() => x.ToArray<int>());
    x.Dispose();
    x.Dispose();
    Throws<ObjectDisposedException>(() => x.AsSpan<float>());
    Throws<ObjectDisposedException>(() => x.QuantizePerTensor(1, 0, ScalarType.QInt8));
}

static void Models()
{
    Fails(Status.WrongWeights, () => new ModelModel("other.octavo"));
    Fails(Status.UnreadableFile, () => new ModelModel("missing"));
    using var model = new ModelModel("model.octavo", threads: 2);
    using var other = new OtherModel("other.octavo");
    Port port = model.Inputs[1];
    Check(port.Type == ScalarType.QUInt8 && port.Shape.SequenceEqual([Port.AnySize, 4]));
    Check(port.DimensionNames[0] == "N" && other.Inputs[0].Name.Contains("é\n#error"));
    long[] rows = [0];
    using Tensor ids = Tensor.Wrap<long>(rows, 1), shades = Tensor.From<float>([0, 1, 2, 3], 1, 4);
    using Tensor pixels = shades.Quantize(port);
    rows[0] = 2;
    Parallel.For(0, 64, _ =>
    {
        using Results results = model.Run(new Dictionary<string, Tensor> { ["pixels"] = pixels, ["ids"] = ids });
        using Results others = other.Run(ids, pixels);
        Check(results["y"].AsSpan<float>() is [8, 10, 12, 14] && others[0].AsSpan<float>() is [-8, -8, -8, -8]);
        Check(results["q"].Type == ScalarType.QInt8 && results["q"].QPerChannelScales is [1, 2, 4, 0.5f]);
        Check(results["q"].Dequantize().ToArray<float>() is [8, 10, 12, 14]);
    });
    Fails(Status.WrongDtype, () => model.Run(ids, shades));
    Fails(Status.InvalidData, () => model.Run(Tensor.From<long>([3], 1), pixels));
    Throws<ArgumentException>(() => model.Run(ids, shades.QuantizePerTensor(1, 0, ScalarType.QUInt8)));
    Throws<ArgumentException>(() => model.Run(ids));
    Throws<ArgumentException>(() => model.Run(ids, null));
    using Results kept = model.Run(ids, pixels);
    model.Dispose();
    Check(kept[0].AsSpan<float>()[0] == 8);
    Throws<ObjectDisposedException>(() => model.Run(ids, pixels));
}

static void KvCache()
{
    using var model = new DecoderModel("decoder.octavo");
    Results Step(int count, Tensor keys, Tensor values, long token) => model.Run(
        Tensor.From<long>([token], 1, 1), Tensor.From<long>([.. Enumerable.Repeat(1L, count)], 1, count), keys, values);
    using Tensor empty = Tensor.Zeros(ScalarType.Float32, 1, 1, 0, 16);
    Results last = Step(1, empty, empty, 1);
    for (int count = 2; count < 5; count++)
    {
        using Results earlier = last;
        last = Step(count, earlier[1], earlier[2], count);
    }
    Throws<InvalidOperationException>(() => last[1].AsSpan<float>());
    Tensor[] copies = [.. last.Skip(1).Select(x => Tensor.From<float>(x.ToArray<float>(), [.. x.Shape]))];
    // Continuing a cache a second time must not disturb the first continuation.
    using Results first = Step(5, last[1], last[2], 7), second = Step(5, last[1], last[2], 8);
    foreach ((Results got, long token) in new[] { (first, 7), (second, 8) })
    {
        using Results want = Step(5, copies[0], copies[1], token);
        Check(got.Zip(want).All(x => x.First.ToArray<float>().SequenceEqual(x.Second.ToArray<float>())));
    }
}

// Dispose alone must free them: the list keeps every tensor from the collector.
static void PromptRelease()
{
    using Tensor x = Tensor.Zeros(ScalarType.Float32, 1 << 22);
    long before = Process.GetCurrentProcess().WorkingSet64;
    var kept = new List<Tensor>();
    for (int i = 0; i < 30; i++)
    {
        using Tensor q = x.QuantizePerTensor(1, 1, ScalarType.QInt32), integers = q.IntRepr();
        kept.AddRange([q, integers]);
    }
    Check(Process.GetCurrentProcess().WorkingSet64 - before < 200 << 20);
    GC.KeepAlive(kept);
}

static void Check(bool holds, [CallerLineNumber] int line = 0)
{
    if (!holds)
        throw new Exception($"line {line} fails");
}

static T Throws<T>(Action action, [CallerLineNumber] int line = 0) where T : Exception
{
    try
    {
        action();
    }
    catch (T error)
    {
        return error;
    }
    throw new Exception($"line {line} does not throw");
}

static void Fails(Status status, Action action, [CallerLineNumber] int line = 0) =>
    Check(Throws<OctavoException>(action, line).Status == status, line);
