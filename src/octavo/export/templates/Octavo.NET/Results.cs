#nullable enable
using System;
using System.Collections;
using System.Collections.Generic;

namespace Octavo;

/// <summary>The outputs of one run. Dispose frees them all.</summary>
public sealed class Results : IReadOnlyList<Tensor>, IDisposable
{
    private readonly Tensor[] tensors;
    private readonly Port[] ports;

    internal Results(Tensor[] tensors, Port[] ports) => (this.tensors, this.ports) = (tensors, ports);

    /// <inheritdoc/>
    public int Count => tensors.Length;

    /// <inheritdoc/>
    public Tensor this[int position] => tensors[position];

    /// <summary>The output of this name.</summary>
    public Tensor this[string name] => Array.FindIndex(ports, port => port.Name == name) is >= 0 and int i
        ? tensors[i]
        : throw new KeyNotFoundException($"The model has no output \"{name}\".");

    /// <inheritdoc/>
    public IEnumerator<Tensor> GetEnumerator() => ((IEnumerable<Tensor>)tensors).GetEnumerator();

    IEnumerator IEnumerable.GetEnumerator() => GetEnumerator();

    /// <inheritdoc/>
    public void Dispose() => Array.ForEach(tensors, tensor => tensor.Dispose());
}
