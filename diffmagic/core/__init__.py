"""The engine: a tape of steps, the values that write to it, and the backward pass. It knows no mathematics."""
