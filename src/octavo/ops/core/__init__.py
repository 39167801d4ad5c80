"""The operator table, and what declarations share: building nodes, checks and size arithmetic."""
