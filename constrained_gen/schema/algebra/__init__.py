"""Schemas as sets of values, rewritten until only unions of shapes are left."""
