"""The operations. Each is one declaration, and `dispatch` chooses its backend."""
