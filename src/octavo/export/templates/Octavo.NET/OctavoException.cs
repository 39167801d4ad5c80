#nullable enable
using System;

namespace Octavo;

/// <summary>What a function of the native library returns.</summary>
public enum Status
{
@dotnet_statuses@
}

/// <summary>A call that the native library refused.</summary>
public sealed class OctavoException(Status status, string message) : Exception(message)
{
    /// <summary>The kind of failure.</summary>
    public Status Status { get; } = status;
}
