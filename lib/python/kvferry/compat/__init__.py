"""Stand-ins for other transfer libraries."""
