"""The backend on outlines_core."""
