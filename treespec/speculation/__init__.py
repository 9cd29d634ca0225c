"""The `Speculator`: what to draft, how wide, and what a step taught. It needs NumPy alone."""
