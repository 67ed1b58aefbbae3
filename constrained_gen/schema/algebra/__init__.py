"""Schemas as sets of values, rewritten until only unions of plain shapes are left."""
