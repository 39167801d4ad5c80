"""Export a model as a native library, with sources that call it from C and .NET."""
