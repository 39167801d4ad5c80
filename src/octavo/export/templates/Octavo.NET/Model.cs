#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Runtime.InteropServices;
using System.Text;

namespace Octavo;

/// <summary>An exported model with its weights and threads. Any number of threads may run it.</summary>
public abstract unsafe class Model : IDisposable
{
    private readonly Library library;
    private readonly Handle handle;
    private readonly Port[] inputs, outputs;

    private protected Model(Library library, string weights, int threads)
    {
        if (weights.Contains('\0'))
            throw new ArgumentException("The path has a null character.", nameof(weights));
        this.library = library;
        nint count, opened;
        inputs = Describe(library.Inputs(&count), count);
        outputs = Describe(library.Outputs(&count), count);
        NativeError error;
        fixed (byte* path = Encoding.UTF8.GetBytes(weights + '\0'))
            NativeError.Check(library.Open(path, threads, &opened, &error), &error);
        handle = new Handle(library, opened);
    }

    /// <summary>The inputs, in the order that a run takes them.</summary>
    public IReadOnlyList<Port> Inputs => Array.AsReadOnly(inputs);

    /// <summary>The outputs, in the order that a run returns them.</summary>
    public IReadOnlyList<Port> Outputs => Array.AsReadOnly(outputs);

    /// <summary>The instruction set that the library chose for this processor.</summary>
    public string Target => Marshal.PtrToStringUTF8(library.Target())!;

    /// <summary>Run the model on inputs that are given by name.</summary>
    public Results Run(IReadOnlyDictionary<string, Tensor> feeds)
    {
        ArgumentNullException.ThrowIfNull(feeds);
        Tensor[] ordered = Array.ConvertAll(inputs, port => feeds.GetValueOrDefault(port.Name)
            ?? throw new ArgumentException($"Input \"{port.Name}\" is missing."));
        if (feeds.Count > inputs.Length)
        {
            string unknown = feeds.Keys.Except(inputs.Select(port => port.Name)).First();
            throw new ArgumentException($"The model has no input \"{unknown}\".");
        }
        return Run(ordered);
    }

    /// <summary>Run the model. A KV cache that an earlier run returned grows in place.</summary>
    public Results Run(params Tensor[] feeds)
    {
        ArgumentNullException.ThrowIfNull(feeds);
        if (feeds.Length != inputs.Length)
            throw new ArgumentException($"The model takes {inputs.Length} inputs, not {feeds.Length}.");
        var natives = new NativeTensor[inputs.Length + outputs.Length];
        var borrowed = new List<TensorMemory>(inputs.Length);
        try
        {
            for (int i = 0; i < inputs.Length; i++)
            {
                TensorMemory memory = Checked(feeds[i], inputs[i]).Memory;
                natives[i] = *memory.Borrow();
                borrowed.Add(memory);
            }
            fixed (NativeTensor* given = natives)
            {
                NativeTensor* made = given + inputs.Length;
                NativeError error;
                NativeError.Check(
                    library.Run(handle, given, inputs.Length, made, outputs.Length, &error), &error);
                var results = new Tensor[outputs.Length];
                for (int i = 0; i < results.Length; i++)
                    results[i] = Tensor.Adopt(library, made + i, outputs[i].Quantization);
                return new Results(results, outputs);
            }
        }
        finally
        {
            borrowed.ForEach(memory => memory.DangerousRelease());
        }
    }

    /// <summary>Stop the threads and unmap the weights, once the runs under way have returned.</summary>
    public void Dispose()
    {
        handle.Dispose();
        GC.SuppressFinalize(this);
    }

    private static Tensor Checked(Tensor? tensor, Port port)
    {
        if (tensor is null)
            throw new ArgumentException($"Input \"{port.Name}\" is null.");
        if (tensor.IsQuantized && port.Quantization is { } own && !own.Equals(tensor.Quantization))
            throw new ArgumentException($"Input \"{port.Name}\" has other scales or zero points "
                + "than the model's; make it with Quantize(port).");
        return tensor;
    }

    private Port[] Describe(NativePort* natives, nint count)
    {
        var ports = new Port[count];
        for (int i = 0; i < count; i++)
            ports[i] = new Port(library, natives + i);
        return ports;
    }

    private sealed class Handle : SafeHandle
    {
        private readonly Library library;

        public Handle(Library library, nint opened) : base(0, ownsHandle: true)
        {
            this.library = library;
            SetHandle(opened);
        }

        public override bool IsInvalid => handle == 0;

        protected override bool ReleaseHandle()
        {
            library.Close(handle);
            return true;
        }
    }
}
