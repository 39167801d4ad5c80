// The C# class of @library_file@, a model exported by Octavo. It needs the sources in Octavo.NET.
#nullable enable
using System;
using System.IO;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;

namespace Octavo;

/// <summary>The model in @library_file@.</summary>
public sealed class @Class@ : Model
{
    private static readonly Library Functions = new Imports();

    /// <summary>Map the weights, and start the model's threads.</summary>
    /// <param name="weights">The file @name@.octavo, which is by default beside the program.</param>
    /// <param name="threads">How many share a run, the caller's among them. 0 is one for each core.</param>
    public @Class@(string? weights = null, int threads = 0)
        : base(Functions, weights ?? Path.Combine(AppContext.BaseDirectory, "@name@.octavo"), threads)
    {
    }

#pragma warning disable CA2255 // Tensors need a library's kernels before any model is opened.
    [ModuleInitializer]
    internal static void Register() => Library.Register(Functions);
#pragma warning restore CA2255

    private sealed unsafe class Imports : Library
    {
        private const string File = "@library_file@";

        internal override Status Open(byte* path, int threads, nint* model, NativeError* error) =>
            @name@_open(path, threads, model, error);

        internal override void Close(nint model) => @name@_close(model);

        internal override nint Target() => @name@_target();

        internal override NativePort* Inputs(nint* count) => @name@_inputs(count);

        internal override NativePort* Outputs(nint* count) => @name@_outputs(count);

        internal override Status Run(SafeHandle model, NativeTensor* inputs, nint inputCount,
            NativeTensor* outputs, nint outputCount, NativeError* error) =>
            @name@_run(model, inputs, inputCount, outputs, outputCount, error);

        internal override void Free(NativeTensor* tensors, nint count) => @name@_free(tensors, count);

        internal override Status Copy(NativeTensor* tensor, void* destination, nint bytes,
            NativeError* error) => @name@_copy(tensor, destination, bytes, error);

        internal override Status Quantize(NativeTensor* tensor, NativeQuantization* parameters,
            long type, NativeTensor* result, NativeError* error) =>
            @name@_quantize(tensor, parameters, type, result, error);

        internal override Status Dequantize(NativeTensor* tensor, NativeQuantization* parameters,
            NativeTensor* result, NativeError* error) =>
            @name@_dequantize(tensor, parameters, result, error);

        [DllImport(File)]
        private static extern Status @name@_open(byte* path, int threads, nint* model,
            NativeError* error);

        [DllImport(File)]
        private static extern void @name@_close(nint model);

        [DllImport(File)]
        private static extern nint @name@_target();

        [DllImport(File)]
        private static extern NativePort* @name@_inputs(nint* count);

        [DllImport(File)]
        private static extern NativePort* @name@_outputs(nint* count);

        [DllImport(File)]
        private static extern Status @name@_run(SafeHandle model, NativeTensor* inputs,
            nint inputCount, NativeTensor* outputs, nint outputCount, NativeError* error);

        [DllImport(File)]
        private static extern void @name@_free(NativeTensor* tensors, nint count);

        [DllImport(File)]
        private static extern Status @name@_copy(NativeTensor* tensor, void* destination,
            nint bytes, NativeError* error);

        [DllImport(File)]
        private static extern Status @name@_quantize(NativeTensor* tensor,
            NativeQuantization* parameters, long type, NativeTensor* result, NativeError* error);

        [DllImport(File)]
        private static extern Status @name@_dequantize(NativeTensor* tensor,
            NativeQuantization* parameters, NativeTensor* result, NativeError* error);
    }
}
