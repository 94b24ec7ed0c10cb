"""Arrays and data frames in; units and column names."""
