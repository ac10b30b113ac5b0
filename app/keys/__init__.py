"""Who a caller is, and what its key may use."""
